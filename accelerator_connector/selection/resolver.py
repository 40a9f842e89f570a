"""Takes flags and detected facts through the decision tables, stage by stage, and returns a plan."""

import inspect
import signal
import warnings
from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from .._utils.text import counted
from ..environments import ClusterEnvironment
from ..environments.detection.overrides import refuse_other_ranks
from ..environments.detection.variables import Variables, is_loopback
from ..errors import ConfigurationError
from ..tables import Refuse, Table
from . import probe, rules
from .catalog import DEVICE_KINDS, FAMILIES, STOP_SIGNALS, STRATEGIES, StrategySpec
from .degrees import Degrees, check_ranks
from .facts import RUN, Facts
from .flags.fixes import Flags, Refused, with_proven_fix
from .flags.parser import parse
from .layout import LayoutBuilder, RankLayout, one_process_on_each_node
from .machine import Machine
from .outcomes import Decision, StageOutcomes, ranks_of
from .plan import Plan

if TYPE_CHECKING:
    from .memory.choice import Workload

# The launchers under which this process is no rank, and waits for those that it starts.
_WAITING_LAUNCHERS = ("spawn", "fork")


class MissingAddress(ConfigurationError):
    """The launch refusal of a plan that lacks only the address of its first node."""


class Resolution(NamedTuple):
    """A plan, with the environment object and the description of the strategy that go with it."""

    plan: Plan
    environment: ClusterEnvironment
    strategy: StrategySpec
    #: The environment is the user's own object.
    injected: bool


def resolve(*, env: Variables | None = None, machine: Machine | None = None, **flags: Any) -> Plan:
    """`accelerator_connector.resolve` without a model."""
    return resolve_with_objects(flags, env, machine).plan


def resolve_with_objects(
    flags: Flags,
    env: Variables | None = None,
    machine: Machine | None = None,
    workload: "Workload | None" = None,
    launches: bool = False,
) -> Resolution:
    """`launches` says that this process will start the plan's ranks."""

    def attempt(changed: Flags) -> Resolution:
        changed, trial = workload.trial(changed) if workload else (changed, None)
        return _Resolver(changed, env, machine, launches).run(trial)

    try:
        resolver = _Resolver(flags, env, machine, launches)
        resolution = resolver.run(workload)
    except ConfigurationError as refusal:
        raise with_proven_fix(refusal, flags, attempt) from None
    if resolver.facts.child_rank is None:  # Otherwise the parent has warned already.
        for warning in resolution.plan.warnings:
            warnings.warn(warning, stacklevel=_callers_level())
    return resolution


