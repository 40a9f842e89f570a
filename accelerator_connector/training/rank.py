"""Joins a running job as one rank, and sets models up under its strategy."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from .._compat.torch import default_group_timeout
from ..connector import apply_memory_decision
from ..distributed.data_shards import DataShardCollectives
from ..distributed.process_group import group_timeout
from ..errors import ConfigurationError, RankError
from ..launchers.job import Job
from ..selection.plan import Plan
from ..selection.speed.layouts import Batching
from ..sizing.check import MemoryCheck, memory_of
from ..strategies import PipelineStrategy, Strategy
from ..strategies.common.names import StateLayout, group_names
from ..strategies.common.precision import LossScaler, Precision
from ..strategies.common.pretrained import pretrained_tensors
from ..strategies.engine import Engine, Site
from . import randomness
from .data.groups import RankGroups
from .data.loader import DistributedLoader


class LiveRank:
    """This process as a rank of a running job: its device, its collectives and its strategy."""

    def __init__(self, job: Job, strategy: Strategy) -> None:
        self.job = job
        self.plan: Plan = job.plan
        self.is_global_zero = self.plan.global_rank == 0
        self.strategy = strategy
        self.device = strategy.claim_device(self.plan)
        self.collectives = strategy.connect(job)
        self._find_data_shard()
        self.precision = Precision.of(self.plan)
        self._scaler = LossScaler() if self.precision.scales_loss else None
        self._memory_check: MemoryCheck | None = None

    def _find_data_shard(self) -> None:
        strategy = self.strategy
        self.shard = strategy.shard(self.plan)
        #: None unless several ranks compute the same values on each data shard. A pipeline's each compute a part.
        self.groups: RankGroups | None = None
        if self.shard[1] < self.collectives.size and not isinstance(strategy, PipelineStrategy):
            self.groups = RankGroups(DataShardCollectives(self.collectives, self.shard), self.device)
        #: The collectives in which such a group counts once.
        self.shards = self.groups.shards if self.groups else self.collectives
        #: False on a rank whose results repeat those of a lower one.
        self.is_first_in_group = self.groups is None or self.groups.shards.is_first

    def setup(self, module: nn.Module, optimizers: Sequence[Optimizer]) -> Engine:
        """Builds an engine for a loop other than the Trainer's, whose layout never changes."""
        self.choose_layout(module, optimizers, None, None)
        return self.build_engine(module, optimizers, None)

    def choose_layout(
        self,
        module: nn.Module,
        optimizers: Sequence[Optimizer],
        loop: Mapping[str, Any] | None,
        batching: Batching | None,
    ) -> None:
        """Checks the model. With the Trainer's `loop`, `auto` may change the strategy, and what `batching` allows."""
        self.job.named_barrier("set-up")  # Unlike a collective, it waits for as long as a download goes on.
        optimizer = optimizers[0] if optimizers else None
        layout = StateLayout.of(module, optimizer)
        layout.groups.extend(group for other in optimizers[1:] for group in group_names(module, other))
        digest = hashlib.sha256(repr(layout).encode()).digest()
        memory = (memory_of(self.plan, self.device), self.plan.local_world_size)
        # Ranks that read their own shards compare no values. A path may differ between nodes.
        pending = [one for one in pretrained_tensors(module).values() if one.is_pending]
        reads = (len(pending), sorted({one.source.revision or "" for one in pending} - {""}))
        digests, memories, all_reads = zip(*self.collectives.all_gather_object((digest, memory, reads)), strict=True)
        if len(set(digests)) > 1:
            self._refuse_different_models(layout)
        if differing := [rank for rank, other in enumerate(all_reads) if other != all_reads[0]]:
            found = [f"{all_reads[rank][0]} tensors {all_reads[rank][1] or ''}".strip() for rank in (0, differing[0])]
            problem = f"load_pretrained reads {found[0]} on rank 0, and {found[1]} on rank {differing[0]}."
            raise ConfigurationError(problem, "Call it alike on every rank, and give revision= a commit.")
        self._memory_check = MemoryCheck(self.plan, module, optimizers, loop, batching)
        decision = self._memory_check.agree(memories, self.collectives)
        degrees = self.plan.degrees
        self.plan, strategy = apply_memory_decision(decision, self.plan, self.strategy)
        if strategy is not self.strategy:
            strategy.check(self.plan)
            self.strategy = strategy
        if self.plan.degrees != degrees:
            self._find_data_shard()

    def build_engine(
        self, module: nn.Module, optimizers: Sequence[Optimizer], loop: Mapping[str, Any] | None
    ) -> Engine:
        optimizer = optimizers[0] if optimizers else None
        precision = self.precision.for_model(module)
        reach = self.job.all_ranks_reach
        site = Site(self.plan, self.device, self.collectives, precision, self.shard, self._scaler, loop or {}, reach)
        with default_group_timeout(group_timeout(self.plan)):
            engine = self.strategy.setup(module, optimizer, site)
        try:
            if self.plan.degrees.ranks > 1 and not engine.applies_degrees:
                problem = f"{self.plan.degrees} was asked for, and {type(engine).__name__} does not split a model."
                raise ConfigurationError(problem, "Use strategy='ddp' or 'fsdp', or leave the degrees out.")
            for other in optimizers[1:]:
                engine.add_optimizer(other)
        except BaseException:
            engine.abandon()
            raise
        engine.follow_groups()
        if self.groups:
            self.groups.share_random_state()
        if loop is None:  # A hand-written loop never says that it is done.
            self.job.release_at_exit(engine.abandon)
        return engine

    def distribute(
        self, loader: Any, *, fillers: bool, shards_itself: bool, device: torch.device | None
    ) -> DistributedLoader:
        """`loader`, giving the batches of this rank's data shard."""
        return DistributedLoader(
            loader,
            self.collectives,
            shard=self.shard,
            fillers=fillers,
            shards_itself=shards_itself,
            device=device,
            groups=self.groups,
        )

    def reseed(self) -> None:
        """Makes the data shards draw different random numbers, and the ranks of each the same."""
        if self.groups:
            self.groups.share_random_state()
        randomness.reseed_duplicate_ranks(self.shards, self.device)

    @contextmanager
    def explaining_out_of_memory(self) -> Iterator[None]:
        """Adds advice on what would fit to an out-of-memory error in the block."""
        try:
            yield
        except (RuntimeError, MemoryError) as failure:
            if self._memory_check is not None and not isinstance(failure, RankError):
                self._memory_check.explain(failure, self.plan)
            raise

    @contextmanager
    def explaining_chosen_degrees(self) -> Iterator[None]:
        """A refusal in the block may name a degree that the user never gave."""
        try:
            yield
        except ConfigurationError as refusal:
            if self.plan.degrees != self.plan.outcomes.degrees and "_parallel" in str(refusal):
                refusal.fix += f" auto chose {self.plan.degrees}; with tensor_parallel=1 it chooses no degree."
                refusal.args = (refusal.problem, refusal.fix, refusal.changes)
            raise

    def _refuse_different_models(self, layout: StateLayout) -> None:
        # A back end would hang, abort, or average tensors that have nothing to do with each other.
        layouts = self.collectives.all_gather_object(layout)
        rank, other = next((rank, other) for rank, other in enumerate(layouts) if repr(other) != repr(layouts[0]))
        first = layouts[0].shapes
        name = next((name for name in {**first, **other.shapes} if first.get(name) != other.shapes.get(name)), "")
        difference = f"{name} is {first.get(name, 'absent')} on rank 0 and {other.shapes.get(name, 'absent')} there"
        raise ConfigurationError(
            f"Rank {rank} built another model than rank 0: "
            f"{difference if name else 'their order, ties or optimizer groups differ'}.",
            "Build the same model and optimizer on every rank. If the script draws its settings at random, "
            "seed that, or use a spawn strategy, which sends one model to all ranks.",
        )
