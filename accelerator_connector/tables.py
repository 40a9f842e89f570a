"""Decision tables: rows are data, exactly one row matches each case, and an audit proves it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import product
from typing import NamedTuple

Case = Mapping[str, str]


class Refuse(NamedTuple):
    """The outcome of a row that says no. The row's reason is the problem."""

    fix: str
    #: Flag changes that may fix it, best first. None as a value leaves that flag out.
    changes: tuple[Mapping[str, object], ...] = ()


class Row:
    """An outcome and its reason, for the cases named in `when`.

    Each keyword is an axis, with its values separated by spaces. An axis that is left out takes any value.
    """

    def __init__(self, id: str, outcome: str | Refuse, reason: str, **when: str) -> None:
        self.id, self.outcome, self.reason = id, outcome, reason
        self.when = {axis: tuple(values.split()) for axis, values in when.items()}

    def __repr__(self) -> str:
        return f"Row({self.id!r})"


class Table:
    """The decision table of one stage of resolving. `axes` gives each axis its values, separated by spaces."""

    def __init__(self, name: str, question: str, axes: Mapping[str, str], rows: Sequence[Row]) -> None:
        self.name, self.question, self.rows = name, question, tuple(rows)
        self.axes = {axis: tuple(values.split()) for axis, values in axes.items()}
        # Axis -> value -> a bit for each row that accepts it, so a look-up is an AND for each axis.
        self._accepting = {
            axis: {v: sum((v in row.when.get(axis, values)) << at for at, row in enumerate(rows)) for v in values}
            for axis, values in self.axes.items()
        }

    def find(self, case: Case) -> Row:
        """The one row that matches `case`, which has a value for each axis."""
        bits = self._bits(case)
        if bits.bit_count() != 1:
            raise LookupError(f"{bits.bit_count()} rows of the {self.name} table match {dict(case)}; this is a bug.")
        return self.rows[bits.bit_length() - 1]

    def find_lazily(self, value_of: Callable[[str], str]) -> Row:
        """`find` for values that are costly to compute: it asks for one axis after another until one row is left."""
        bits = -1
        for axis, accepting in self._accepting.items():
            bits &= accepting[value_of(axis)]
            if bits.bit_count() == 1:
                return self.rows[bits.bit_length() - 1]
        raise LookupError(f"{bits.bit_count()} rows of the {self.name} table match; this is a bug.")

    def cases(self) -> Iterator[Case]:
        return (dict(zip(self.axes, values, strict=True)) for values in product(*self.axes.values()))

    def audit(self) -> list[str]:
        """Every gap, overlap, dead row and malformed row. A sound table has none."""
        faults = []
        ids = [row.id for row in self.rows]
        for row in self.rows:
            if ids.count(row.id) > 1:
                faults.append(f"repeated id: {row.id}")
            if not row.when:
                faults.append(f"catch-all row: {row.id}")
            for axis, values in row.when.items():
                unknown = [value for value in values if value not in self.axes.get(axis, ())]
                faults += [f"unknown value: {row.id} has {axis}={value}" for value in unknown]
        live: set[Row] = set()
        for case in self.cases():
            bits = self._bits(case)
            rows = [row for at, row in enumerate(self.rows) if bits >> at & 1]
            live.update(rows)
            if not rows:
                faults.append(f"gap: {case}")
            elif len(rows) > 1:
                faults.append(f"overlap: {' and '.join(row.id for row in rows)} on {case}")
        return faults + [f"dead row: {row.id}" for row in self.rows if row not in live]

    def _bits(self, case: Case) -> int:
        bits = -1
        for axis, accepting in self._accepting.items():
            bits &= accepting[case[axis]]
        return bits
