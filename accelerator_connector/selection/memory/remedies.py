"""Finds the changes with which a model would need less memory, the cheapest first."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from copy import copy
from functools import cached_property, partial
from itertools import islice
from math import ceil, lcm
from typing import NamedTuple

from ...errors import ConfigurationError
from ..catalog import STRATEGIES, StrategySpec
from ..degrees import Degrees
from ..flags.fixes import Changes, shown
from ..rules import CANDIDATES
from .estimate import CHECKPOINTING, MemoryEstimate
from .model import size_text
from .planner import MemoryPlanner, name_of

_FSDP = STRATEGIES[CANDIDATES["fully_sharded_fits"]]
HOW_TO_CHECKPOINT = "FSDPStrategy(activation_checkpointing=True) or model.gradient_checkpointing_enable()"
_MOST_RANKS = 2**16
_COUNTS_TRIED_IN_TURN = 16
_FLOAT32, _BFLOAT16 = "32-true", "bf16-mixed"


class Remedy(NamedTuple):
    """Another way to run the job."""

    #: What it changes, in words.
    title: str
    strategy: StrategySpec
    degrees: Degrees
    ranks: int
    estimate: MemoryEstimate


class Remedies:
    """The ways for a job to need no more than `budget` on a rank."""

    def __init__(self, planner: MemoryPlanner, budget: float) -> None:
        self._planner, self._job, self._model, self._budget = planner, planner.job, planner.model, budget
        own = planner.spec.options if planner.spec.family == _FSDP.family else {}
        self._checkpoints = bool(self._model.checkpoints or own.get(CHECKPOINTING))
        # On a CPU, the host's memory is the device's.
        self._can_offload = self._job.accelerator != "cpu" and not own.get("cpu_offload")
        self._fsdp = planner.with_own_options(_FSDP.name)

    @cached_property
    def _can_checkpoint(self) -> bool:
        if self._checkpoints or not self._model.can_checkpoint:
            return False
        try:
            self._planner.estimate(_checkpointed(self._fsdp))
        except ConfigurationError:  # The step does not run with it, or would compute something else.
            return False
        return True

    @cached_property
    def found(self) -> list[Remedy]:
        """Those that train the same weights in the same precision."""
        return list(self._search())

    def _cheap_steps(self) -> Iterator[list[Remedy]]:
        """What fits by more sharding, and then by checkpointing."""
        planner = self._planner
        named = [STRATEGIES[name] for name in planner.sharding_strategies()]
        fsdp = [_with(self._fsdp, **spec.options) for spec in named if spec.family == _FSDP.family]
        # Another family would lose the options that FSDP was given.
        sharding = [spec for spec in named if spec.family != _FSDP.family and not self._fsdp.options] + fsdp
        yield self._first_that_fits("more sharding", sharding)
        specs = [planner.spec, *sharding] if self._model.checkpointing_is_a_flag else fsdp
        specs = [*specs, self._fsdp] if self._can_checkpoint else []
        yield self._first_that_fits("activation checkpointing", map(_checkpointed, specs))

    def _search(self) -> Iterator[Remedy]:
        more_sharding, checkpointed = self._cheap_steps()
        yield from more_sharding + checkpointed
        if not self._planner.allows(self._fsdp):
            return
        # Where checkpointing is not enough alone, it may be beside another change.
        bases = [self._fsdp, _checkpointed(self._fsdp)] if self._can_checkpoint and not checkpointed else [self._fsdp]
        if not more_sharding:
            yield from self._higher_degrees(bases)
            yield from self._more_devices(bases)
        if self._can_offload:
            yield from self._first_that_fits("offload", (_with(base, cpu_offload=True) for base in bases))

    def _remedy(self, title: str, spec: StrategySpec, degrees: Degrees | None = None, ranks: int = 0) -> Remedy:
        degrees, ranks = degrees or self._job.degrees, ranks or self._job.world_size
        return Remedy(title, spec, degrees, ranks, self._planner.estimate(spec, ranks, degrees))

    def _fits(self, remedy: Remedy) -> bool:
        return remedy.estimate.peak <= self._budget

    def _first_that_fits(self, title: str, specs: Iterable[StrategySpec]) -> list[Remedy]:
        remedies = (self._remedy(title, spec) for spec in specs if self._planner.allows(spec))
        return next(([remedy] for remedy in remedies if self._fits(remedy)), [])

    def _higher_degrees(self, bases: list[StrategySpec]) -> list[Remedy]:
        """The fewest ranks on one batch that fit, and of those the degrees that need least."""
        now, model = self._job.degrees, self._model
        if self._planner.planned.activations is None:
            return []  # They save activations, and little else that sharding does not.
        splittable = model.splittable()
        candidates = [each for each in self._job.rank_counts._replace(options={}).degrees() if each.ranks > now.ranks]
        candidates = [each for each in candidates if splittable.may_advise(each, now)]
        for count in sorted({each.ranks for each in candidates}):
            for base in bases:
                tried = (self._remedy(_title(each), base, each) for each in candidates if each.ranks == count)
                if fitting := list(filter(self._fits, tried)):
                    return [min(fitting, key=lambda remedy: remedy.estimate.peak)]
        return []

    def _more_devices(self, bases: list[StrategySpec]) -> list[Remedy]:
        """The fewest fully sharded ranks that fit. Past one node, only whole nodes count."""
        now, per_node, group = self._job.world_size, self._ranks_per_node(), self._job.degrees.ranks
        step = lcm(per_node, group)
        in_one_node = range(now + group, per_node + 1, group)
        in_more_nodes = range((max(now, per_node) // step + 1) * step, _MOST_RANKS + 1, step)

        def fits(spec: StrategySpec, ranks: int) -> bool:
            return self._fits(self._remedy("", spec, ranks=ranks))

        def fewest(spec: StrategySpec) -> Iterator[Remedy]:
            for counts in (in_one_node, in_more_nodes):
                if ranks := _fewest(counts, partial(fits, spec)):
                    yield self._remedy("more devices", spec, ranks=ranks)
                    return

        return sorted((remedy for base in bases for remedy in fewest(base)), key=lambda remedy: remedy.ranks)[:1]

    def _ranks_per_node(self) -> int:
        job = self._job
        if job.accelerator == "cpu" and job.num_nodes == 1:
            return _MOST_RANKS
        most = max(job.machine.cuda if job.accelerator == "cuda" else 0, job.local_world_size or 1)
        return max(most - most % job.tensor_parallel, job.tensor_parallel)

    def _other_training(self) -> Iterator[str]:
        """Bfloat16 and LoRA in words, where they fit on these ranks and save a costlier remedy."""
        job, (more_sharding, checkpointed) = self._job, self._cheap_steps()
        precisions = [_BFLOAT16] if (job.precision, job.accelerator) == (_FLOAT32, "cuda") else []
        steps = 0 if more_sharding else 1 if checkpointed else 2
        for precision in precisions:
            yield from self._retrained("bfloat16", {"precision": precision}, steps)
        most = max(job.world_size, self._ranks_per_node())
        these_nodes_do = any(each.ranks <= most and not each.estimate.offloaded for each in self.found)
        if self._model.with_lora and not self._model.has_lora and not these_nodes_do:
            tries = [("LoRA", {}), *(("LoRA in bfloat16", {"precision": each}) for each in precisions)]
            found = (text for title, more in tries for text in self._retrained(title, {"lora": True, **more}, 2))
            yield from islice(found, 1)

    def _retrained(self, title: str, made: Changes, steps: int) -> list[str]:
        """What fits once these changes are `made`: the plan as it is, or the first of so many cheap steps."""
        model, degrees, precision = self._model, self._job.degrees, str(made.get("precision", self._job.precision))
        with suppress(ConfigurationError):  # Such as a step that cannot run that way, or LoRA without peft.
            if model.with_lora and (model.has_lora or "lora" in made):
                model = copy(model.with_lora(precision))
                model.checkpoints, model.checkpointing_is_a_flag = self._model.checkpoints, True
            planner = self._planner.retrained(model, precision)
            # Another headroom means that its batch was left out.
            if planner.headroom != self._planner.headroom or (
                degrees.ranks > 1 and not model.splittable().takes(degrees)
            ):
                return []
            other = Remedies(planner, self._budget)
            found = other._first_that_fits("", [planner.spec])
            for remedy in found or next(filter(None, islice(other._cheap_steps(), steps)), []):
                titled = remedy._replace(title=" and ".join(filter(None, [title, remedy.title])))
                return [other._describe(titled, made)]
        return []

    def changes(self, remedy: Remedy, made: Changes | None = None) -> Changes:
        """The remedy as changes to the flags, after those that are `made` already."""
        job, spec, changes = self._job, remedy.strategy, dict(remedy.degrees.changes_from(self._job.degrees))
        if remedy.ranks != job.world_size:
            per_node = self._ranks_per_node()
            counts = {"devices": min(remedy.ranks, per_node), "num_nodes": ceil(remedy.ranks / per_node)}
            now = {"devices": job.local_world_size, "num_nodes": job.num_nodes}
            changes |= {flag: count for flag, count in counts.items() if count != now[flag]}
        if self._model.checkpointing_is_a_flag and spec.options.get(CHECKPOINTING):
            spec = spec._replace(options={name: one for name, one in spec.options.items() if name != CHECKPOINTING})
            changes = {CHECKPOINTING: True, **changes}
        changes = {**(made or {}), **changes}
        auto_finds_it = "strategy" not in job.given and remedy.ranks > 1 and name_of(spec) in CANDIDATES.values()
        is_planned = spec.is_same_as(self._planner.spec)
        if not (changes and (auto_finds_it or is_planned)):
            changes = {"strategy": name_of(spec) or spec.build(), **changes}
        return changes

    def text(self, promise: str, quoted: MemoryEstimate, advice: str = "") -> str:
        """Each remedy with its figure. `promise` is what they would do, such as "fit". It follows `quoted`'s total.

        `advice` names a ranked layout that does so too.
        """
        if self.found:
            first = f"What would {promise}: {'; '.join(map(self._describe, self.found))}."
            if self._model.checkpointing_is_a_flag and any(CHECKPOINTING in self.changes(each) for each in self.found):
                first += f" Checkpointing is --activation-checkpointing here, and {HOW_TO_CHECKPOINT} in a script."
            first = f"{advice} {first}".strip()
        else:
            first = advice or f"No change of strategy or of the number of devices would {promise}; try larger devices."
        if others := "; ".join(self._other_training()):
            first += f" If what is trained may change: {others}."
        if (activations := quoted.activations) is None:
            other = "" if self._checkpoints else " or activation checkpointing"
            return f"{first} A smaller batch{other} saves activations."
        smaller = "A shorter sequence" if self._model.samples == 1 else "A smaller batch"
        return f"{first} {smaller} saves activations, which take {size_text(activations)}."

    def _describe(self, remedy: Remedy, made: Changes | None = None) -> str:
        title, estimate = remedy.title, remedy.estimate
        if remedy.strategy.options.get(CHECKPOINTING) and not self._checkpoints and "checkpointing" not in title:
            title += " and activation checkpointing"
        if remedy.ranks != self._job.world_size:
            nodes = ceil(remedy.ranks / self._ranks_per_node())
            title += f", {remedy.ranks:,} fully sharded ranks" + (f" on {nodes:,} nodes" if nodes > 1 else "")
        flags = ", ".join(_flag(*change) for change in self.changes(remedy, made).items())
        host = f", and {size_text(estimate.offloaded)} of host memory for each rank" if estimate.offloaded else ""
        return f"{title}, with {flags} ({size_text(estimate.peak)}{host})"


def _fewest(counts: range, fits: Callable[[int], bool]) -> int | None:
    """It searches upwards, since padding can make very many ranks need more each than a few do."""
    start = at = 0
    while start < len(counts):
        if fits(counts[at]):
            return counts[bisect_left(counts, True, start, at, key=fits)]
        start, at = at + 1, min(at + 1 if at + 1 < _COUNTS_TRIED_IN_TURN else 2 * at, len(counts) - 1)
    return None


def _flag(name: str, value: object) -> str:
    return "--lora" if name == "lora" else f"{name}={shown(value, with_options=True)}"


def _with(spec: StrategySpec, **options: object) -> StrategySpec:
    return spec._replace(options={**spec.options, **options})


def _checkpointed(spec: StrategySpec) -> StrategySpec:
    return _with(spec, **{CHECKPOINTING: True})


def _title(degrees: Degrees) -> str:
    return " and ".join(name for name, degree in degrees._asdict().items() if degree > 1) + " parallel"