class _Resolver:
    """One pass through the tables. Each stage turns what is known into a case, and asks `_decide`."""

    def __init__(self, flags: Flags, env: Variables | None, machine: Machine | None, launches: bool) -> None:
        self.request = parse(flags)
        self.facts = Facts(self.request, env, machine, launches)
        self.decisions = [self.facts.decision]
        self.named: StrategySpec | None = self.request.value("strategy")

    def run(self, workload: "Workload | None") -> Resolution:
        request, facts, topology = self.request, self.facts, self.facts.topology
        accelerator = self._accelerator()
        layout = self._layout(accelerator)
        refuse_other_ranks(topology, layout)
        strategy = self._strategy(accelerator, layout)
        degrees = self._degrees(strategy, accelerator, layout)
        launcher = self._launcher(strategy, layout)
        precision, sync_batchnorm = request.value("precision", "32-true"), request.value("sync_batchnorm", False)
        master_weights = self._master_weights(precision, strategy, accelerator)
        self._batchnorm(sync_batchnorm, strategy)
        main_address, requeue_signal = self._main_address(strategy, layout), self._requeue_signal()
        # The layout is that of local rank 0, so a rank that it started puts in its own local rank.
        child_rank = facts.child_rank
        if child_rank is not None and layout.ranks in ("to_start", "by_hand") and child_rank < len(layout.devices):
            layout.set_local_rank(child_rank)
        launched = launcher == "external" and layout.local_world_size
        has_own_device = len(layout.devices) > 1 and FAMILIES[strategy.family].rank_for_each != "node"
        # A plan is pickled, so it leaves the user's object out.
        description = strategy if strategy.instance is None else strategy._replace(instance=None)
        outcomes = StageOutcomes(description, tuple(self.decisions), tuple(facts.warnings), degrees)
        plan = Plan(
            **{name: value for name, value in vars(layout).items() if name not in ("ranks", "sources")},
            strategy=strategy.name,
            family=strategy.family,
            options=dict(strategy.options),
            launcher=launcher,
            accelerator=accelerator,
            device=layout.devices[layout.local_rank if has_own_device else 0],
            environment=facts.environment.name,
            ranks_per_node=topology.processes_per_node if launched else None,
            main_address=main_address,
            main_port=topology.main_port,
            precision=precision,
            master_weights=master_weights,
            sync_batchnorm=sync_batchnorm,
            tensor_parallel=degrees.tensor,
            context_parallel=degrees.context,
            timeout=request.value("timeout", Plan.timeout),
            script=facts.script,
            given=frozenset(request.settings) - ({"environment"} if request.value("environment") == RUN else set()),
            requeue_command=topology.requeue_command if requeue_signal else None,
            requeue_signal=requeue_signal,
            machine=facts.machine,
            sources=self._sources(layout),
            notes=tuple(facts.notes),
            outcomes=outcomes,
            decisions=outcomes.decisions,
            warnings=outcomes.warnings,
        )
        if workload:
            on_real_gpus = facts.probed and accelerator == "cuda"  # Their memory is probed only for a model.
            limit = probe.gpu_memory(facts.variables) if on_real_gpus else facts.machine.memory_limit(accelerator)
            try:
                if degrees.ranks > 1:
                    decisions = (*outcomes.decisions, workload.check_degrees(strategy, plan))
                    plan = replace(plan, outcomes=outcomes._replace(decisions=decisions))
                plan = plan.for_memory(workload.decide(strategy, plan, limit))
            except Refused as refusal:
                raise request.refusal(refusal.problem, refusal.fix, *refusal.guesses) from None
        injected = facts.environment is request.value("environment")
        return Resolution(plan, facts.environment, self.named or outcomes.final_strategy(plan.memory), injected)

    def _decide(self, table: Table, case: dict[str, str], subject: Callable[[], str], advice: str = "") -> str:
        """The row's outcome. If it refuses, `subject` says what was asked and where that came from."""
        row = table.find(case)
        if isinstance(row.outcome, Refuse):
            problem = f"{subject()} {row.reason} [{table.name} table, row {row.id}]"
            raise self.request.refusal(problem, advice or row.outcome.fix, *row.outcome.changes)
        outcome = case["asked"] if row.outcome == rules.AS_NAMED else row.outcome
        self.decisions.append(Decision(table.name, row.id, outcome, row.reason))
        return outcome

    def _accelerator(self) -> str:
        request, facts, topology = self.request, self.facts, self.facts.topology
        asked = request.value("accelerator", "auto")
        runs_on = FAMILIES[self.named.family].runs_on if self.named else "any"
        present = {kind for kind, count in facts.counts.items() if count}
        for kind in DEVICE_KINDS.keys() & {asked, runs_on} if facts.probed else ():
            if (module := DEVICE_KINDS[kind].counted_by) and probe.is_installed(module):
                present.add(kind)
        # Injected devices are checked at launch, so that ranks are known on a machine that lacks them.
        if "devices" in request.settings and request.settings["devices"].injected:
            present = {asked}
        launched = topology.started != "nothing" and topology.world_size != 1
        shared = launched or facts.traits.always_shared or request.value("num_nodes", 1) > 1
        case = {
            "asked": asked,
            "strategy_runs_on": runs_on,
            "gpu": "cuda" if "cuda" in present else "mps" if "mps" in present else "none",
            "tpu": "emulated" if facts.emulates_tpu else "yes" if "tpu" in present else "no",
            "ipu": "yes" if "ipu" in present else "no",
            "job": "shared" if shared else "alone",
        }
        label = request.label("accelerator", request.label("strategy"))
        return self._decide(rules.ACCELERATOR, case, lambda: f"{label} cannot run here ({facts.describe_machine()}).")

    def _layout(self, accelerator: str) -> RankLayout:
        request, facts, launch_line = self.request, self.facts, self.facts.topology.launch_line
        nodes = request.value("num_nodes", 1)
        case = {
            "started": "allocation" if launch_line else facts.topology.started,
            "processes_on_a_node": "one" if one_process_on_each_node(request, facts) else "several",
            "nodes_asked": "many" if nodes > 1 else "one",
        }
        family = FAMILIES[self.named.family if self.named else DEVICE_KINDS[accelerator].default_layout]
        builder = LayoutBuilder(request, facts, accelerator, family)
        advice = ""
        if launch_line and nodes > 1:
            local = (builder.picker.count_asked or builder.picker.visible or 1) if builder.rank_per_device else 1
            line = launch_line.replace("{nodes}", str(nodes)).replace("{devices}", str(local))
            advice = f"To train on {nodes} nodes, start the script with: {line}"
        subject = f"{request.label('num_nodes')} cannot be met from this shell or batch script."
        return builder.build(self._decide(rules.LAYOUT, case, lambda: subject, advice))

    def _strategy(self, accelerator: str, layout: RankLayout) -> StrategySpec:
        case = {"asked": self.named.family if self.named else "auto", "accelerator": accelerator, "span": layout.span}
        label = self.request.label("accelerator")
        where = f"on {accelerator} ({label})" if label else f"on {accelerator}"
        outcome = self._decide(rules.STRATEGY, case, lambda: self._cannot_run(layout, where))
        return self.named or STRATEGIES[outcome]

    def _degrees(self, strategy: StrategySpec, accelerator: str, layout: RankLayout) -> Degrees:
        request, topology = self.request, self.facts.topology
        degrees = Degrees(request.value("tensor_parallel", 1), request.value("context_parallel", 1))
        if degrees.ranks == 1:
            return degrees
        ranks = ranks_of(layout, topology.processes_per_node if layout.ranks == "running" else None, strategy.options)
        asked = " with ".join(map(request.label, degrees.changes_from(Degrees())))
        nodes = f" on {counted(layout.num_nodes, 'node')}" if layout.num_nodes else ""
        sources = [layout.sources.get("world_size", request.label("devices")), request.label("num_nodes")]
        where = f"{counted(layout.world_size, f'{accelerator} rank')}{nodes}"
        where += f" ({'; '.join(filter(None, sources))})" if any(sources) else ""
        subject = f"{asked} cannot run under {request.label('strategy', 'auto')} as {where}."
        try:
            row = check_ranks(self.named.family if self.named else "auto", accelerator, degrees, ranks, subject)
        except Refused as refusal:
            # A job that is smaller than one group may only lack devices, and adding them keeps the degrees.
            more = [{"devices": degrees.ranks}] if layout.world_size < degrees.ranks else []
            raise request.refusal(refusal.problem, refusal.fix, *more, *refusal.guesses) from None
        self.decisions.append(Decision(rules.MESH.name, row.id, str(row.outcome), row.reason))
        return degrees

    def _launcher(self, strategy: StrategySpec, layout: RankLayout) -> str:
        facts = self.facts
        starts_by = FAMILIES[strategy.family].starts_by
        case = {
            "ranks": layout.ranks,
            "starts_by": strategy.start_method if starts_by == "subprocess" else starts_by,
            "script": facts.script,
            "started_by": facts.traits.started_by,
            "span": layout.span,
        }
        where = f"under {facts.environment.name}"
        launcher = self._decide(rules.LAUNCHER, case, lambda: self._cannot_run(layout, where))
        if launcher in _WAITING_LAUNCHERS and layout.local_rank:
            flag, variable = self.request.label("strategy"), facts.source("local_rank")
            problem = f"{flag} starts this node's ranks itself, but {variable} says that they are started by hand."
            fix = f"Unset LOCAL_RANK and start the script once on each node, or use the strategy {strategy.family}."
            layout.launch_refusal = ConfigurationError(problem, fix)
            layout.set_local_rank(0)
        return launcher

    def _master_weights(self, precision: str, strategy: StrategySpec, accelerator: str) -> str:
        case = {"precision": precision, "strategy": strategy.variant, "accelerator": accelerator}
        flag, name = self.request.label("precision"), strategy.name
        return self._decide(rules.PRECISION, case, lambda: f"{flag} does not work with {name} on {accelerator}.")

    def _batchnorm(self, sync: bool, strategy: StrategySpec) -> None:
        case = {"sync_batchnorm": "yes" if sync else "no", "strategy": strategy.family}
        flag, name = self.request.label("sync_batchnorm"), self.request.label("strategy", strategy.name)
        self._decide(rules.BATCHNORM, case, lambda: f"{flag} does not work with {name}.")

    def _cannot_run(self, layout: RankLayout, where: str) -> str:
        subject = self.request.label("strategy", "strategy='auto'")
        if layout.world_size == 1:
            return f"{subject} cannot run {where}."
        devices = self.request.label("devices", "one for each device") if layout.local_world_size != 1 else ""
        nodes = layout.sources["num_nodes"] if layout.span == "many_nodes" else ""
        sources = dict.fromkeys(filter(None, [layout.sources.get("world_size", devices), nodes]))
        return f"{subject} cannot run {where} as {layout.world_size} ranks ({'; '.join(sources)})."

    def _main_address(self, strategy: StrategySpec, layout: RankLayout) -> str | None:
        topology = self.facts.topology
        address = topology.main_address
        if layout.span != "many_nodes":
            return address
        if address and "main_address" not in topology.sources and is_loopback(address):
            address = None
        found_at_launch = self.facts.traits.finds_address or FAMILIES[strategy.family].own_rendezvous
        if address is None and not found_at_launch and layout.launch_refusal is None:
            layout.launch_refusal = MissingAddress(
                f"The job has several nodes ({layout.sources['num_nodes']}), and nothing says where its first one is.",
                "Set MASTER_ADDR to the first node's name on every node, or start the job with a launcher that does, "
                "such as srun, torchrun or `accelerator-connector run`.",
            )
        return address

    def _requeue_signal(self) -> signal.Signals | None:
        number: signal.Signals | None = self.request.value("requeue_signal", signal.SIGUSR1)
        if number and number not in STOP_SIGNALS and self.facts.environment.name == RUN:
            problem = f"{self.request.label('requeue_signal')} asks for {number.name}, which would end `run` itself."
            raise ConfigurationError(problem, "Use SIGUSR1 or SIGHUP, or start the ranks with srun.")
        return number

    def _sources(self, layout: RankLayout) -> dict[str, str]:
        facts = self.facts
        sources = {name: facts.source(name) for name in facts.topology.sources}
        # Where we count a node's ranks ourselves, the launcher's own numbers are those of its processes.
        if "world_size" not in layout.sources:
            sources = {name: source for name, source in sources.items() if name not in ("global_rank", "world_size")}
        sources.update({name: setting.label for name, setting in self.request.settings.items()})
        sources.update({name: source for name, source in layout.sources.items() if source})
        if facts.forced_by:
            sources["environment"] = facts.forced_by
        return sources


def _callers_level() -> int:
    """The `stacklevel` of the first frame outside this package, as this function's caller counts."""
    level, frame = 0, inspect.currentframe()
    while frame and frame.f_back and frame.f_globals.get("__name__", "").startswith("accelerator_connector."):
        level, frame = level + 1, frame.f_back
    return level
