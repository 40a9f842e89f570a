"""`explain`: the plan for some flags, and why it was chosen."""

import argparse
import json
import sys
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import ConfigurationError
from ..selection import probe
from ..selection.catalog import FAMILIES
from ..selection.explanation.render import columns
from ..selection.flags.fixes import Flags
from ..selection.flags.parser import parse
from ..selection.machine import machine_from_text
from ..selection.outcomes import Decision, MemoryDecision
from ..selection.plan import Plan, json_safe
from ..selection.resolver import MissingAddress, resolve_with_objects
from .flags import add_flags, given_flags
from .workload import MODEL_OPTIONS, add_model_options, read_workload

if TYPE_CHECKING:
    from ..selection.explanation.chart import Chart
    from ..selection.explanation.ranking import RankingTable
    from ..selection.memory.choice import Workload

_NO_DEVICE_NAME = "The GPU's name is not known, so no layouts are ranked. Add it to --machine, as in device=H100."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    node = "cuda=8,memory=80GB,device=H100,network=8x400Gbps"
    parser.add_argument("--machine", metavar="NODE", help=f"try a node that you are not on: {node}")
    cluster = parser.add_mutually_exclusive_group()
    cluster.add_argument("--env-file", metavar="FILE", help="use these variables: `env` output or a .env file")
    cluster.add_argument("--sbatch", metavar="FILE", help="dry-run a SLURM batch script")
    parser.add_argument("--why-not", metavar="NAME", help="say what rules this strategy out")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    parser.add_argument("--html", metavar="FILE", help="also write a page with the decisions, the ranks and the chart")
    add_model_options(parser)
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        # The plan, or a dry run's findings, show the warnings.
        warnings.simplefilter("ignore")
        try:
            return _explain(arguments)
        except ConfigurationError as refusal:
            if arguments.json and not arguments.sbatch and not isinstance(refusal, _AlreadyInJson):
                print(json.dumps({"refusal": _refusal_as_dict(refusal)}, indent=2))
            raise


class _AlreadyInJson(ConfigurationError):
    """A refusal that was printed with its plan or its chart."""


def _explain(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments)
    machine = None if arguments.machine is None else machine_from_text(arguments.machine)
    if arguments.sbatch is not None:
        if arguments.why_not is not None:
            raise ConfigurationError("--why-not does not work with --sbatch.", "Give that name as --strategy instead.")
        for option in (*MODEL_OPTIONS, "html"):
            if getattr(arguments, option) is not None:
                fix = "Describe the job with --machine and --num-nodes instead."
                raise ConfigurationError(f"--{option.replace('_', '-')} does not work with --sbatch.", fix)
        from .sbatch import dry_run

        return dry_run(arguments.sbatch, flags, machine, arguments.json)
    env = None
    if arguments.env_file is not None:
        from ..environments.detection.env_file import read_env_file

        env = read_env_file(arguments.env_file)
        if not env:
            print(f"warning: the env file {arguments.env_file} holds no variables.", file=sys.stderr)
    workload = read_workload(arguments, flags)

    def plan_for(flags: Flags) -> Plan:
        return resolve_with_objects(flags, env, machine, workload).plan

    try:
        plan = plan_for(flags)
    except ConfigurationError as refused:
        chart, ranking = _chart(workload, None), _ranking(workload, None)
        # There is a chart if only the memory stage refused. It shows by how much, beside the plan without a model.
        so_far = chart and _as_refused(resolve_with_objects(flags, env, machine).plan, chart)
        _write_page(arguments.html, so_far, chart, ranking, refused, [])
        if arguments.json:
            ranked = ranking and json_safe(ranking.to_dict())
            _print_json({"refusal": _refusal_as_dict(refused)}, memory=chart and chart.to_dict(), ranking=ranked)
        elif chart:
            if ranking and ranking.ranking.rows:
                print(ranking.title, *columns(ranking.rows(), indent="  "), "", sep="\n")
            print(chart.as_text(), end="\n\n", flush=True)
        raise _AlreadyInJson(refused.problem, refused.fix) from None
    why_not = None if arguments.why_not is None else _why_not(arguments.why_not, plan, flags, plan_for)
    refusal = plan.launch_refusal
    # A machine that was only described has no launcher yet, and so no address: that is nothing to refuse.
    pending = refusal if isinstance(refusal, MissingAddress) and machine is not None and env is None else None
    module, package = FAMILIES[plan.family].needs or ("", "")
    missing = module and not probe.is_installed(module)
    before_launch = [f"{module} is not installed here. It comes with {package}."] if missing else []
    before_launch += [f"{pending.problem} {pending.fix}"] if pending else []
    blocks = [("Before it can launch", before_launch)]
    blocks += [(f"Why not {why_not['strategy']}", [why_not["reason"], why_not["fix"]])] if why_not else []
    if plan.memory and not plan.memory.speed and plan.accelerator == "cuda":
        blocks.append(("Speed", [_NO_DEVICE_NAME]))
    chart = _chart(workload, plan)
    _write_page(arguments.html, plan, chart, _ranking(workload, plan), None if pending else refusal, blocks)
    if arguments.json:
        values = {**plan.to_dict(), "sources": dict(plan.sources), "notes": [*plan.all_notes, *before_launch]}
        values["launch_refusal"] = refusal and _refusal_as_dict(refusal)
        _print_json(values, why_not=why_not, memory=chart and chart.to_dict())
    else:
        print(plan.explain(), *(["", chart.as_text()] if chart else []), sep="\n")
        for title, lines in blocks:
            if lines:
                print("", title, *columns([(line,) for line in lines if line], indent="  "), sep="\n")
    if refusal and not pending:
        print(flush=True, end="" if arguments.json else "\n")
        raise _AlreadyInJson(refusal.problem, refusal.fix)
    return 0


