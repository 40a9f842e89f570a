"""Collects what `self.log` records. Logging never talks to another rank: values are reduced when shown or written."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

from torch import Tensor, nn

from ..._compat import torchmetrics
from ..._compat.lightning import USE_CONNECT
from ..._utils.host_numbers import is_on_gpu
from ...distributed.collectives import Collectives
from ...errors import ConfigurationError, did_you_mean
from ..module import log_each
from .meter import Meter, counts, subtotals_of
from .metric_objects import drop_cached_results, is_metric_object, path_of
from .reduction import COMBINE, Packed, Subtotal, combine_ranks, final_value, pack

# Values are read back from the device for many at once.
_MAX_PENDING = 256


@dataclass
class EpochLog:
    """What this rank has logged in one training epoch, or in one evaluation."""

    per_step_by_default: bool = False
    #: Nothing would reduce or write a value that was logged now.
    closed: bool = False
    step_meters: dict[str, Meter] = field(default_factory=dict)
    epoch_meters: dict[str, Meter] = field(default_factory=dict)
    #: Those of `epoch_meters` that an epoch's hook has logged to. The next hook may read them.
    hook_meters: dict[str, Meter] = field(default_factory=dict)
    #: Per-step values that were reduced, and that the loggers have yet to get.
    unwritten: dict[str, float] = field(default_factory=dict)
    #: Name -> the path of a torchmetrics object in the model.
    object_paths: dict[str, str] = field(default_factory=dict)
    #: The torchmetrics objects that were logged, by id. They are reset at the epoch's end.
    used_objects: dict[int, Any] = field(default_factory=dict)


class MetricCollector:
    """A model's `log` and `log_dict`, and the reduction of their values over batches and ranks."""

    def __init__(self, module: nn.Module, collectives: Collectives) -> None:
        self._module, self._collectives = module, collectives
        #: Each rank's data shard, if several ranks log the same values.
        self.shard_of: Sequence[int] | None = None
        self._epoch_log = EpochLog(closed=True)
        #: The samples in the running batch: 0 in a filler, None between batches.
        self.samples: int | None = None
        #: Numbers the running step. Its values are averaged, and replace those of the step before.
        self.step = 0
        self.loader_suffix = ""
        #: The latest reduced value of each name.
        self.values: dict[str, float] = {}
        #: What this rank has put in `values`, or with None removed, and the others have yet to learn.
        self.assigned: dict[str, float | None] = {}
        self.on_bar: set[str] = set()
        self.not_for_loggers: set[str] = set()
        #: `loss_step` and `loss_epoch` -> `loss`, for a value logged both ways.
        self._plain_names: dict[str, str] = {}
        #: A step's meters that are still being read, its values that were not, and what takes them all.
        self._earlier_step: tuple[dict[str, Meter], dict[str, float], Callable[[dict[str, float]], None]] | None = None

    @property
    def epoch_log(self) -> EpochLog:
        return self._epoch_log

    @epoch_log.setter
    def epoch_log(self, log: EpochLog) -> None:
        """Every rank sets it at the same point: as a fit or an evaluation begins, and as an evaluation ends."""
        self.finish_earlier_step()
        self._epoch_log = log
        drop_cached_results(self._module)

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: Any = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Lightning's keywords. Every value is reduced over the ranks that logged it, whatever `sync_dist` says."""
        samples, log = self.samples, self._epoch_log
        if samples == 0:
            return
        if log.closed or enable_graph or sync_dist_group is not None or not isinstance(name, str):
            raise _refusal(name, log)
        # Between batches there is no step to log for, so the value goes to the epoch.
        per_step = log.per_step_by_default and samples is not None
        on_step = per_step if on_step is None else on_step and samples is not None
        on_epoch = not per_step if on_epoch is None else on_epoch or samples is None
        if reduce_fx != "mean":
            reduce_fx = _reduction_name(reduce_fx, name)
        if self.loader_suffix and add_dataloader_idx:
            name += self.loader_suffix
        step_name = epoch_name = name
        if on_step and on_epoch:
            step_name, epoch_name = f"{name}_step", f"{name}_epoch"
            self._plain_names[step_name] = self._plain_names[epoch_name] = name
        if prog_bar:
            self.on_bar.update((step_name, epoch_name))
        if logger is False:
            self.not_for_loggers.update((step_name, epoch_name))

        if type(value) is Tensor and not value.dim():
            # A tensor outside the graph, such as a counter, may be changed in place later.
            value = value.detach() if value.requires_grad else value.clone()
        elif is_metric_object(value):
            value = self._log_metric_object(value, name, epoch_name if on_epoch else None, metric_attribute)
            if value is None or not on_step:
                return
            value, on_epoch = _one_number(value, name), False
        else:
            value = _one_number(value, name)

        weight: Any = samples or 1
        if batch_size is not None:
            if is_on_gpu(batch_size):
                weight = _one_number(batch_size, name)
            elif not counts(name, weight := float(batch_size)):
                return
        if on_step:
            meter = log.step_meters.get(step_name)
            if meter is None or meter.step != self.step:
                meter = log.step_meters[step_name] = Meter(name, reduce_fx, self.step)
            meter.pending.append((value, weight))
        if on_epoch:
            if (meter := log.epoch_meters.get(epoch_name)) is None:
                meter = log.epoch_meters[epoch_name] = Meter(name, reduce_fx)
            meter.pending.append((value, weight))
            if samples is None:
                log.hook_meters[epoch_name] = meter
            elif len(meter.pending) >= _MAX_PENDING:
                meter.start_reading()

    def _log_metric_object(self, metric: Any, name: str, epoch_name: str | None, path: str | None) -> Any:
        """Notes a torchmetrics object for the epoch's end, and returns its value for the last batch, or None."""
        log, value = self.epoch_log, torchmetrics.last_batch_value(metric)
        log.used_objects[id(metric)] = metric
        if epoch_name is not None and epoch_name not in log.object_paths:
            log.object_paths[epoch_name] = path or path_of(metric, self._module, name)
        if epoch_name is None and value is None:
            warnings.warn(
                f"self.log({name!r}, ...) has no value for this step. "
                "Call the metric instead of its update(), or log it with on_epoch=True.",
                stacklevel=3,
            )
        return value

    def log_dict(self, dictionary: Mapping[str, Any], *args: Any, **kwargs: Any) -> None:
        log_each(self.log, dictionary, *args, **kwargs)

    def assign(self, name: str, value: float | None) -> None:
        """Replaces or removes a name's latest value. The other ranks take it over at the next reduction."""
        self.assigned[name] = value
        set_or_remove(self.values, name, value)
        log, meter = self.epoch_log, Meter(name, "mean", self.step)
        meter.pending.append((value, 1))
        # What was logged before, and is still to be reduced, would undo it.
        for meters in (log.step_meters, *((log.hook_meters, log.epoch_meters) if name in log.hook_meters else ())):
            if meters.pop(name, None) and value is not None:
                meters[name] = meter

    def _from_all_ranks(self, own: Any) -> list[Any]:
        """Each rank's `own`. What was assigned travels with it, and the lowest rank's counts."""
        by_rank, self.assigned = self._collectives.all_gather_object((own, self.assigned)), {}
        for _, assigned in reversed(by_rank):
            for name, value in assigned.items():
                set_or_remove(self.values, name, value)
        return [one for one, _ in by_rank]

    def latest(self) -> dict[str, float]:
        """The reduced values, and this rank's own for the running step and from an epoch's hooks."""
        return self.with_running(subtotals_of({**self.running_meters(), **self.epoch_log.hook_meters}))

    def running_meters(self) -> dict[str, Meter]:
        return {**(self._earlier_step[0] if self._earlier_step else {}), **self.epoch_log.step_meters}

    def with_running(self, subtotals: Mapping[str, Subtotal]) -> dict[str, float]:
        return {**self.values, **self._with_plain_names({name: final_value(one) for name, one in subtotals.items()})}

    def reduce_step(self) -> None:
        """Brings the per-step values up to date over all ranks. Called on every rank."""
        self.finish_earlier_step()
        meters, self.epoch_log.step_meters = self.epoch_log.step_meters, {}
        self.epoch_log.unwritten.update(self._reduced(meters))

    def _reduced(self, meters: dict[str, Meter]) -> dict[str, float]:
        own = pack(subtotals_of(meters), {name: meter.step for name, meter in meters.items()})
        return self._record(_final_values(self._from_all_ranks(own), self.shard_of))

    def take_step_values_later(self, use: Callable[[dict[str, float]], None]) -> None:
        """Begins `take_step_values`. The next reduction, or `finish_earlier_step`, gives its result to `use`."""
        log = self.epoch_log
        for meter in log.step_meters.values():
            meter.start_reading()
        self._earlier_step, log.step_meters, log.unwritten = (log.step_meters, log.unwritten, use), {}, {}

    def finish_earlier_step(self) -> None:
        """Called on every rank."""
        if self._earlier_step:
            (meters, unwritten, use), self._earlier_step = self._earlier_step, None
            use({**unwritten, **self._reduced(meters)})

    def take_step_values(self) -> dict[str, float]:
        """Each per-step value that is new since the last call, over all ranks. Called on every rank."""
        self.reduce_step()
        values, self.epoch_log.unwritten = self.epoch_log.unwritten, {}
        return values

    def reduce_epoch(self) -> dict[str, float]:
        """Each per-epoch value that is new since the last call, over all ranks. Called on every rank."""
        log = self.epoch_log
        by_rank = self._from_all_ranks((pack(self.epoch_subtotals()), log.object_paths))
        log.epoch_meters, log.hook_meters, log.object_paths = {}, {}, {}
        values = _final_values([subtotals for subtotals, _ in by_rank], self.shard_of)
        # Computing an object is a collective, so every rank computes all that any rank logged, in one order.
        for name, path in {name: path for _, paths in by_rank for name, path in paths.items()}.items():
            metric = self._module.get_submodule(path)
            log.used_objects[id(metric)] = metric
            drop_cached_results(metric)
            values[name] = float(_one_number(torchmetrics.compute_quietly(metric), name))
        return self._record(values)

    def end_epoch(self) -> dict[str, float]:
        """`reduce_epoch`, after which the torchmetrics objects that were logged are reset."""
        values = self.reduce_epoch()
        while self.epoch_log.used_objects:
            self.epoch_log.used_objects.popitem()[1].reset()
        if self.epoch_log.per_step_by_default:  # A fit keeps one log for all its epochs.
            drop_cached_results(self._module)
        return values

    def epoch_subtotals(self) -> dict[str, Subtotal]:
        return subtotals_of(self.epoch_log.epoch_meters)

    def resume_epoch(self, by_rank: list[dict[str, Subtotal]]) -> None:
        """Continues from the subtotals that a checkpoint's ranks had. Called on one rank."""
        for name, subtotal in combine_ranks([pack(subtotals) for subtotals in by_rank]).items():
            self.epoch_log.epoch_meters[name] = Meter(name, subtotal[0], known=subtotal)

    def _record(self, reduced: dict[str, float]) -> dict[str, float]:
        self.values.update(self._with_plain_names(reduced))
        return reduced

    def _with_plain_names(self, values: dict[str, float]) -> dict[str, float]:
        plain = {self._plain_names[name]: value for name, value in values.items() if name in self._plain_names}
        return {**values, **plain}


