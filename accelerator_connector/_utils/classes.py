"""Tells what a user's subclass or object adds to a library's class."""

from collections.abc import Iterator, Set
from typing import Any

_LIBRARIES = ("accelerator_connector", "lightning", "lightning_fabric", "pytorch_lightning")


def is_users(thing: object) -> bool:
    return getattr(thing, "__module__", "").partition(".")[0] not in _LIBRARIES


def users_attributes(thing: object) -> Iterator[tuple[type, str, Any]]:
    """(class, name, value) for what the user's own classes define, most derived first. `thing` may be a class."""
    for cls in filter(is_users, (thing if isinstance(thing, type) else type(thing)).__mro__[:-1]):
        yield from ((cls, name, value) for name, value in vars(cls).items() if not name.startswith(("__", "_abc_")))


def patched_attributes(cls: type, names: Set[str]) -> Iterator[str]:
    """Those of `names` that a script has assigned to a library's class, as in `SLURMEnvironment.main_port = 1234`."""
    for owner in cls.__mro__[:-1]:  # Nothing can be assigned to `object`.
        attributes = vars(owner)
        for name in attributes.keys() & names:
            value = attributes[name]
            if is_users(getattr(value, "fget", None) or getattr(value, "__func__", value)):
                yield name
