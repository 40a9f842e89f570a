"""Checks the degrees of tensor and context parallel against a job's ranks and a model's shape."""

from collections.abc import Callable, Mapping
from math import isqrt, log
from typing import Any, NamedTuple

from ..errors import ConfigurationError
from ..tables import Refuse, Row
from . import rules
from .flags.fixes import Changes, Refused, with_first_fix
from .mesh import ranks_per_copy

_MOST_ALTERNATIVES = 3


class Degrees(NamedTuple):
    """The flags `tensor_parallel` and `context_parallel`."""

    tensor: int = 1
    context: int = 1

    @property
    def ranks(self) -> int:
        """How many ranks work on one batch."""
        return self.tensor * self.context

    def __str__(self) -> str:
        asked = [f"{name}_parallel={degree}" for name, degree in self._asdict().items() if degree > 1]
        return " with ".join(asked) or "neither degree"

    def changes_from(self, old: "Degrees") -> Changes:
        return {f"{name}_parallel": new for name, new in self._asdict().items() if new != getattr(old, name)}

    def strategy_instead(self, name: str) -> str:
        """For a fix that moves to a strategy with whole weights, which it has only without the degrees."""
        dropped = " and ".join(self.changes_from(Degrees()))
        return f"strategy={name!r}" + (f" without {dropped}" if dropped else "")


class Shape(NamedTuple):
    """The counts of a transformer that the degrees must divide. None is unknown."""

    heads: int | None = None
    kv_heads: int | None = None
    #: The width of the MLP.
    ffn: int | None = None

    def undivided(self, degrees: Degrees, tokens: int | None = None) -> tuple[str, str] | None:
        """The first count that the degrees do not divide: the split table's name for it, and the count in words."""
        tensor, context = degrees
        for name, count, degree, words in (
            ("heads", self.heads, tensor, "{:,} attention heads"),
            ("kv_heads", self.kv_heads, tensor, "{:,} key/value heads"),
            ("ffn", self.ffn, tensor, "an MLP width of {:,}"),
            ("local_heads", self.heads, tensor * context, "{:,} attention heads"),
            ("sequence", tokens, context, "a sequence of {:,} tokens"),
        ):
            if count and count % degree:
                return name, words.format(count)
        return None


class Splittable(NamedTuple):
    """What is known of how a model can be split."""

    name: str = "the model"
    #: One for each transformer in it.
    shapes: tuple[Shape, ...] = ()
    #: Why training would refuse its tensor plan, and its blocks for context parallel.
    tensor_refusal: ConfigurationError | None = None
    context_refusal: ConfigurationError | None = None
    #: The tensor plan is the user's own, which may leave attention or the MLP whole.
    has_given_plan: bool = False
    #: Its tokens are known to meet only in attention. Otherwise only a first step shows if context parallel works.
    mixes_by_attention: bool = False
    tokens: int | None = None

    def must_divide(self, degrees: Degrees) -> Degrees:
        """The degrees that its shapes are checked against."""
        return Degrees(1, degrees.context) if self.has_given_plan else degrees

    def look_up(self, degrees: Degrees) -> tuple[Row, str, ConfigurationError | None]:
        """The split table's row, the count that does not divide, and the fault of a plan that is needed."""
        found = (shape.undivided(self.must_divide(degrees), self.tokens) for shape in self.shapes or [Shape()])
        undivided, count = next(filter(None, found), ("nothing", ""))
        tensor = self.tensor_refusal if degrees.tensor > 1 else None
        context = self.context_refusal if degrees.context > 1 else None
        case = {"tensor_plan": "unusable" if tensor else "usable", "context_plan": "unusable" if context else "usable"}
        return rules.SPLIT.find({**case, "undivided": undivided}), count, tensor or context

    def takes(self, degrees: Degrees) -> bool:
        return not isinstance(self.look_up(degrees)[0].outcome, Refuse)

    def may_advise(self, degrees: Degrees, now: Degrees) -> bool:
        """Whether a job may be told to move to these degrees."""
        return self.takes(degrees) and (degrees.context == 1 or now.context > 1 or self.mixes_by_attention)


