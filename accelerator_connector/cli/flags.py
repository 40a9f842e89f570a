"""The selection flags on a command line. Their values stay text, for the one parser in `selection.flags`."""

import argparse
from typing import Any

from .._utils.values import parse_int
from ..selection.catalog import ACCELERATORS, FAMILIES, PRECISIONS
from ..selection.flags.values import ALL

# Flag -> what its value is called, and its help.
_FLAGS = {
    "strategy": ("NAME", f"auto, {', '.join(FAMILIES)}, or another name from `table names`"),
    "accelerator": ("KIND", ", ".join(ACCELERATORS)),
    "devices": ("DEVICES", f"for each node: auto, a count, {ALL} for all, or indices such as 1,3 or 0-3"),
    "num_nodes": ("N", "left out, it follows the launcher"),
    "tensor_parallel": ("N", "ranks that divide each matrix, inside a node; 1 by default"),
    "context_parallel": ("N", "ranks that divide each sequence; 1 by default"),
    "precision": ("MODE", ", ".join(PRECISIONS)),
    "environment": ("NAME", "force one, where local turns detection off"),
    "timeout": ("SECONDS", "how long a rank waits for the others"),
}
_LIGHTNING_FLAGS = {
    "gpus": ("DEVICES", "GPUs for each node; 0 is the CPU"),
    "num_processes": ("N", "CPU ranks for each node"),
    "tpu_cores": ("DEVICES", "TPU devices for each node"),
    "ipus": ("N", "IPUs"),
    "distributed_backend": ("NAME", "a strategy"),
    "plugins": ("NAME", "a strategy"),
    "amp_backend": ("NAME", "only native; see --precision"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    current = parser.add_argument_group("selection")
    for group, flags in ((current, _FLAGS), (parser.add_argument_group("Lightning 1.x spellings"), _LIGHTNING_FLAGS)):
        for name, (metavar, summary) in flags.items():
            group.add_argument(*spellings(name), metavar=metavar, help=summary, action=Once)
    # It takes no value, so that it cannot swallow the script that follows it on `run`'s command line.
    summary = "pool batch norm's statistics over all ranks"
    current.add_argument(*spellings("sync_batchnorm"), action="store_const", const=True, help=summary)


def given_flags(arguments: argparse.Namespace) -> dict[str, Any]:
    values = {name: getattr(arguments, name) for name in (*_FLAGS, "sync_batchnorm", *_LIGHTNING_FLAGS)}
    # Digits become an int, so that messages show `--devices 2` as devices=2.
    numbers = {name: parse_int(value) for name, value in values.items() if str(value).removeprefix("-").isdigit()}
    given = {name: value for name, value in values.items() if value is not None}
    return given | {name: number for name, number in numbers.items() if number is not None}


class Once(argparse.Action):
    """An argparse action that refuses a flag given twice with two values, where argparse would keep the last."""

    def __call__(self, parser: argparse.ArgumentParser, namespace: Any, value: Any, option: str | None = None) -> None:
        earlier = getattr(namespace, self.dest)
        if earlier not in (None, value):
            parser.error(f"{option} is given twice, as {earlier!r} and as {value!r}; give it once")
        setattr(namespace, self.dest, value)


def spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name.replace('_', '-')}", f"--{name}"]))
