"""SLURM's host lists, such as `node[01-03,7],login`, counted and walked without being expanded."""

import re
from collections.abc import Iterator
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


class _Flaw(Exception):
    """What is wrong with a list, to follow its name in a sentence."""


class HostList:
    """Hosts in the list's own order, with its repeats."""

    def __init__(self, hosts: str, described: str) -> None:
        try:
            self._parse(hosts)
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

    def _parse(self, hosts: str) -> None:
        if hosts.count(",") > MOST_HOSTS:
            raise _Flaw(f"has more than {MOST_HOSTS:,} hosts")
        pieces = _GROUP.split(hosts)
        if not _ONLY_NAMES.fullmatch("".join(pieces[::2])):
            raise _Flaw("has an unmatched bracket or a character that no host name has")
        self._names = _SLOT.join(pieces[::2]).replace(",", " ").split()
        self._groups = pieces[1::2]
        self._count = len(self._names)
        if self._groups:
            sizes = map(_count, self._groups)
            for name in self._names:
                if _SLOT in name:
                    if name.count(_SLOT) > _MOST_GROUPS:
                        raise _Flaw(f"has a name with more than {_MOST_GROUPS} brackets")
                    self._count += prod(next(sizes) for _ in range(name.count(_SLOT))) - 1
        if self._count > MOST_HOSTS:
            raise _Flaw(f"has more than {MOST_HOSTS:,} hosts")

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[str]:
        groups = iter(self._groups)
        for name in self._names:
            start, *rest = name.split(_SLOT)
            yield from _expand(start, [(next(groups), after) for after in rest])

    def first(self) -> str:
        return next(iter(self))


def _count(group: str) -> int:
    """The size of one bracket group, such as `01-03,7`."""
    parts = group.split(",")
    if not _ONLY_RANGES.fullmatch(group) or "" in parts or max(map(len, parts)) > 37:
        raise _Flaw(f"has [{group[:40]}], which is not a list of numbers and ranges")
    count = len(parts)
    for part in parts:
        if "-" in part:
            low, _, high = part.partition("-")
            if not low or not high.isdigit() or int(low) > int(high):
                raise _Flaw(f"has {part}, which is not a range from low to high")
            count += int(high) - int(low)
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