class Ranks(NamedTuple):
    """What a job's ranks allow."""

    world_size: int
    #: Every node's first rank and number of ranks, as far as they are known, are multiples of this. 0 if none is.
    node_multiple: int = 0
    #: The strategy's options, for `hybrid`.
    options: Mapping[str, Any] = {}

    def case(self, degrees: Degrees) -> dict[str, str]:
        """Three axes of the mesh table."""
        sharing = ranks_per_copy(self.options, self.world_size, self.node_multiple)
        return {
            "ranks": "undivided" if self.world_size % degrees.ranks else "divided",
            "tensor_groups": "across_nodes" if self.node_multiple % degrees.tensor else "in_a_node",
            "hybrid_groups": "undivided" if sharing % degrees.ranks else "divided",
        }

    def takes(self, degrees: Degrees) -> bool:
        row = rules.MESH.find({"asked": "auto", "accelerator": "cuda", **self.case(degrees)})
        return not isinstance(row.outcome, Refuse)

    def degrees(self) -> list[Degrees]:
        """All that work on these ranks."""
        counts = divisors(self.world_size)
        return list(filter(self.takes, (Degrees(each, count // each) for count in counts for each in divisors(count))))


def nearest(asked: Degrees, ranks: Ranks, works: Callable[[Degrees], bool]) -> tuple[str, list[Changes]]:
    """A sentence with the nearest degrees that work, and the same as changes of flags."""

    def distance(other: Degrees) -> tuple[bool, bool, float, Degrees]:
        adds_one = any(old == 1 < new for old, new in zip(asked, other, strict=True))
        apart = sum(abs(log(new / old)) for old, new in zip(asked, other, strict=True))
        return adds_one, other.ranks == 1, round(apart, 9), other

    found = sorted(filter(works, ranks.degrees()), key=distance)
    listed = [str(each) for each in found if each.ranks > 1][:_MOST_ALTERNATIVES]
    sentence = f"The nearest degrees that work: {'; '.join(listed)}." if listed else ""
    return sentence, [each.changes_from(asked) for each in found[:_MOST_ALTERNATIVES]]


def check_ranks(asked: str, accelerator: str, degrees: Degrees, ranks: Ranks, subject: str) -> Row:
    """The mesh table's row, unless it refuses. `subject` says what was asked and where that came from."""
    row = rules.MESH.find({"asked": asked, "accelerator": accelerator, **ranks.case(degrees)})
    if not isinstance(row.outcome, Refuse):
        return row
    sentence, guesses = ("", []) if ranks.takes(degrees) else nearest(degrees, ranks, lambda _: True)
    raise Refused(
        f"{subject} {row.reason} [{rules.MESH.name} table, row {row.id}]", sentence, [*row.outcome.changes, *guesses]
    )


def check_split(model: Splittable, degrees: Degrees, ranks: Ranks, source: str = "") -> Row:
    """The split table's row, unless it refuses. `source` is where the degrees came from."""
    row, count, fault = model.look_up(degrees)
    if not isinstance(row.outcome, Refuse):
        return row
    subject = f"{source or degrees} cannot split {model.name}"
    problem = f"{subject}. {row.reason} {fault.problem}" if fault else f"{subject} ({count}). {row.reason}"
    sentence, guesses = nearest(degrees, ranks, lambda other: model.may_advise(other, degrees))
    fix = fault.fix if fault else row.outcome.fix.removeprefix(rules.NEAREST)
    raise Refused(f"{problem} [{rules.SPLIT.name} table, row {row.id}]", f"{sentence} {fix}".strip(), guesses)


def check_shape(shape: Shape, degrees: Degrees, tokens: int | None = None, name: str = "the model") -> None:
    """Refuses degrees that do not divide a transformer's counts or its sequence, with the nearest that do."""
    refuse_split(Splittable(name, (shape,), tokens=tokens), degrees, Ranks(degrees.ranks))


def refuse_split(model: Splittable, degrees: Degrees, ranks: Ranks) -> None:
    """`check_split` for callers that are past resolving."""
    try:
        check_split(model, degrees, ranks)
    except Refused as refusal:
        raise with_first_fix(refusal) from None


def divisors(count: int) -> list[int]:
    small = [each for each in range(1, isqrt(count) + 1) if count % each == 0]
    return sorted({*small, *(count // each for each in small)})
