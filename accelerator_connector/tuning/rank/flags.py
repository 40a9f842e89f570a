"""Gives the script's connector a trial's strategy and degrees, and finds out which ranks the script asks for."""

import os
from dataclasses import replace
from typing import Any

from ...connector import AcceleratorConnector
from ...environments.detection.handover import LaunchInfo
from ...integrations.lightning.strategy import ConnectorStrategy
from ...selection.catalog import STRATEGIES, StrategySpec
from ...selection.flags.parser import parse
from ...selection.resolver import resolve
from ...training.trainer.trainer import Trainer
from ..messages import Candidate
from .methods import around
from .trial import TrialRank

_NOT_FLAGS = ("machine", "model", "optimizer", "batch")
_RANKS = ("accelerator", "devices", "num_nodes")
_LIGHTNING = (
    "The script trains with Lightning's own Trainer, whose loop, loggers and checkpoints a trial cannot hold. "
    "Give its LightningModule to accelerator_connector.Trainer for the trials, and then pass the flags to connect()."
)
_ALONE = 'The script has environment="local", so it would not join the ranks of a trial. Leave that out while tuning.'


def override_flags(trial: TrialRank) -> None:
    flags_of: dict[int, dict[str, Any]] = {}

    # A script may have another Trainer, as for testing on one device.
    @around(Trainer, "fit")
    def fit(original: Any, trainer: Trainer, *args: Any, **options: Any) -> None:
        _follow(trial, flags_of[id(trainer._session.connector)])
        original(trainer, *args, **options)

    @around(ConnectorStrategy, "__init__")
    def refuse_lightning(*args: Any, **options: Any) -> None:
        trial.end("refused", reason=_LIGHTNING)

    @around(AcceleratorConnector, "__init__")
    def build(original: Any, connector: AcceleratorConnector, **given: Any) -> None:
        others = {name: given.pop(name) for name in _NOT_FLAGS if name in given}
        flags = flags_of[id(connector)] = {name: setting.value for name, setting in parse(given).settings.items()}
        if flags.get("environment") == "local":
            trial.end("refused", reason=_ALONE)
        if trial.script_flags is None:
            _follow(trial, flags)
        if candidate := trial.request.candidate:
            given = {name: value for name, value in flags.items() if name not in ("environment", "requeue_signal")}
            given |= {"strategy": _strategy(candidate, flags.get("strategy")), **candidate.degrees}
        original(connector, **others, **given)
        connector.plan = replace(connector.plan, requeue_command=None)


def _follow(trial: TrialRank, flags: dict[str, Any]) -> None:
    """`run` replaces the script's devices, so a trial that was started with others is started again."""
    trial.script_flags = flags
    if not trial.request.guessed:
        return
    asked = {name: flags[name] for name in _RANKS if name in flags and name in trial.request.guessed}
    if "devices" in trial.request.guessed and getattr(flags.get("strategy"), "family", "") == "single_device":
        asked.setdefault("devices", 1)
    if _ranks_for({**trial.request.flags, **asked}) != _ranks_for(trial.request.flags):
        trial.end("ranks", flags=asked)


def _ranks_for(flags: Any) -> tuple[Any, ...] | None:
    launch = LaunchInfo.read(os.environ)
    assert launch is not None
    ranks = {name: flags.get(name) for name in _RANKS}
    if int(ranks["num_nodes"] or 1) != int(os.environ["GROUP_WORLD_SIZE"]):
        return None
    return resolve(env=launch.restore(os.environ), strategy="ddp", **ranks).devices


def _strategy(candidate: Candidate, own: StrategySpec | None) -> Any:
    if candidate.family is None:
        return own and (own.instance or own.build())
    kept = {name: own.options[name] for name in candidate.kept_options if own and name in own.options}
    strategy = STRATEGIES[candidate.family]._replace(options={**candidate.options, **kept}).build()
    strategy.process_group_backend = getattr(own and own.instance, "process_group_backend", None)
    return strategy
