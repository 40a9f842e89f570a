"""SLURM's host lists, such as `node[01-03,7],login`, counted and walked without being expanded."""

import re
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from math import prod

from ..errors import ConfigurationError
from .variables import Variables, shown, text

MOST_HOSTS = 1_000_000
_MOST_GROUPS = 16

_ONLY_NAMES = re.compile(r"[\w.:\-,\s]*", re.ASCII)
_GROUP = re.compile(r"\[([^\[\]]*)\]")
_ONLY_RANGES = re.compile(r"[0-9,\-]+")
# Stands for a bracket group while the rest of the list is split.
_SLOT = "\0"
_TWO_SLOTS = re.compile(r"\0[^\0\s]*\0")


class _Flaw(Exception):
    """What is wrong with a list, to follow its name in a sentence."""


class HostList:
    """Hosts in the list's own order, with its repeats."""

    def __init__(self, hosts: str, described: str) -> None:
        try:
            self._names, self._groups, self._count = _parse(hosts)
        except _Flaw as flaw:
            raise ConfigurationError(
                f"{described} {flaw}.", "Write it as SLURM does, such as node[01-03,7],login."
            ) from None

    @classmethod
    def read(cls, variables: Variables, name: str) -> "HostList":
        hosts = cls(text(variables, name), f"The host list {shown(variables, name)}")
        if not hosts:
            raise ConfigurationError(f"The host list {shown(variables, name)} names no host.", f"Unset {name}.")
        return hosts

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        groups = iter(self._groups)
        for name in self._names:
            start, *rest = name.split(_SLOT)
            yield from _expand(start, [(next(groups), after) for after in rest])

    def first(self) -> str:
        return next(iter(self))


# Resolving reads a step's list several times, and the job's is often the same text.
@lru_cache(maxsize=2)
def _parse(hosts: str) -> tuple[list[str], list[str], int]:
    """The names with a slot for each bracket group, those groups, and the number of hosts."""
    too_many = _Flaw(f"has more than {MOST_HOSTS:,} hosts")
    if hosts.count(",") > MOST_HOSTS:
        raise too_many
    pieces = _GROUP.split(hosts)
    if not _ONLY_NAMES.fullmatch("".join(pieces[::2])):
        raise _Flaw("has an unmatched bracket or a character that no host name has")
    outline = _SLOT.join(pieces[::2]).replace(",", " ")
    names, groups = outline.split(), pieces[1::2]
    count = len(names) - len(groups) + _count(",".join(groups)) if groups else len(names)
    # That sum is right unless a name has several groups, which multiply.
    if _TWO_SLOTS.search(outline):
        slots = [name.count(_SLOT) for name in names]
        if max(slots) > _MOST_GROUPS:
            raise _Flaw(f"has a name with more than {_MOST_GROUPS} brackets")
        sizes = map({group: _count(group) for group in set(groups)}.__getitem__, groups)
        count = sum(prod(islice(sizes, each)) for each in slots)
    if count > MOST_HOSTS:
        raise too_many
    return names, groups, count


def _count(group: str) -> int:
    """The size of a bracket group, such as `01-03,7`."""
    parts = group.split(",")
    if not _ONLY_RANGES.fullmatch(group) or "" in parts or max(map(len, parts)) > 37:
        raise _Flaw("has brackets that hold something other than numbers and ranges")
    count = len(parts)
    for part in parts if "-" in group else ():
        if "-" in part:
            low, _, high = part.partition("-")
            if not low or not high.isdigit() or (more := int(high) - int(low)) < 0:
                raise _Flaw(f"has {part}, which is not a range from low to high")
            count += more
    return count


def _expand(start: str, groups: list[tuple[str, str]]) -> Iterator[str]:
    """The names that begin with `start`, given each later bracket group and the text after it."""
    if not groups:
        yield start
        return
    (group, after), later = groups[0], groups[1:]
    for part in group.split(","):
        low, _, high = part.partition("-")
        # A range takes its zero padding from its lower bound.
        names = (start + str(index).zfill(len(low)) + after for index in range(int(low), int(high or low) + 1))
        if later:
            for name in names:
                yield from _expand(name, later)
        else:
            yield from names


def expand_hostlist(text: str) -> list[str]:
    """The hosts of a SLURM host list, as `scontrol show hostnames` gives them. At most a million."""
    return list(HostList(text, f"The host list {text if len(text) <= 80 else text[:77] + '...'!r}"))
