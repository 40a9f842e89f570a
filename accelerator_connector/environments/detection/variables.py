"""Parses launchers' variables. A malformed one is refused by name and value."""

from collections.abc import Mapping

from ..._utils.values import parse_digits
from ...errors import ConfigurationError

Variables = Mapping[str, str]

LOOPBACK = "127.0.0.1"
DEFAULT_PORT = 12910


def text(variables: Variables, name: str) -> str:
    """The value without outer spaces. An empty variable counts as an unset one."""
    value = variables.get(name)
    return "" if value is None else str(value).strip()


def first_set(variables: Variables, *names: str) -> str | None:
    """The first of `names` that has a value."""
    return next((name for name in names if text(variables, name)), None)


def all_set(variables: Variables, *names: str) -> bool:
    return names[0] in variables and all(text(variables, name) for name in names)  # Most environments end at once.


def describe(variables: Variables, name: str) -> str:
    """`NAME='value'` for a message, with a long value cut short."""
    value = text(variables, name)
    return f"{name}={value if len(value) <= 80 else value[:77] + '...'!r}"


def malformed(variables: Variables, name: str, expected: str) -> ConfigurationError:
    problem = f"The variable {describe(variables, name)} is not {expected}."
    return ConfigurationError(problem, f"Correct or unset {name} where it is exported.")


def number(variables: Variables, name: str, minimum: int = 0) -> int:
    value = parse_digits(text(variables, name))
    if value is None or value < minimum:
        raise malformed(variables, name, f"a whole number of {minimum} or more")
    return value


def is_loopback(address: str) -> bool:
    return address.lower() in ("localhost", "::1", "[::1]") or address.startswith("127.")


def is_this_host(address: str) -> bool:
    """Whether a process that connects to `address` reaches its own host."""
    return is_loopback(address) or address == "0.0.0.0"
