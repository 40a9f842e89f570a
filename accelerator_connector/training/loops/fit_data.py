"""A fit's loaders: when their hooks are called, and how many of their batches an epoch runs."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from ...errors import ConfigurationError
from ...selection.speed.layouts import Batching, accumulation_for
from ...sizing.check import chosen_batch_size
from ...strategies.common.checks import is_sharded
from .. import randomness
from ..data.batches import count_samples
from ..data.loader import DistributedLoader
from ..data.rebatching import Rebatching
from ..module import defined_by_user
from ..settings import batches_for
from .context import LoopContext
from .evaluation import STAGES, EvaluationLoop, limited_rounds
from .hooks import BATCH_EVENTS

TRAIN, VALIDATION = "train_dataloader", "val_dataloader"


class _OriginalLoader(NamedTuple):
    """A training loader's batch size, the data shards that read it, and the rounds that it gives them."""

    batch_size: int | None
    shards: int
    rounds: int | None


class FitData:
    """Makes the loaders before `configure_optimizers`, or for a LightningModule as late as Lightning does.

    A LightningModule's is also made as soon as a hook reads it, or its length, from the Trainer.
    """

    def __init__(self, context: LoopContext) -> None:
        self._context, self._settings, self._state = context, context.settings, context.state
        self._to_make = {TRAIN: self._make_training, VALIDATION: self._make_validation}
        self._is_on_demand = context.follows_lightnings_order
        if self._is_on_demand:
            context.require_loader = self.require
        context.find_batching, context.follow_layout = self._find_batching, self._follow_layout
        self._loader: DistributedLoader | None = None
        #: The training loader as the user set it up, and what `auto` has made of that, if anything.
        self._original = _OriginalLoader(None, 1, None)
        self._rebatching: Rebatching | None = None
        #: The user's rounds do not make up `global_batch_size`, so a whole step counts as an original round.
        self._counts_steps = False
        self._validation: EvaluationLoop | None = None
        #: There is no validation only because `limit_val_batches` was 0.
        self._is_switched_off = False
        #: A checkpoint's state for the loaders that are still to be made.
        self._saved: dict[str, Any] = {}
        #: The rounds in an epoch, or None for a loader with no length.
        self.rounds: int | None = None
        # The Trainer's attributes and checkpoints count the original rounds, whatever `auto` chose. So do these three.
        self.batch_limit: int | None = None
        self.original_rounds: int | None = None
        #: The rounds between two validations, or None to validate at the end of an epoch.
        self.validation_interval: int | None = None

    # Making them. Every rank takes part.

    def make_early(self) -> bool:
        """Makes those that need not wait for `on_fit_start`, and returns whether any other is left."""
        self.serve_other_ranks()
        # With a global_batch_size the strategy's set-up depends on the loader.
        may_wait = self._is_on_demand and self._settings.global_batch_size is None
        for hook in list(self._to_make):
            if not (may_wait and self._context.loader_owner(hook) is not None):
                self.require(hook)
        if not self._to_make:
            self.read_limits()
        return bool(self._to_make)

    def require(self, hook: str) -> None:
        while hook in self._to_make:
            self._make_requested(hook)

    def serve_other_ranks(self) -> None:
        """Follows hooks in which only some ranks may have asked for a loader."""
        while self._is_on_demand and self._to_make and self._make_requested(None):
            pass

    def _make_requested(self, hook: str | None) -> bool:
        requests = self._context.rank.collectives.all_gather_object(hook) if self._is_on_demand else [hook]
        if requested := next(filter(None, requests), None):
            self._to_make.pop(requested)()
            self._restore_those_made()
        return bool(requested)

    def _make_training(self) -> None:
        context = self._context
        self._state.train_dataloader = context.required_loader(TRAIN)
        loader = self._loader = self._distribute_training(self._state.train_dataloader)
        loader.stop_with(context.rank.job.has_stop_signal)
        self._original = self._as_set_up(loader)
        batch_size = self._original.batch_size
        self._count_steps_if_uneven(loader)
        self._read_training_limits(loader)
        self._state.can_rebatch = loader.can_rebatch
        if batch_size:
            self._state.batching = self._batching(batch_size, self._settings.global_batch_size)

    def _batching(self, batch_size: int, global_batch_size: int | None) -> Batching:
        settings = self._settings
        amounts = {name: getattr(settings, name) for name in ("limit_train_batches", "val_check_interval")}
        counts = tuple((name, amount) for name, amount in amounts.items() if not isinstance(amount, float) and amount)
        rounded = [name for name, amount in amounts.items() if isinstance(amount, float) and 0 < amount < 1]
        rounded += ["drop_last"] if self._loader and self._loader.drop_last else []
        accumulation = settings.accumulate_grad_batches
        return Batching(batch_size, accumulation, global_batch_size, counts=counts, whole_batches=tuple(rounded))

    def _distribute_training(self, given: Any) -> DistributedLoader:
        loader, rank, forced = self._context.distribute(given), self._context.rank, self._state.forced_layout
        if forced and forced.batch_size != loader.batch_size:
            if not loader.can_rebatch:
                problem = f"The training {type(given).__name__} cannot be read in batches of {forced.batch_size}."
                raise ConfigurationError(problem, "Give it that batch size in the script.")
            samples = forced.batch_size * rank.shard[1]
            loader.redistribute(rank.shard, rank.groups, Rebatching(forced.batch_size, samples, samples))
        return loader

    def _as_set_up(self, loader: DistributedLoader) -> _OriginalLoader:
        """A model that an earlier fit left split keeps that fit's degrees, although the user never gave them."""
        rank = self._context.rank
        shards = rank.shard[1] * rank.plan.degrees.ranks // rank.plan.outcomes.degrees.ranks
        if shards != rank.shard[1]:
            if not (loader.can_rebatch and self._settings.global_batch_size):
                problem = (
                    f"An earlier fit left the model split by {rank.plan.degrees}, and so would change this one's steps."
                )
                fix = "Give this fit a plain DataLoader and a global_batch_size, or give the Trainer those degrees."
                raise ConfigurationError(problem, fix)
            loader.redistribute((0, shards), None, None)  # only to count its rounds
        return _OriginalLoader(loader.batch_size, shards, loader.rounds)

    def _count_steps_if_uneven(self, loader: DistributedLoader) -> None:
        """`auto` may yet take a layout that divides `global_batch_size`. No count may depend on which."""
        context, state, samples = self._context, self._state, self._settings.global_batch_size
        batch_size, shards, _ = self._original
        is_fixed = "strategy" in context.rank.plan.given or state.forced_layout or state.requested_accumulation
        may_change = loader.can_rebatch and not is_fixed and getattr(context.module, "example_batch", None) is not None
        if may_change and samples and batch_size and samples % (batch_size * shards):
            loader.redistribute((0, 1), None, Rebatching(samples, samples, samples))  # only to count its steps
            self._original, self._counts_steps = self._original._replace(rounds=loader.rounds), True

    def _make_validation(self) -> None:
        context, has_step = self._context, defined_by_user(self._context.module, "validation_step")
        if not has_step and context.call.loaders.get(VALIDATION) is not None:
            problem = f"fit was given val_dataloaders, but {type(context.module).__name__} has no validation_step()."
            raise ConfigurationError(problem, "Define validation_step, or leave out val_dataloaders.")
        self._is_switched_off = has_step and self._settings.limit_val_batches == 0
        loaders = context.find_loader(VALIDATION) if has_step and not self._is_switched_off else None
        self._validation = None if loaders is None else EvaluationLoop(context, STAGES["validate"], loaders)

    def restore(self, training: dict[str, Any] | None, validation: list[dict[str, Any]]) -> None:
        """Gives each loader its state from a checkpoint, now or once it is made. Lightning's files have none."""
        self._saved = {VALIDATION: validation, **({TRAIN: training} if training else {})}
        self._restore_those_made()

    def _restore_those_made(self) -> None:
        if self._loader is not None and TRAIN in self._saved:
            self._loader.restore(self._saved.pop(TRAIN))
        if self._validation is not None:
            for loader, saved in zip(self._validation.loaders, self._saved.pop(VALIDATION, ()), strict=False):
                loader.restore(saved, afresh=True)

    # Following the layout that `auto` chooses, which is after they are made, and before they are read or restored.

    def _find_batching(self) -> Batching | None:
        context, state, settings, plan = self._context, self._state, self._settings, self._context.rank.plan
        if (example := getattr(context.module, "example_batch", None)) is None:
            return state.batching
        if state.batching is None:  # The loader has no batch size, or its hook is still to come.
            state.batching = self._batching(count_samples(example), None)
        is_fixed = "strategy" in plan.given or is_sharded(context.module) or state.forced_layout is not None
        decides = context.rank.is_global_zero and plan.machine.device_name and not is_fixed
        if decides and settings.global_batch_size:
            from .layout_conditions import with_freedoms  # It is slow to import.

            validation = self._validation.loaders if self._validation else []
            state.batching = with_freedoms(state.batching, context, self.loader, validation)
        return state.batching

    def _follow_layout(self) -> None:
        context, rank, loader = self._context, self._context.rank, self._loader
        chosen_size, (original_size, original_shards, _) = chosen_batch_size(rank.plan), self._original
        if not (loader and original_size and (chosen_size or rank.shard[1] != original_shards or self._counts_steps)):
            return
        batch_size, original_samples = chosen_size or original_size, original_size * original_shards
        if self._counts_steps and (samples := self._settings.global_batch_size):
            accumulation_for(samples, batch_size, rank.shard[1], None)  # It refuses a layout that does not divide them.
            original_samples = samples
        self._rebatching = Rebatching(batch_size, batch_size * rank.shard[1], original_samples)
        loader.redistribute(rank.shard, rank.groups, self._rebatching)
        if rank.shard[1] != original_shards:
            context.count_data_shards()
            for one in self._validation.loaders if self._validation else ():
                one.redistribute(rank.shard, rank.groups, None)
        context.hooks.listeners.append(self._refuse_late_batch_hooks)
        self.read_limits()

    def _refuse_late_batch_hooks(self, added: list[Any]) -> None:
        if hook := self._context.hooks.users_own(BATCH_EVENTS):
            problem = f"{hook} was added after strategy='auto' had changed the batches, for each of which it would run."
            raise ConfigurationError(problem, "Give the callback to the Trainer, or add it in the setup hook.")

    @property
    def accumulation(self) -> int:
        """The rounds that a step really has."""
        original = self._settings.accumulate_grad_batches
        return self._rebatching.rounds_for(original) if self._rebatching else original

    def as_original(self, rounds: int) -> int:
        """The original rounds that are complete after an epoch's first `rounds`."""
        if self._rebatching is None:
            return rounds
        if rounds == self.rounds and self.original_rounds is not None:
            return self.original_rounds
        return rounds * self._rebatching.round_samples // self._rebatching.original_round_samples

    # Using them.

    @property
    def loader(self) -> DistributedLoader:
        self.require(TRAIN)
        assert self._loader is not None
        return self._loader

    @property
    def validation(self) -> EvaluationLoop | None:
        self.require(VALIDATION)
        return self._validation if self._settings.limit_val_batches != 0 else None

    @property
    def may_validate(self) -> bool:
        """Known without calling a hook that is still to come."""
        if VALIDATION not in self._to_make:
            return self.validation is not None
        return defined_by_user(self._context.module, "validation_step") and self._settings.limit_val_batches != 0

    @property
    def validation_loaders(self) -> list[DistributedLoader]:
        return self.validation.loaders if self.validation else []

    def batch_size(self) -> int | None:
        """For a strategy's set-up. A loader that is still to come is made once more for this, and thrown away."""
        if self._loader is not None:
            return self._loader.batch_size
        device = self._context.rank.device
        random_state = randomness.capture(device)
        loader = self._distribute_training(self._context.required_loader(TRAIN))
        randomness.restore(random_state, device)
        return loader.batch_size

    def read_limits(self) -> None:
        """Takes up the Trainer's limits as they are now. Called on every rank, between two epochs' batches."""
        self._read_training_limits(self.loader)
        self.require(VALIDATION)
        if self._is_switched_off and self._settings.limit_val_batches != 0:
            self._make_validation()
        if self._validation is not None:
            self._validation.read_limits()
        interval = self._settings.val_check_interval if self.validation else 1.0
        self.validation_interval = batches_for("val_check_interval", interval, self.original_rounds)
        if refusal := self.interval_refusal(self.original_rounds):
            raise refusal

    def _read_training_limits(self, loader: DistributedLoader) -> None:
        settings, state, rebatching = self._settings, self._state, self._rebatching
        batch_size, shards, rounds = self._original
        limit = self.batch_limit = batches_for("limit_train_batches", settings.limit_train_batches, rounds)
        self.original_rounds = min((count for count in (rounds, limit) if count is not None), default=None)
        self.rounds = limited_rounds(loader, rebatching.rounds_for(limit) if rebatching and limit else limit)
        state.num_training_batches = math.inf if self.original_rounds is None else self.original_rounds
        accumulation, forced = settings.accumulate_grad_batches, state.forced_layout
        if settings.global_batch_size is not None:
            batch_size, shards = (settings.global_batch_size, 1) if self._counts_steps else (batch_size, shards)
            requested = None if forced else state.requested_accumulation
            accumulation = accumulation_for(settings.global_batch_size, batch_size, shards, requested)
        elif forced:
            accumulation = forced.accumulation
        vars(settings)["accumulate_grad_batches"] = accumulation  # An assignment would count as the user's own request.

    def interval_refusal(self, rounds: int | None) -> ConfigurationError | None:
        """The error for a `val_check_interval` that an epoch of `rounds` never reaches."""
        within_epochs = self._settings.check_val_every_n_epoch is not None
        if not (within_epochs and rounds and (self.validation_interval or 0) > rounds):
            return None
        return ConfigurationError(
            f"val_check_interval={self.validation_interval} is more than the {rounds} batches that an epoch gives "
            "each rank, so validation does not run.",
            f"Use at most {rounds}, or add check_val_every_n_epoch=None to count batches across epochs.",
        )


class SettingsForEngine(Mapping[str, Any]):
    """What an engine is told of the loop. Few need the batch size, so it is looked up only for one that asks."""

    def __init__(self, known: Mapping[str, Any], batch_size: Callable[[], int | None]) -> None:
        self._values, self._batch_size = dict(known), batch_size

    def __getitem__(self, name: str) -> Any:
        if name == "batch_size" and name not in self._values:
            self._values[name] = self._batch_size()
        return self._values[name]

    def __iter__(self) -> Iterator[str]:
        return iter({**self._values, "batch_size": None})

    def __len__(self) -> int:
        return len({*self._values, "batch_size"})
