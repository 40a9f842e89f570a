"""Replaces the library's own methods in a trial's rank, so that ordinary jobs carry no code for trials."""

from collections.abc import Callable
from functools import wraps
from typing import Any


def around(owner: type, name: str) -> Callable[[Callable[..., Any]], Callable[[], None]]:
    """Makes the decorated function the method `name`. It takes the original first, and its name then undoes this."""
    original = getattr(owner, name)

    def install(function: Callable[..., Any]) -> Callable[[], None]:
        @wraps(original)
        def method(*args: Any, **options: Any) -> Any:
            return function(original, *args, **options)

        setattr(owner, name, method)
        return lambda: setattr(owner, name, original)

    return install


def skip(owner: object, name: str) -> None:
    setattr(owner, name, lambda *args, **options: None)
