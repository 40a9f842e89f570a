"""Runs a Trainer's call on one rank, and reads and assembles the Trainer's checkpoints."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from ...distributed.collectives import Collectives
from ...distributed.shards import read_whole
from ...errors import CheckpointError
from ...selection.plan import Plan
from ...strategies.common.pretrained import skipping
from ...strategies.engine import Engine
from ..callbacks.base import callback_states
from ..callbacks.foreign import own_folder
from ..checkpoints import latest, paths, storage
from ..checkpoints.fail_together import FailTogether
from ..checkpoints.huggingface.description import check_adapters, description_entry
from ..checkpoints.left_out import with_left_out
from ..checkpoints.lightning.reading import is_torch_file, read_lightning_file
from ..checkpoints.lightning.writing import hyperparameter_entries
from ..loops.context import LoopContext
from ..loops.evaluation import STAGES, EvaluationLoop
from ..loops.fit import FitLoop
from ..loops.fit_data import FitData
from ..loops.hooks import Hooks
from ..loops.lifecycle import hyperparameters_of, prepared
from ..loops.resume import OpenCheckpoint
from ..state import TrainerState
from .arguments import is_saver
from .hook_entries import run_load_hooks, run_save_hooks
from .results import FinishedCall

#: The seconds to wait for another node to see a file, where only a warning depends on it.
_WARNING_TIMEOUT = 2.0


def run_call(context: LoopContext) -> tuple[list[Any], FinishedCall]:
    """Returns the call's return value, and what to keep of the call."""
    call, checkpoint = context.call, _open_checkpoint(context)
    context.state.ckpt_path = checkpoint.path if checkpoint else None
    context.state.follows_lightning |= bool(checkpoint and checkpoint.is_lightnings)
    if checkpoint and call.stage != "fit":
        context.state.latest_checkpoints = {checkpoint.path: context.state.global_step}
    if data := FitData(context) if call.stage == "fit" else None:
        _check_folders(context)
    result, entries = [], None
    saved = set(checkpoint.tree.get("model", ())) if checkpoint else ()
    rank = context.rank
    with (
        rank.explaining_out_of_memory(),
        rank.explaining_chosen_degrees(),
        prepared(context),
        skipping(call.module, saved),
    ):
        if checkpoint:  # before the loaders are made, which may depend on it
            _take_left_out(context, checkpoint)
            _load_user_entries(context.hooks, checkpoint.tree, resumes=data is not None)
            check_adapters(checkpoint.tree, "model", context.module, checkpoint.path)
        if data:
            entries = FitLoop(context, data).run(checkpoint)
        else:
            result = _evaluate(context, checkpoint)
    changed_weights = call.stage == "fit" or checkpoint is not None
    return result, FinishedCall(call, changed_weights, entries, context.engine if context.left_sharded else None)


def _evaluate(context: LoopContext, checkpoint: OpenCheckpoint | None) -> list[Any]:
    stage = STAGES[context.call.stage]
    is_late = context.follows_lightnings_order and context.loader_owner(stage.loader_hook) is not None
    loop = None if is_late else EvaluationLoop(context, stage, context.required_loader(stage.loader_hook))
    with context.running_engine([]) as engine:
        if checkpoint:
            engine.load_weights(checkpoint.weights_for(engine))
            checkpoint.close()
        loop = loop or EvaluationLoop(context, stage, context.required_loader(stage.loader_hook))
        values = loop.run()
        return loop.gather_outputs() if stage.name == "predict" else loop.split_by_loader(values)


def _open_checkpoint(context: LoopContext) -> OpenCheckpoint | None:
    state, collectives, root = context.state, context.rank.collectives, context.settings.default_root_dir
    state.protected_checkpoint = None
    if (ckpt_path := context.call.ckpt_path) is None:
        return None
    alias = ckpt_path.strip().lower() if isinstance(ckpt_path, str) else None
    savers, is_fit = _savers(context), context.call.stage == "fit"
    if alias == "last":
        name_patterns = [(own_folder(saver, context), saver.filename or "") for saver in savers]
        if found := latest.read_latest(root, name_patterns, collectives, to_resume=is_fit):
            checkpoint = OpenCheckpoint(*found)
            folder = checkpoint.tree.get("run", {}).get("folder")
            if folder and not state.run_folder.path:
                find = partial(paths.run_folder_in, root, folder)
                state.run_folder.path = FailTogether(collectives, f"look into {root}").on_rank_zero(find)
            return checkpoint
        lasts = [paths.join(folder, paths.LAST) for folder in [*(name for name, _ in name_patterns), root] if folder]
        steps = FailTogether(collectives, f"look into {root}")
        if path := steps.on_rank_zero(lambda: next(filter(is_torch_file, lasts), None)):
            return OpenCheckpoint(path, _read(path, context))
        if is_fit:
            return None
    else:
        # A saver with a monitor comes first.
        best = next((saver.best_model_path for saver in sorted(savers, key=lambda one: not one.monitor)), None)
        if path := collectives.broadcast_object(best if alias == "best" else ckpt_path):
            tree = _read(path, context)
            state.protected_checkpoint = paths.absolute("ckpt_path", path)
            return OpenCheckpoint(str(path), tree)
    problem = f"ckpt_path={ckpt_path!r}, but this Trainer knows of no such checkpoint under {root}."
    raise CheckpointError(problem, "Run fit with a ModelCheckpoint first, or give the checkpoint's path.")


