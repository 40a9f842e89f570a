"""`explain`: the plan for some flags, and why it was chosen."""

import argparse
import json
import warnings
from collections.abc import Mapping
from typing import Any

from ..errors import ConfigurationError
from ..selection import probe
from ..selection.catalog import FAMILIES
from ..selection.explanation import columns
from ..selection.flags import parse
from ..selection.machine import Machine, machine_from_text
from ..selection.plan import Plan
from ..selection.resolver import MissingAddress, resolve
from .flags import add_flags, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--machine", metavar="NODE", help="try a node that you are not on: cuda=8,memory=80GB")
    cluster = parser.add_mutually_exclusive_group()
    cluster.add_argument("--env-file", metavar="FILE", help="use these variables: `env` output or a .env file")
    cluster.add_argument("--sbatch", metavar="FILE", help="dry-run a SLURM batch script")
    parser.add_argument("--why-not", metavar="NAME", help="say what rules this strategy out")
    parser.add_argument("--json", action="store_true", help="print JSON, for programs")
    add_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    with warnings.catch_warnings():
        # The plan shows its warnings itself.
        warnings.simplefilter("ignore")
        try:
            return _explain(arguments)
        except ConfigurationError as refusal:
            if arguments.json and not arguments.sbatch and not isinstance(refusal, _AlreadyInJson):
                print(json.dumps({"refusal": _refusal_as_dict(refusal)}, indent=2))
            raise


class _AlreadyInJson(ConfigurationError):
    """A launch refusal, which is printed with its plan."""


def _explain(arguments: argparse.Namespace) -> int:
    flags = given_flags(arguments)
    machine = None if arguments.machine is None else machine_from_text(arguments.machine)
    if arguments.sbatch is not None:
        if arguments.why_not is not None:
            raise ConfigurationError("--why-not does not work with --sbatch.", "Give that name as --strategy instead.")
        from .sbatch import dry_run

        return dry_run(arguments.sbatch, flags, machine, arguments.json)
    env = None
    if arguments.env_file is not None:
        from ..environments.env_file import read_env_file

        env = read_env_file(arguments.env_file)
    plan = resolve(env=env, machine=machine, **flags)
    verdict = None if arguments.why_not is None else _why_not(arguments.why_not, plan, flags, env, machine)
    refusal = plan.launch_refusal
    # A machine that was only described has no launcher yet, and so no address: that is nothing to refuse.
    pending = refusal if isinstance(refusal, MissingAddress) and machine is not None and env is None else None
    before_launch = [*_missing_packages(plan), *([f"{pending.problem} {pending.fix}"] if pending else [])]
    if arguments.json:
        extras = {"sources": dict(plan.sources), "notes": [*plan.notes, *before_launch]}
        refused = {"launch_refusal": refusal and _refusal_as_dict(refusal)}
        print(
            json.dumps({**plan.to_dict(), **extras, **refused, **({"why_not": verdict} if verdict else {})}, indent=2)
        )
    else:
        print(plan.explain())
        _print_block("Before it can launch", before_launch)
        if verdict:
            _print_block(f"Why not {verdict['strategy']}", [verdict["reason"], verdict["fix"]])
    if refusal and not pending:
        print(flush=True, end="" if arguments.json else "\n")
        raise _AlreadyInJson(refusal.problem, refusal.fix)
    return 0


def _why_not(
    name: str, plan: Plan, flags: Mapping[str, Any], env: Mapping[str, str] | None, machine: Machine | None
) -> dict[str, Any]:
    """Really resolves with that strategy in place of the one that was asked for or chosen."""
    try:
        parse({"strategy": name})
    except ConfigurationError as unknown:
        raise ConfigurationError(unknown.problem.replace("strategy=", "--why-not ", 1), unknown.fix) from None
    request = parse(flags)
    changed = {**flags, **request.respelled({"strategy": name})}
    try:
        other = resolve(env=env, machine=machine, **changed)
        refusal = None if isinstance(other.launch_refusal, MissingAddress) else other.launch_refusal
    except ConfigurationError as refused:
        refusal = refused
    if refusal:
        return {"strategy": name, "possible": False, "reason": refusal.problem, "fix": f"Fix: {refusal.fix}"}
    if other == plan:
        return {"strategy": name, "possible": True, "reason": f"Nothing rules it out: {name} is the plan.", "fix": ""}
    step = next(step for step in plan.decisions if step.table == "strategy")
    why = request.label("strategy") + " was asked for." if "strategy" in plan.given else f"auto chose {plan.strategy}"
    why += "" if "strategy" in plan.given else f" by row {step.row}: {step.reason}"
    fix = f"--strategy {name} gives {other.summary().splitlines()[0]}."
    return {"strategy": name, "possible": True, "reason": f"Nothing rules it out, but {why}", "fix": fix}


def _missing_packages(plan: Plan) -> list[str]:
    module, package = FAMILIES[plan.family].needs or ("", "")
    return (
        [f"{module} is not installed here. It comes with {package}."]
        if module and not probe.is_installed(module)
        else []
    )


def _print_block(title: str, lines: list[str]) -> None:
    if lines:
        print("", title, *columns([(line,) for line in lines if line], indent="  "), sep="\n")


def _refusal_as_dict(refusal: ConfigurationError) -> dict[str, object]:
    return {"problem": refusal.problem, "fix": refusal.fix, "changes": refusal.changes}