def _as_refused(plan: Plan, chart: "Chart") -> Plan:
    """The plan with a last step that leads to the refusal."""
    step = Decision("memory", None, "refused", "The model does not run with these flags, as the top of the page says.")
    return plan.for_memory(MemoryDecision(step, None, chart.bars[0].estimate, chart.limit, chart.headroom))


def _write_page(path: str | None, *content: Any) -> None:
    if path is not None:
        from .page import write_page

        write_page(path, *content)


def _chart(workload: "Workload | None", plan: Plan | None) -> "Chart | None":
    if workload is None or workload.first_planner is None:
        return None
    from ..selection.explanation.chart import Chart

    return Chart.of(workload.first_planner, plan.memory if plan else None)


def _ranking(workload: "Workload | None", plan: Plan | None) -> "RankingTable | None":
    if not (workload and workload.first_choice and (ranking := workload.first_choice.ranking)):
        return None
    from ..selection.explanation.ranking import RankingTable

    return RankingTable.of(plan) if plan else RankingTable(ranking, None)


def _print_json(values: dict[str, Any], **optional: object) -> None:
    print(json.dumps({**values, **{name: value for name, value in optional.items() if value}}, indent=2))


def _why_not(name: str, plan: Plan, flags: Flags, plan_for: Callable[[Flags], Plan]) -> dict[str, Any]:
    """Resolves again, with the strategy `name` in place of the one that was asked for or chosen."""
    try:
        parse({"strategy": name})
    except ConfigurationError as unknown:
        raise ConfigurationError(unknown.problem.replace("strategy=", "--why-not ", 1), unknown.fix) from None
    request = parse(flags)
    try:
        other = plan_for({**flags, **request.respelled({"strategy": name})})
        refusal = None if isinstance(other.launch_refusal, MissingAddress) else other.launch_refusal
    except ConfigurationError as refused:
        refusal = refused
    fix = ""
    if refusal:
        reason, fix = refusal.problem, f"Fix: {refusal.fix}"
    elif other == plan:
        reason = f"Nothing rules it out: {name} is the plan."
    elif other.memory and other.memory.warning:
        reason = f"It would run if named, but may not fit. {other.memory.warning}"
    else:
        step = plan.decision("strategy")
        if plan.memory and plan.memory.chosen != step.outcome:
            step = (plan.memory.layout and plan.memory.speed) or plan.memory.decision
        by_auto = f"auto chose {plan.strategy} by row {step.row}: {step.reason}"
        why = f"{request.label('strategy')} was asked for." if "strategy" in plan.given else by_auto
        reason, fix = f"Nothing rules it out, but {why}", f"--strategy {name} gives {other.summary().splitlines()[0]}."
    return {"strategy": name, "possible": not refusal, "reason": reason, "fix": fix}


def _refusal_as_dict(refusal: ConfigurationError) -> dict[str, object]:
    return {"problem": refusal.problem, "fix": refusal.fix, "changes": refusal.changes}
