"""Turns a refusal's guesses into a fix that is known to resolve."""

from collections.abc import Callable, Iterable, Mapping
from itertools import count

from ...errors import ConfigurationError

Changes = Mapping[str, object]
Flags = Mapping[str, object]
Attempt = Callable[[Flags], object]

_MOST_ATTEMPTS = 200
_MOST_STEPS = 12


class Refused(ConfigurationError):
    """A refusal whose `guesses` have not been tried yet. Its `fix` is advice that holds without them."""

    def __init__(self, problem: str, fix: str, guesses: Iterable[Changes]) -> None:
        super().__init__(problem, fix)
        self.guesses = tuple(guesses)


def shown(value: object, with_options: bool = False) -> str:
    """A value as the user would type it, cut short if it is long. `with_options` spells out a strategy's."""
    if with_options and hasattr(value, "family"):
        options = getattr(value, "options", {}).items()
        return f"{type(value).__name__}({', '.join(f'{name}={shown(each)}' for name, each in options)})"
    if isinstance(value, list | tuple) and len(value) <= 16:
        items = ", ".join(map(shown, value))
        return f"[{items}]" if isinstance(value, list) else f"({items}{',' * (len(value) == 1)})"
    if isinstance(value, set | frozenset) and 0 < len(value) <= 16:
        return f"{{{', '.join(sorted(map(shown, value)))}}}"
    if isinstance(value, type):
        return value.__name__
    if hasattr(value, "family") or hasattr(value, "topology") or type(value).__repr__ is object.__repr__:
        return f"{type(value).__name__}(...)"
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def applied(flags: Flags, changes: Changes) -> dict[str, object]:
    return {name: value for name, value in {**flags, **changes}.items() if value is not None}


def with_proven_fix(refusal: ConfigurationError, flags: Flags, attempt: Attempt) -> ConfigurationError:
    """The refusal, offering only changes with which `attempt` really succeeds."""
    changes = _search(refusal, flags, attempt) or {}
    changes = {name: value for name, value in changes.items() if value is not None or name in flags}
    sentence = _sentence(changes)
    if changes and not any(changes.items() <= guess.items() for guess in _guesses(refusal)):
        sentence += " That also clears what would be refused next."
    if sentence and refusal.fix and not isinstance(refusal, Refused):
        # An environment's own advice corrects the variables, which is better than a flag that ignores them.
        already_advised = all(f"{name}=" in refusal.fix for name in changes)
        fix = refusal.fix if already_advised else f"{refusal.fix} Or, to ignore the launcher: {sentence}"
    else:
        fix = " ".join(filter(None, [sentence, refusal.fix]))
    return ConfigurationError(refusal.problem, fix or "Change the flags or variables that are named above.", changes)


def with_first_fix(refusal: Refused) -> ConfigurationError:
    """The refusal with its first guess, for guesses that are known to work."""
    changes = next(iter(refusal.guesses), {})
    return ConfigurationError(refusal.problem, f"{_sentence(changes)} {refusal.fix}".strip(), changes)


def _search(first: ConfigurationError, flags: Flags, attempt: Attempt) -> Changes | None:
    """A guess may only uncover the next refusal, so follow that one's guesses too."""
    attempts = count()

    def follow(refusal: ConfigurationError, so_far: Changes, steps: int) -> Changes | None:
        next_refusals = []
        for guess in _guesses(refusal):
            if guess and next(attempts) < _MOST_ATTEMPTS:
                changes = {**so_far, **guess}
                try:
                    attempt(applied(flags, changes))
                    return changes
                except ConfigurationError as further:
                    if steps and further.problem != refusal.problem:
                        next_refusals.append((further, changes))
        return next(filter(None, (follow(further, changes, steps - 1) for further, changes in next_refusals)), None)

    return follow(first, {}, _MOST_STEPS)


def _guesses(refusal: ConfigurationError) -> tuple[Changes, ...]:
    return refusal.guesses if isinstance(refusal, Refused) else (refusal.changes,)


def _sentence(changes: Changes) -> str:
    use = ", ".join(f"{name}={shown(value, with_options=True)}" for name, value in changes.items() if value is not None)
    dropped = [name for name, value in changes.items() if value is None]
    leave = " and ".join(filter(None, [", ".join(dropped[:-1]), *dropped[-1:]]))
    if use:
        return f"Use {use}, and leave out {leave}." if leave else f"Use {use}."
    return f"Leave out {leave}." if leave else ""