def set_or_remove(values: dict[str, float], name: str, value: float | None) -> None:
    if value is None:
        values.pop(name, None)
    else:
        values[name] = value


def not_logged(watcher: str, name: str | None, values: Mapping[str, float]) -> ConfigurationError:
    problem = f"{watcher} watches {name!r}, which no rank has logged.{did_you_mean(str(name), values)}"
    fix = f"Log it with self.log, or watch one of: {', '.join(values) or '(nothing was logged)'}."
    return ConfigurationError(problem, fix)


def _refusal(name: object, log: EpochLog) -> ConfigurationError:
    if not isinstance(name, str):
        return ConfigurationError(f"self.log got the name {name!r}, which is not text.", "Call self.log(name, value).")
    if log.closed:
        problem = f"self.log({name!r}, ...) was called in a hook before or after the epochs, where it belongs to none."
        fix = "Call it in a step, a batch's hook or an epoch's hook, or call trainer.logger.log_metrics."
        return ConfigurationError(problem, fix)
    problem = f"self.log({name!r}, ...) was given enable_graph or sync_dist_group, which are not honoured."
    fix = f"Leave them out: logged values are detached, and reduced over all ranks. {USE_CONNECT}"
    return ConfigurationError(problem, fix)


def _final_values(by_rank: list[Packed], shard_of: Sequence[int] | None) -> dict[str, float]:
    return {name: final_value(subtotal) for name, subtotal in combine_ranks(by_rank, shard_of).items()}


def _reduction_name(reduce_fx: Any, name: str) -> str:
    reduction = str(getattr(reduce_fx, "__name__", reduce_fx)).strip().lower().replace("avg", "mean")
    if reduction not in COMBINE:
        problem = f"self.log({name!r}, ..., reduce_fx={reduce_fx!r}) cannot be reduced exactly over batches and ranks."
        fix = f"Use one of {', '.join(COMBINE)}, or log a torchmetrics object. {USE_CONNECT}"
        raise ConfigurationError(problem, fix)
    return reduction


def _one_number(value: Any, name: str) -> Any:
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.detach().reshape(()).clone()
    if isinstance(value, Real) or getattr(value, "shape", None) == ():
        return float(value)
    found = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
    problem = f"self.log({name!r}, ...) got {found}, not one number."
    raise ConfigurationError(problem, "Log its mean, or each part with self.log_dict.")
