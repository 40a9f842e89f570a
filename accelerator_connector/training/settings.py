"""Checks the values of arguments to the Trainer, the Runtime and the callbacks. Numbers may be given as text."""

import math
import re
from collections.abc import Collection, Mapping, Sequence, ValuesView
from contextlib import suppress
from datetime import timedelta
from typing import Any

from .._utils.values import parse_number
from ..errors import ConfigurationError


def listed(value: Any) -> list[Any]:
    """One item, any sequence of them, or None, as a list."""
    if value is None:
        return []
    return list(value) if isinstance(value, Sequence | ValuesView) and not isinstance(value, str | bytes) else [value]


def whole_number(name: str, value: Any, least: int) -> int:
    number = _number(value)
    if not (least <= number < math.inf and number == int(number)):
        problem = f"{name}={value!r} is not a whole number of {least} or more."
        raise ConfigurationError(problem, f"Pass one, such as {name}={max(least, 1)}.")
    return int(number)


def optional_whole_number(name: str, value: Any, least: int) -> int | None:
    return None if value is None else whole_number(name, value, least)


def non_negative(name: str, value: Any) -> float:
    number = _number(value)
    if not number >= 0:
        raise ConfigurationError(f"{name}={value!r} is not a number of 0 or more.", f"Pass one, such as {name}=1.0.")
    return float(number)


def optional_number(name: str, value: Any) -> float | None:
    if value is not None and math.isnan(_number(value)):
        raise ConfigurationError(f"{name}={value!r} is not a number.", f"Pass one, such as {name}=1.0.")
    return None if value is None else float(_number(value))


def optional_duration(name: str, value: Any) -> timedelta | None:
    """From a timedelta, a mapping of its keywords, or "DD:HH:MM:SS"."""
    duration = value
    with suppress(TypeError, OverflowError, ValueError):
        if isinstance(value, str) and (parts := re.fullmatch(r"(\d+):(\d\d):(\d\d):(\d\d)", value.strip())):
            days, hours, minutes, seconds = map(int, parts.groups())
            duration = timedelta(days=days, hours=hours, minutes=minutes, seconds=seconds)
        elif isinstance(value, Mapping):
            duration = timedelta(**value)
    if duration is None or (isinstance(duration, timedelta) and duration >= timedelta()):
        return duration
    fix = f"Pass a timedelta, its keywords as in {name}={{'hours': 12}}, or days to seconds as in {name}='00:12:00:00'."
    raise ConfigurationError(f"{name}={value!r} is not a duration.", fix)


def one_of(name: str, value: Any, choices: Collection[str]) -> str:
    choice = str(value).strip().lower()
    if choice not in choices:
        raise ConfigurationError(f"{name}={value!r} is not known.", f"Use {' or '.join(map(repr, choices))}.")
    return choice


def switch(name: str, value: Any, default: bool = True) -> bool:
    spellings = {"true": True, "1": True, "false": False, "0": False, "none": default}
    if (enabled := spellings.get(str(value).strip().lower())) is None:
        raise ConfigurationError(f"{name}={value!r} is neither true nor false.", f"Pass {name}=True or {name}=False.")
    return enabled


def optional_switch(name: str, value: Any) -> bool | None:
    return None if str(value).strip().lower() == "none" else switch(name, value)


def count_or_switch(name: str, value: Any) -> int:
    """True counts as 1, and False as 0."""
    return whole_number(name, {"true": 1, "false": 0, "none": 0}.get(str(value).strip().lower(), value), 0)


def count_or_fraction(name: str, value: Any, least: int = 0) -> int | float:
    """An int counts batches, and a float up to 1 is a share of them. None is 1.0, which is all."""
    is_fraction = isinstance(value, float) or (isinstance(value, str) and "." in value)
    if value is None or (is_fraction and _number(value) == 1):
        return 1.0
    if is_fraction and 0 < (fraction := _number(value)) < 1:
        return fraction
    try:
        return whole_number(name, value, least)
    except ConfigurationError:
        problem = f"{name}={value!r} is neither a count of {least} or more batches nor a share of them up to 1.0."
        raise ConfigurationError(problem, f"Pass one, such as {name}=100 or {name}=0.25.") from None


def batches_for(name: str, amount: int | float, rounds: int | None) -> int | None:
    """`count_or_fraction`'s result as a count, for a loader that gives each rank `rounds` batches. None is all."""
    if not isinstance(amount, float):
        return amount
    if amount == 1:
        return None
    if rounds is None or int(amount * rounds) == 0:
        loader = "whose length is not known" if rounds is None else f"that gives each rank {rounds} batches"
        problem = f"{name}={amount} comes to no batch of a loader {loader}."
        raise ConfigurationError(problem, f"Pass a count, such as {name}=1.")
    return int(amount * rounds)


def _number(value: Any) -> float:
    """NaN, which fails every comparison, for what is not a number."""
    return math.nan if (number := parse_number(value)) is None else number
