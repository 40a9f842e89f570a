"""Looks into what a user's dataset or collate function holds, without calling it."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import isfunction, ismethod, ismodule
from itertools import islice
from typing import Any

from .samplers import has_own_state, set_state, state_of

#: A longer list or dict holds samples, and not the parts of an object.
MAX_PARTS = 32
_MAX_OBJECTS = 1000


def parts_of(value: Any) -> dict[str, Any] | None:
    """The attributes of an object, or the variables that a function uses, by name. None where they cannot be seen."""
    if ismodule(value) or isinstance(value, type):
        return {}
    if isinstance(value, partial):
        return {"func": value.func, "args": value.args, **value.keywords}
    if ismethod(value):
        return {"self": value.__self__, "function": value.__func__}
    if isfunction(value):
        return _variables(value)
    if isinstance(value, dict):
        return {str(key): part for key, part in islice(value.items(), MAX_PARTS)}
    if isinstance(value, list | tuple):
        return {str(index): part for index, part in enumerate(value[:MAX_PARTS])}
    try:
        # `vars` would reach the `__getattr__` of an object with slots, which may open a file.
        parts = dict(object.__getattribute__(value, "__dict__"))
    except AttributeError:
        return None
    for name in ("__getitem__", "__getitems__", "__call__"):
        if isfunction(method := getattr(type(value), name, None)):
            parts.update({key: part for key, part in _variables(method).items() if not isfunction(part)})
    return parts


def _variables(function: Any) -> dict[str, Any]:
    codes = [function.__code__]
    for code in codes:  # A comprehension has code of its own.
        codes.extend(constant for constant in code.co_consts if isinstance(constant, type(code)))
    scope = function.__globals__
    variables = {name: scope[name] for code in codes for name in code.co_names if name in scope}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # It is not assigned yet.
            variables[name] = cell.cell_contents
    return variables


def generators_in(owner: Any) -> list[Any]:
    """The random generators that `owner` holds, other than the global ones."""
    found, seen = [owner], {id(owner)}
    for value in islice(found, _MAX_OBJECTS):
        for part in (parts_of(value) or {}).values():
            if id(part) not in seen and not isinstance(part, str | int | float):
                seen.add(id(part))
                found.append(part)
    return list(filter(has_own_state, found))


@contextmanager
def preserving_generators(owner: Any) -> Iterator[None]:
    """Puts the random generators that `owner` holds back as they were before the block."""
    states = [(generator, state_of(generator)) for generator in generators_in(owner)]
    try:
        yield
    finally:
        for generator, state in states:
            set_state(generator, state)
