"""Whether the packages that the job needs load, and are the same on every rank."""

import platform
import re
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from importlib import import_module, metadata
from importlib.util import find_spec
from typing import TYPE_CHECKING, NamedTuple

from ...selection.catalog import FAMILIES
from ...selection.plan import Plan
from .report import Verdict, described, ranks_named

if TYPE_CHECKING:
    from ...strategies import Strategy

_OLDEST_TORCH = (2, 9)
_INSTALL_TORCH = f"pip install 'torch>={_OLDEST_TORCH[0]}.{_OLDEST_TORCH[1]}'"


class Software(NamedTuple):
    host: str
    versions: dict[str, str]
    #: What could not be imported, and the fix.
    broken: tuple[str, str] | None


def needed(plan: Plan, strategy: "Strategy") -> dict[str, str]:
    """Module -> how to install it."""
    module, package = FAMILIES[plan.family].needs or ("", "")
    return {**({module: f"install {package}"} if module else {}), **strategy.requires}


def missing(modules: Mapping[str, str]) -> Verdict | None:
    """It imports nothing, as some back ends must first be imported in a rank."""
    for module, command in modules.items():
        if find_spec(module) is None:
            return Verdict("FAILED", f"The strategy needs {module}, which is not installed.", command)
    return None


def observe(modules: Mapping[str, str]) -> Software:
    found = {"Python": platform.python_version()}
    with suppress(metadata.PackageNotFoundError):  # It runs from a checkout.
        found["accelerator-connector"] = metadata.version("accelerator-connector")
    for module, command in {"torch": _INSTALL_TORCH, **modules}.items():
        try:
            found[module] = str(getattr(import_module(module), "__version__", "(no version)"))
        except Exception as error:
            broken = f"{module} cannot be imported ({described(error)})", f"Uninstall it there, then: {command}"
            return Software(socket.gethostname(), found, broken)
    return Software(socket.gethostname(), found | _gpu_libraries(), None)


def judge(ranks: Sequence[Software]) -> Verdict:
    first = ranks[0]
    for software in ranks:
        if software.broken:
            return Verdict("FAILED", f"On {software.host}, {software.broken[0]}.", software.broken[1])
    if _release(first.versions["torch"]) < _OLDEST_TORCH:
        return Verdict("FAILED", f"torch {first.versions['torch']} on {first.host} is too old.", _INSTALL_TORCH)
    for name, version in first.versions.items():
        # Python's patch releases pickle and compute alike.
        key = _release if name == "Python" else str
        others = [rank for rank, each in enumerate(ranks) if key(each.versions.get(name, "")) != key(version)]
        if others:
            odd = ranks[others[0]]
            return Verdict(
                "FAILED",
                f"{name} is {version} on rank 0 ({first.host}), but not on {ranks_named(others)}: "
                f"{odd.host} has {odd.versions.get(name, 'none')}.",
                "Start every rank from the same virtual environment or image.",
            )
    listed = ", ".join(f"{name} {version}" for name, version in first.versions.items())
    return Verdict("ok", listed + (", on every rank" if len(ranks) > 1 else ""))


def _release(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)[:2]))


def _gpu_libraries() -> dict[str, str]:
    torch = import_module("torch")
    found = {"CUDA": torch.version.cuda} if torch.version.cuda else {}
    if found and torch.distributed.is_available() and torch.distributed.is_nccl_available():
        found["NCCL"] = ".".join(map(str, torch.cuda.nccl.version()))
    return found
