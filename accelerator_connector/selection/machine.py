"""One node's hardware, described or probed."""

import re
from dataclasses import dataclass, fields
from typing import Any

from .._utils.text import normalize_name
from .._utils.values import parse_bool, parse_int, parse_size
from ..errors import ConfigurationError, did_you_mean
from .flags.fixes import shown
from .flags.values import MOST_DEVICES
from .network import parse_rate, rate_text

_SPELLINGS = {"memory": "device_memory", "gpu": "cuda", "gpus": "cuda", "notebook": "interactive"}
_SPELLINGS |= {"device": "device_name", "name": "device_name"}


@dataclass(frozen=True, init=False)
class Machine:
    """One node's hardware: how many devices of each kind it has. `Machine()` has only a CPU.

    `device_memory` is for each device, in bytes or as text such as "80GB" or "16GiB".
    `interactive` is a notebook or a REPL, where there is no script that could be run again.
    `device_name` is such as "H100". `network` is the whole node's, in bytes a second or as text such as "8x400Gbps".
    """

    cuda: int
    mps: int
    tpu: int
    ipu: int
    device_memory: int | None
    interactive: bool
    device_name: str | None
    network: int | None

    def __init__(
        self,
        cuda: int = 0,
        *,
        mps: int = 0,
        tpu: int = 0,
        ipu: int = 0,
        device_memory: int | float | str | None = None,
        interactive: bool = False,
        device_name: str | None = None,
        network: int | float | str | None = None,
    ) -> None:
        vars(self).update(
            cuda=_count("cuda", cuda, MOST_DEVICES),
            mps=_count("mps", int(mps) if isinstance(mps, bool) else mps, 1),
            tpu=_count("tpu", tpu, MOST_DEVICES),
            ipu=_count("ipu", ipu, MOST_DEVICES),
            device_memory=None if device_memory is None else _bytes(device_memory),
            interactive=bool(interactive),
            device_name=None if device_name is None else _name(device_name),
            network=None if network is None else _rate(network),
        )

    def memory_limit(self, accelerator: str) -> int | None:
        """`device_memory`, or else the maker's figure, if the ranks run on the named device or stand in for it."""
        if self.device_memory or not self.device_name or (self.cuda and accelerator != "cuda"):
            return self.device_memory
        from .speed.devices import find_device

        device = find_device(self.device_name)
        return device and device.memory_gb * 10**9

    def __str__(self) -> str:
        kinds = [f"{count} x {kind}" for kind in ("cuda", "mps", "tpu", "ipu") if (count := getattr(self, kind))]
        memory = f", {self.device_memory / 1e9:.4g} GB each" if self.device_memory else ""
        name = f" ({self.device_name})" if self.device_name else ""
        network = f", {rate_text(self.network)} network" if self.network else ""
        notebook = ", in a notebook" if self.interactive else ""
        return (", ".join(kinds) or "CPU only") + name + memory + network + notebook


def machine_from_text(text: str) -> Machine:
    """Reads the command line's form: "cuda=8,memory=80GB,device=H100,network=400Gbps", "mps", "cpu"."""
    names = [field.name for field in fields(Machine)]
    settings: dict[str, Any] = {}
    for part in filter(str.strip, re.split(r",(?![0-9]{3} ?[MGmg])", text)):
        key, has_value, value = part.partition("=")
        name = _SPELLINGS.get(normalize_name(key), normalize_name(key))
        if name in settings:
            raise ConfigurationError(f"--machine {shown(text)} gives {name} twice.", "Give it once.")
        if name in names:
            settings[name] = value if has_value or name in ("device_name", "network") else "1"
        elif normalize_name(part) != "cpu":
            raise ConfigurationError(
                f"--machine {shown(text)} has the unknown part {shown(part)}.{did_you_mean(name, names)}",
                "Describe one node with cuda=N, mps, tpu=N, ipu=N, memory=SIZE, device=NAME, network=RATE and "
                "notebook, as in cuda=8,memory=80GB.",
            )
    if (interactive := parse_bool(settings.pop("interactive", False))) is None:
        problem = f"notebook in --machine {shown(text)} is neither True nor False."
        raise ConfigurationError(problem, "Write just notebook.")
    return Machine(**settings, interactive=interactive)


def _count(kind: str, value: object, most: int) -> int:
    count = value if type(value) is int else parse_int(value)
    if count is None or not 0 <= count <= most:
        problem = f"The machine's {kind}={shown(value)} is not a count from 0 to {most:,}."
        raise ConfigurationError(problem, f"Give the number of devices on one node, such as {kind}=1.")
    return count


def _name(value: object) -> str:
    name = " ".join(value.split()) if isinstance(value, str) else ""
    if not name or not name.isprintable():
        problem = f"The machine's device_name={shown(value)} is not a name."
        raise ConfigurationError(problem, "Give one such as 'H100', or leave it out.")
    return name


def _rate(value: object) -> int:
    if (rate := parse_rate(value)) is None:
        problem = f"The machine's network={shown(value)} is not a rate with a clear unit."
        raise ConfigurationError(problem, "Give one node's in bits or bytes, such as '8x400Gbps' or '50GB/s'.")
    return rate


def _bytes(value: object) -> int:
    if (amount := parse_size(value)) is None:
        problem = f"The machine's device_memory={shown(value)} is not a size."
        raise ConfigurationError(problem, "Give it with a unit, such as '80GB'.")
    return amount
