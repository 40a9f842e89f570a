"""What comes before and after a call's loop: the loggers, the set-up hooks, and the methods that the model is given."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch

from ..._compat import lightning
from ..._utils.trees import map_tensors
from ...errors import ConfigurationError
from ...strategies.common.batch_part import current_part
from ..callbacks.foreign import choose_folder
from ..loggers import FolderLogger
from ..module import attach_trainer, configure_model, defined_by_user, inject_methods, lend_methods
from ..session import keeps_gradients
from ..settings import listed, non_negative, one_of
from ..state import CallStatus
from ..steps.by_hand import plain_optimizer
from .context import LoopContext
from .foreign_callbacks import is_checkpoint
from .optimizer_view import with_optimizer_attribute

_MANUAL_METHODS = ("manual_backward", "toggle_optimizer", "untoggle_optimizer", "toggled_optimizer")


@contextmanager
def prepared(context: LoopContext) -> Iterator[None]:
    """Prepares the loggers, the data and the model for the loop in the block, and undoes that afterwards."""
    module, rank, hooks, stage = context.module, context.rank, context.hooks, context.call.stage
    attach_trainer(hooks.trainer, module)
    attach_trainer(hooks.trainer, context.call.datamodule)
    with_methods = partial(inject_methods, module, _model_methods(context), rank.device, rank.precision.parameters)
    with context.cleanup as cleanup:
        cleanup.callback(hooks.listeners.clear)
        cleanup.callback(context.progress.close)
        cleanup.enter_context(lightning.as_rank(rank.plan.global_rank))
        cleanup.enter_context(_open_loggers(context))
        _prepare_data(context)
        _adopt_callbacks(context, hooks.callbacks)
        hooks.listeners.append(partial(_adopt_callbacks, context))
        with with_methods():
            hooks.run_setup(stage)
            configure_model(module)
        rank.job.named_barrier("the end of configure_model")  # It waits for as long as a download goes on.
        _describe_to_loggers(context)
        attach_trainer(hooks.trainer, module)  # again, for the layers that were just built
        cleanup.enter_context(with_methods())
        context.count_data_shards()
        try:
            yield
        except (Exception, KeyboardInterrupt) as failure:
            context.state.status = CallStatus.INTERRUPTED
            hooks.run("on_exception", failure)
            raise
        hooks.run("teardown", stage)


def _adopt_callbacks(context: LoopContext, callbacks: list[Any]) -> None:
    def call_on_model(name: str, /, *args: Any, **options: Any) -> None:
        getattr(context.module, name)(*args, **options)

    methods = {name: partial(call_on_model, name) for name in ("log", "log_dict")}
    for callback in callbacks:
        context.cleanup.enter_context(lend_methods(callback, methods))
        if is_checkpoint(callback):
            choose_folder(callback, context)


def _model_methods(context: LoopContext) -> dict[str, Callable[..., Any]]:
    def lr_schedulers() -> Any:
        schedulers = [config.scheduler for config in context.state.lr_scheduler_configs]
        return schedulers[0] if len(schedulers) == 1 else schedulers or None

    view_of = cache(with_optimizer_attribute) if lightning.is_a(context.module, "LightningModule") else None

    def optimizers(use_pl_optimizer: bool = True) -> Any:
        if "optimizers" in context.optimization:
            found = context.optimization["optimizers"]()
        else:
            found = context.state.optimizers
            found = list(map(view_of, found)) if view_of and use_pl_optimizer else found
        return found[0] if len(found) == 1 else list(found)

    def clip_gradients(optimizer: Any, gradient_clip_val: Any = None, gradient_clip_algorithm: Any = None) -> Any:
        algorithm = one_of("gradient_clip_algorithm", gradient_clip_algorithm or "norm", ("norm", "value"))
        limit = non_negative("gradient_clip_val", gradient_clip_val or 0)
        chosen = [plain_optimizer(one) for one in listed(optimizer)]
        return _optimize(context, "clip_gradients", chosen, algorithm, limit) if limit else None

    return {
        "log": _logging(context, context.metrics.log),
        "log_dict": _logging(context, context.metrics.log_dict),
        "print": context.print,
        "all_gather": partial(_all_gather, context),
        "optimizers": optimizers,
        "lr_schedulers": lr_schedulers,
        "clip_gradients": clip_gradients,
        **{name: partial(_optimize, context, name) for name in _MANUAL_METHODS},
    }


def _optimize(context: LoopContext, name: str, /, *args: Any, **options: Any) -> Any:
    if name not in context.optimization:
        problem = f"self.{name} was called outside a fit, or in one that optimizes automatically."
        raise ConfigurationError(problem, "Set self.automatic_optimization = False, and call it in training_step.")
    return context.optimization[name](*args, **options)


def _logging(context: LoopContext, log: Callable[..., None]) -> Callable[..., None]:
    deferred = context.deferred_logs

    def log_part(*args: Any, **options: Any) -> None:
        if torch.compiler.is_compiling():  # Logging keeps counts, each of which would compile the step again.
            return deferred.append((log, args, options))
        # DP and the pipeline run a step on parts of the batch, and a logged value then counts for its part.
        part = current_part()
        return log(*args, **options) if part is None else part.log(log, *args, **options)

    return log_part


def _all_gather(context: LoopContext, data: Any, group: Any = None, sync_grads: bool | None = None) -> Any:
    """As under Lightning, a single rank gets its data back with no new dimension."""
    if group is not None:
        problem = "self.all_gather was given a group, which is not honoured."
        fix = f"Leave it out, or call torch.distributed.nn.functional.all_gather. {lightning.USE_CONNECT}"
        raise ConfigurationError(problem, fix)
    rank = context.rank
    if rank.collectives.size == 1:
        as_tensor = partial(torch.as_tensor, device=rank.device)
        return map_tensors(data, lambda one: one if keeps_gradients(one, sync_grads) else one.detach(), as_tensor)
    context.session.refuse_missing_ranks("self.all_gather")
    return context.session.all_gather(data, sync_grads)


def _prepare_data(context: LoopContext) -> None:
    plan, datamodule = context.rank.plan, context.call.datamodule
    owners: list[Any] = [owner for owner in (datamodule, context.module) if defined_by_user(owner, "prepare_data")]
    for owner in owners:
        on_each_node = getattr(owner, "prepare_data_per_node", True)
        if (plan.local_rank if on_each_node else plan.global_rank) == 0:
            owner.prepare_data()
    if owners:
        context.rank.collectives.barrier()


@contextmanager
def _open_loggers(context: LoopContext) -> Iterator[None]:
    for logger in context.settings.loggers:
        if isinstance(logger, FolderLogger):
            logger.agree_on_folder(context.rank.collectives)
    at_start, status = list(context.settings.loggers), "failed"
    try:
        yield
        status = "success"
    finally:
        loggers = {id(logger): logger for logger in (*at_start, *context.settings.loggers)}  # A hook may add one.
        for logger in loggers.values() if context.rank.is_global_zero else ():
            if hasattr(logger, "finalize"):
                logger.finalize(status)


def _describe_to_loggers(context: LoopContext) -> None:
    module, owners = context.module, (context.call.datamodule, context.module)
    for logger in context.settings.loggers if context.rank.is_global_zero else ():
        logged = filter(lightning.logs_hyperparameters, owners)
        hyperparameters = {name: value for owner in logged for name, value in hyperparameters_of(owner).items()}
        if hyperparameters and hasattr(logger, "log_hyperparams"):
            logger.log_hyperparams(hyperparameters)
        if lightning.classes_of(logger) and lightning.is_a(module, "LightningModule"):
            lightning.set_trainer(module, None)  # Otherwise it would ask its trainer's inner parts to place the input.
            try:
                logger.log_graph(module)
            finally:
                lightning.set_trainer(module, context.hooks.trainer)


def hyperparameters_of(owner: object) -> Mapping[str, Any]:
    saved = getattr(owner, "hparams", None)
    return saved if isinstance(saved, Mapping) else getattr(saved, "__dict__", {})
