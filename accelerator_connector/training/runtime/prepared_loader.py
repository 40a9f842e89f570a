"""The wrapper that `Runtime.setup_dataloaders` returns for a loader."""

from collections.abc import Iterator
from typing import Any

import torch

from ..data.batches import count_samples
from ..data.distributor import MicroBatch
from ..session import Session
from ..steps.agreement import refuse_drift
from .batch_tracker import FetchedBatch
from .gathering import LoaderPass
from .tracking import LoopTracker


class PreparedLoader:
    """A wrapper that gives this rank its batches of the user's loader, on its device.

    Where this rank has no batch, a training pass gets a filler batch. An evaluation would count that twice, so it gets
    one only if the strategy, or a collective in the loop's body, needs every rank.
    """

    def __init__(self, session: Session, tracker: LoopTracker, loader: Any, shards_itself: bool, move: Any) -> None:
        self._rank = rank = session.join()
        self._session, self._tracker, self._loader = session, tracker, loader
        device = None if move is None else rank.device
        self._distributed = rank.distribute(loader, fillers=True, shards_itself=shards_itself, device=device)
        self._move = move
        self._epoch = 0
        self._in_epoch = self._is_evaluating = self._body_needed_all = False
        self._is_filler, self._pass = False, LoaderPass()

    @property
    def is_filler(self) -> bool:
        """The running batch repeats another, so that this rank stays in lockstep. `backward` gives it no weight."""
        self._pass.reads_is_filler |= not self._pass.has_ended
        return self._is_filler

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self)["_loader"], name)

    def __len__(self) -> int:
        rounds, own = self._distributed.rounds, self._distributed.own_batches
        if rounds is None or own is None:
            raise TypeError("the length of this loader is not known")
        # Not by the model's mode: a loop computes its schedule from this while a pretrained model is in eval mode.
        evaluates = self._is_evaluating or not torch.is_grad_enabled()
        return own if evaluates and not (self._body_needed_all or self._is_in_lockstep()) else rounds

    def _is_in_lockstep(self) -> bool:
        return any(model.engine.evaluates_in_lockstep for model in self._tracker.models)

    def __iter__(self) -> Iterator[Any]:
        session, tracker, move = self._session, self._tracker, self._move
        engines, lockstep = [model.engine for model in tracker.models], self._is_in_lockstep()
        training = torch.is_grad_enabled() and any(engine.module.training for engine in engines)
        for engine in engines:
            engine.refuse_replaced_parameters()
            if not training:
                engine.broadcast_buffers()
        tracker.sync_metrics(self._rank.shards)
        self._epoch += self._in_epoch  # The last pass was left early.
        self._in_epoch, self._is_evaluating = True, not training
        this_pass, is_first, shards = object(), True, self._rank.shard[1]
        calls, evaluations, backwards = session.collective_calls, tracker.evaluations, tracker.backwards
        record = self._pass = LoaderPass()
        try:
            for micro_batch in self._distributed.epoch(self._epoch):
                self._is_filler = not micro_batch.size
                total = self._total_samples(micro_batch)
                # A body may evaluate under `no_grad`, with the model left in training mode.
                trains = training and tracker.evaluations == evaluations
                needs_all = lockstep or trains or session.collective_calls != calls or shards == 1
                if is_first and not needs_all and self._distributed.rounds in (1, None):
                    # No earlier round has shown whether it does, so the ranks that run the body are polled.
                    session.poll_is_open = True
                    needs_all = not micro_batch.size and session.answer_poll(needs_all_ranks=False)
                if micro_batch.size or needs_all:
                    batch = micro_batch.batch if move is None else move(micro_batch.batch)
                    if shards > 1:
                        is_ragged = micro_batch.size * shards != total
                        tracker.batches.record_fetch(FetchedBatch(this_pass, micro_batch.size, total, batch, is_ragged))
                        record.given.append((micro_batch.size or count_samples(batch), self._is_filler))
                        tracker.last_pass = record
                    if self._is_filler != session.on_filler:
                        self._set_filler(self._is_filler)
                    uses = self._count_uses() if len(record.given) == 1 else None
                    yield batch
                    if uses is not None:
                        record.left_first_unused |= self._count_uses() == uses
                if session.poll_is_open:
                    session.answer_poll(needs_all_ranks=False)
                is_first = False
            self._epoch, self._in_epoch = self._epoch + 1, False
            self._body_needed_all = session.collective_calls != calls and not training
            if tracker.backwards != backwards:
                for engine in engines:
                    refuse_drift(engine)
        finally:
            session.answer_poll(needs_all_ranks=False)
            tracker.batches.end_pass(this_pass)
            record.has_ended, tracker.last_pass = True, record
            self._is_evaluating = False
            self._set_filler(False)

    def _count_uses(self) -> int:
        return self._tracker.evaluations + self._tracker.forwards + self._session.collective_calls

    def _set_filler(self, is_filler: bool) -> None:
        self._is_filler = self._session.on_filler = is_filler
        for model in self._tracker.models:
            if model.engine.batchnorm is not None:
                model.engine.batchnorm.counts = not is_filler

    def _total_samples(self, micro_batch: MicroBatch) -> int:
        total, lost = micro_batch.window_samples, micro_batch.lost
        if self._distributed.may_lose_samples and self._rank.shard[1] > 1 and torch.is_grad_enabled():
            lost = int(self._rank.shards.all_reduce(torch.tensor(lost)))
        return total - lost

    def state_dict(self) -> dict[str, Any]:
        return {"epoch": self._epoch, "data": self._distributed.state()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._epoch, self._in_epoch = state["epoch"], False
        self._distributed.restore(state["data"])