def _read(path: str, context: LoopContext) -> Any:
    """A checkpoint folder, or else a file of Lightning's."""
    collectives = context.rank.collectives
    try:
        return storage.read(path, collectives)
    except CheckpointError:
        steps = FailTogether(collectives, f"read the checkpoint {path}")
        if not steps.on_rank_zero(lambda: is_torch_file(path)):
            raise
    return steps.on_all_ranks(lambda: read_lightning_file(path, context.call.datamodule))


def _savers(context: LoopContext) -> list[Any]:
    return list(filter(is_saver, context.settings.callbacks))


def _check_folders(context: LoopContext) -> None:
    """Refuses now what a save would refuse after an epoch's work, or when a signal leaves no time."""
    collectives = context.rank.collectives
    root, folders = collectives.broadcast_object((context.settings.default_root_dir, _folders_to_save_in(context)))
    for folder, source in folders.items():
        try:
            paths.check_shared(folder, collectives)
        except CheckpointError as error:
            raise CheckpointError(f"{error.problem} The folder comes from {source}.", error.fix) from error
    last = paths.join(root, paths.LAST)
    try:
        if root not in folders:
            paths.check_shared(root, collectives, _WARNING_TIMEOUT)
    except CheckpointError as error:
        if context.rank.is_global_zero:
            outcome = "So a stop signal could save nothing. Give the Trainer another default_root_dir."
            warnings.warn(f"{error.problem} {outcome}", stacklevel=1)
    else:
        _check_target(last, context)


def _check_target(path: str, context: LoopContext) -> None:
    def check() -> None:
        if not (context.state.follows_lightning and is_torch_file(path)):
            storage.check_target(path)

    FailTogether(context.rank.collectives, f"save the checkpoint {path}").on_rank_zero(check)


def _folders_to_save_in(context: LoopContext) -> dict[str, str]:
    """Each folder that the fit is sure to save in, with the argument that named it."""
    root, run_folder = context.settings.default_root_dir, context.state.run_folder.path
    folders: dict[str, str] = {}
    for saver in [] if context.settings.fast_dev_run else _savers(context):
        if not (saver.save_top_k or saver.save_last):
            continue
        if saver.dirpath:
            folders.setdefault(str(saver.dirpath), "a ModelCheckpoint's dirpath")
        else:
            runs = paths.join(run_folder, "checkpoints") if run_folder else paths.join(root, paths.RUNS)
            folders.update(dict.fromkeys([root, runs], "default_root_dir"))
    return folders


def _take_left_out(context: LoopContext, checkpoint: OpenCheckpoint) -> None:
    path, tree = checkpoint
    if "model" in tree:
        tree["model"] = with_left_out(tree["model"], context.module, context.rank.collectives, path)


def _load_user_entries(hooks: Hooks, tree: dict[str, Any], resumes: bool) -> None:
    if tree.get("datamodule") and hasattr(hooks.datamodule, "load_state_dict"):
        hooks.datamodule.load_state_dict(read_whole(tree["datamodule"]))
    if hooks.by_event["on_load_checkpoint"]:
        run_load_hooks(hooks, tree, resumes)


def checkpoint_tree(
    hooks: Hooks, state: TrainerState, plan: Plan, engine: Engine, resume_entries: dict[str, Any] | None
) -> Callable[[Collectives], dict[str, Any]]:
    """Runs the hooks. The result, which every rank calls, gives this rank's part of a whole checkpoint."""
    position = {"epoch": state.current_epoch, "global_step": state.global_step}
    added, hooks_weights = run_save_hooks(hooks, position, engine, resumes=bool(resume_entries))
    tree = {
        **added,
        "datamodule": hooks.datamodule.state_dict() if hasattr(hooks.datamodule, "state_dict") else None,
        **(resume_entries or {}),
        "model": engine.weights(),
        "tied": engine.names.tied,
        **description_entry("model", engine.module),
        "callbacks": callback_states(hooks.callbacks),
        "run": {
            "strategy": plan.strategy,
            "world_size": plan.world_size,
            "precision": plan.precision,
            "folder": state.run_folder.path,
            **({"datamodule": type(hooks.datamodule).__qualname__} if hooks.datamodule is not None else {}),
            **hyperparameter_entries(hooks.module, hyperparameters_of(hooks.module)),
        },
    }

    def agreed(collectives: Collectives) -> dict[str, Any]:
        """Rank 0 decides, since a hook may replace the weights there alone."""
        if not collectives.broadcast_object(hooks_weights is not None):
            return tree
        return {**tree, "model": hooks_weights if collectives.rank == 0 else {}}

    return agreed
