"""The state of the global random generators of Python, NumPy and torch's CPU."""

import random
from typing import Any, NamedTuple

import numpy as np
import torch


class HostRNGState(NamedTuple):
    """The states of the host's three global generators, as plain values that compare and store."""

    python: tuple[Any, ...]
    numpy: tuple[Any, ...]
    torch: bytes

    @classmethod
    def now(cls) -> "HostRNGState":
        return cls(*python_and_numpy_states(), to_bytes(torch.get_rng_state()))

    def apply(self) -> None:
        set_python_and_numpy_states(self.python, self.numpy)
        torch.set_rng_state(from_bytes(self.torch))


class IsolatedRNG:
    """A second set of host states. Code in a `with` block draws from these, and the real ones stay as they were."""

    def __init__(self, states: HostRNGState) -> None:
        self.states = states

    def __enter__(self) -> None:
        self._real = HostRNGState.now()
        self.states.apply()

    def __exit__(self, *_: object) -> None:
        self.states = HostRNGState.now()
        self._real.apply()


def python_and_numpy_states() -> tuple[tuple[Any, ...], tuple[Any, ...]]:
    name, key, *rest = np.random.get_state()
    return random.getstate(), (name, np.asarray(key).tobytes(), *rest)


def set_python_and_numpy_states(python: tuple[Any, ...], numpy: tuple[Any, ...]) -> None:
    random.setstate(python)
    name, key, *rest = numpy
    # NumPy reads the key an element at a time, which is several times faster from a list.
    np.random.set_state((name, np.frombuffer(key, dtype=np.uint32).tolist(), *rest))


def to_bytes(state: torch.Tensor) -> bytes:
    return state.numpy().tobytes()


def from_bytes(state: bytes) -> torch.Tensor:
    return torch.frombuffer(bytearray(state), dtype=torch.uint8)
