"""Reads numbers and booleans from Python values or from text. Each function returns None for anything else."""

import operator
import re
from contextlib import suppress
from typing import Any

# `int` would also take "1_0" and the digits of other scripts.
_INTEGER = re.compile(r"\s*[+-]?[0-9]{1,12}\s*")
_SIZE = re.compile(r"([0-9]{1,18}(?:\.[0-9]{1,18})?)\s*(?:([kmgt])(i?))?b?")
_BOOLEANS = {**dict.fromkeys(("true", "yes", "on", "1"), True), **dict.fromkeys(("false", "no", "off", "0"), False)}


def parse_number(value: Any) -> int | float | None:
    """An int for an integer or its digits, and a float for any other number, NaN included. A bool is no number."""
    if value is None or isinstance(value, bool):
        return None
    if isinstance(value, str) and _INTEGER.fullmatch(value):
        return int(value)
    for convert in (operator.index, float):
        with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # torch raises the last
            return convert(value)
    return None


def parse_int(value: object) -> int | None:
    """`parse_number` for integers alone: 2 and "2", but not 2.0."""
    number = parse_number(value)
    return number if isinstance(number, int) else None


def parse_digits(text: str) -> int | None:
    """A rank, count or job id as launchers write it: digits alone, with no sign or space."""
    return int(text) if text.isascii() and text.isdigit() and len(text) <= 18 else None


def parse_bool(value: object) -> bool | None:
    return _BOOLEANS.get(str(value).strip().lower())


def parse_size(value: object) -> int | None:
    """A number of bytes, or text such as "80GB" or "16GiB"."""
    found = _SIZE.fullmatch(str(value).strip().lower())
    amount: float = float(found[1]) * (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ") if found else 0
    # Text without a unit, such as "80", is far more often a forgotten GB than 80 bytes.
    return (
        None if amount < 1 or (isinstance(value, str) and value.strip().isdigit() and amount < 4096) else round(amount)
    )
