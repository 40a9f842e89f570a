"""Lays out a plan's explanation: its sections, as aligned text or as HTML."""

import textwrap
from collections.abc import Sequence
from itertools import accumulate, groupby, pairwise
from typing import NamedTuple

from ..._utils.text import counted
from ..catalog import traits_of
from ..degrees import Degrees
from ..flags.fixes import shown
from ..outcomes import Decision, PlanFields

WIDTH = 100
_MOST_NODE_LINES = 8
# The launchers under which this process is itself a rank.
_IS_A_RANK = ("inline", "external", "subprocess")
_AXIS_MEANS = {
    "tensor": "divide each matrix",
    "context": "divide each sequence",
    "shard": "divide the model's state, each with its own batch",
    "replicate": "hold copies, each with its own batch",
}

Rows = list[tuple[str, ...]]


class NodeRanks(NamedTuple):
    """The ranks on one node."""

    number: int
    ranks: range
    #: How many nodes before it are not listed.
    skipped: int


class RankPlacement(NamedTuple):
    """Which ranks run on which node, for as many nodes as an explanation lists."""

    nodes: list[NodeRanks]
    #: Ranks are numbered node by node. Otherwise only their counts hold.
    in_order: bool
    caveat: str


def as_html(plan: PlanFields) -> str:
    from html import escape

    left = 'style="text-align:left"'
    body, blocks = "", sections(plan)
    width = max(len(row) for _, rows in blocks for row in rows)
    for title, rows in blocks:
        body += f'<tr><th colspan="{width}" {left}>{escape(title)}</th></tr>'
        for row in rows:
            cells = [f"<td {left}>{escape(cell)}</td>" for cell in row[:-1]]
            body += f'<tr>{"".join(cells)}<td colspan="{width + 1 - len(row)}" {left}>{escape(row[-1])}</td></tr>'
    return f"<table><caption {left}>{escape(headline(plan))}</caption>{body}</table>"


def sections(plan: PlanFields) -> list[tuple[str, Rows]]:
    """The titled blocks of an explanation, each as rows of a few cells."""
    blocks: list[tuple[str, Rows]] = [
        ("Plan", _values(plan)),
        ("Why", [(step.table, f"[{step.row}]" if step.row else "", step.reason) for step in shown_decisions(plan)]),
        *ranking_section(plan),
        ("Where every rank runs", _placement_rows(plan)),
        ("Groups", group_rows(plan)),
        ("Notes", [(note,) for note in plan.all_notes]),
        ("Warnings", [(warning,) for warning in plan.warnings]),
    ]
    return [(title, rows) for title, rows in blocks if rows]


def ranking_section(plan: PlanFields) -> list[tuple[str, Rows]]:
    if not (plan.memory and plan.memory.ranking):
        return []
    from .ranking import RankingTable  # A plan without a model is explained with few imports.

    table = RankingTable.of(plan)
    return [(table.title, table.rows())]


def columns(rows: Sequence[Sequence[str]], indent: str = "") -> list[str]:
    """Aligned lines. Only a row's last cell wraps."""
    count = max(map(len, rows))
    widths = [max((len(row[at]) for row in rows if at < len(row) - 1), default=0) for at in range(count - 1)]
    lines = []
    for row in rows:
        start = indent + "".join(cell.ljust(width + 2) for cell, width in zip(row[:-1], widths, strict=False))
        room = max(WIDTH - len(start), 40)
        wrapped = textwrap.wrap(row[-1], room, break_long_words=False, break_on_hyphens=False) or [""]
        lines += [(start + wrapped[0]).rstrip(), *(" " * len(start) + more for more in wrapped[1:])]
    return lines


def headline(plan: PlanFields) -> str:
    if plan.world_size == 1:
        return f"{plan.strategy} on {devices_text(plan.devices)}"
    nodes = counted(plan.num_nodes, "node") if plan.num_nodes else "several nodes"
    return f"{plan.strategy} on {plan.world_size:,} ranks ({plan.accelerator}, {nodes})"


def _values(plan: PlanFields) -> Rows:
    source = plan.sources.get
    rows: Rows = [("strategy", plan.strategy, source("strategy", "auto"))]
    if plan.options:
        rows.append(("options", ", ".join(f"{name}={shown(value)}" for name, value in plan.options.items())))
    rows += [
        ("accelerator", plan.accelerator, source("accelerator", f"auto; this machine: {plan.machine}")),
        ("devices", devices_text(plan.devices), source("devices", "auto")),
        ("num_nodes", _or_at_launch(plan.num_nodes), source("num_nodes", "default") if plan.num_nodes else ""),
        ("precision", plan.precision, f"{source('precision', 'default')}; master weights in {plan.master_weights}"),
        ("environment", plan.environment, source("environment", "detected")),
        ("launcher", plan.launcher, "launcher table"),
        ("world_size", str(plan.world_size), source("world_size", "ranks on each node x nodes")),
    ]
    if plan.world_size > 1:
        formula = "node_rank x ranks on each node + local_rank"
        first_node = "the first node" if plan.node_rank == 0 else ""
        address = _or_at_launch(plan.main_address) if plan.main_address or not plan.launch_refusal else "not set"
        rows += [
            ("global_rank", str(plan.global_rank), source("global_rank", formula)),
            ("local_rank", str(plan.local_rank), source("local_rank", "the first on this node")),
            ("node_rank", _or_at_launch(plan.node_rank), source("node_rank", first_node)),
            ("device", plan.device, "this rank's, among the devices"),
            ("main_address", address, source("main_address", "default" if plan.main_address else "")),
            ("main_port", _or_at_launch(plan.main_port), source("main_port", "default" if plan.main_port else "")),
        ]
    for flag, degree in plan.degrees.changes_from(Degrees()).items():
        rows.append((flag, str(degree), source(flag, "auto")))
    if plan.memory and plan.memory.ranking and (layout := plan.memory.layout):
        given = plan.memory.ranking.batching.batch_size
        origin = "as given" if layout.batch_size == given else f"auto, in place of {given}"
        rows.append(
            ("batch_size", str(layout.batch_size), f"{origin}; {counted(layout.accumulation, 'batch')} in a step")
        )
    if "sync_batchnorm" in plan.given:
        rows.append(("sync_batchnorm", str(plan.sync_batchnorm), source("sync_batchnorm", "")))
    if "timeout" in plan.given:
        rows.append(("timeout", f"{plan.timeout:g} s", source("timeout", "")))
    return rows


def shown_decisions(plan: PlanFields) -> list[Decision]:
    """The decisions in the plan's own terms, so that no step names a value that a later one replaced."""
    outcomes = {"layout": counted(plan.world_size, "rank"), "precision": plan.precision}
    steps, is_auto = [], "strategy" not in plan.given
    for step in plan.decisions:
        if step.table == "strategy" and plan.memory and is_auto and plan.memory.decision.outcome != step.outcome:
            tables = "memory and speed rows" if plan.memory.layout else "memory row"
            step = step._replace(
                outcome="auto", reason=f"No strategy was named, so the model decides: see the {tables}."
            )
        if step.table != "batchnorm" or plan.sync_batchnorm:
            steps.append(step._replace(outcome=outcomes.get(step.table, step.outcome)))
    return steps


def placement(plan: PlanFields) -> RankPlacement | None:
    """None where this process's variables do not say how many ranks the other nodes have."""
    local, nodes = plan.local_world_size, plan.num_nodes
    counts = plan.ranks_per_node if plan.ranks_per_node and sum(plan.ranks_per_node) == plan.world_size else None
    if local is None or nodes is None or not (counts or local * nodes == plan.world_size):
        return None
    first_ranks = list(accumulate(counts, initial=0)) if counts else range(0, plan.world_size + 1, local)
    own = plan.node_rank
    in_order = own is None or first_ranks[own] <= plan.global_rank < first_ranks[own + 1]
    numbers = range(nodes) if nodes <= _MOST_NODE_LINES else sorted({0, 1, own or 0, nodes - 1})
    neighbours = pairwise([-1, *numbers])
    listed = [NodeRanks(at, range(first_ranks[at], first_ranks[at + 1]), at - before - 1) for before, at in neighbours]
    assumed = in_order and 1 < nodes < plan.world_size and plan.launcher == "external"
    caveat = "The numbers hold if the launcher fills one node after another, as it does by default."
    certain = traits_of(plan.environment).numbers_by_node
    return RankPlacement(listed, in_order, caveat if assumed and not certain else "")


def _placement_rows(plan: PlanFields) -> Rows:
    here = f"this process is rank {plan.global_rank}" if plan.launcher in _IS_A_RANK else "this process starts them"
    if (found := placement(plan)) is None:
        others = "The launcher placed the other ranks; this process's variables do not say where."
        return [("this node", f"rank {plan.global_rank}", f"on {plan.device}"), (others,)]
    rows: Rows = []
    for number, ranks, skipped in found.nodes:
        if skipped:
            rows.append(("...", f"{skipped:,} more"))
        count = len(ranks)
        named = f"rank {ranks[0]}" if count == 1 else f"ranks {ranks[0]}-{ranks[-1]}"
        devices = devices_text(plan.devices) if count == plan.local_world_size else f"{count} x {plan.accelerator}"
        mark = f"  <- {here}" if number == plan.node_rank and plan.world_size > 1 else ""
        rows.append((f"node {number}", named if found.in_order else f"{count} of the ranks", f"on {devices}{mark}"))
    return [*rows, (found.caveat,)] if found.caveat else rows


def group_rows(plan: PlanFields) -> Rows:
    """A row for each axis of the mesh that has several ranks. None for a job whose ranks form one plain group."""
    mesh, found = plan.mesh, placement(plan)
    axes = [axis for axis in _AXIS_MEANS if mesh[axis] > 1]
    # Hybrid sharding alone follows the nodes, however their ranks are numbered.
    if plan.degrees.ranks == 1 and (len(axes) < 2 or found is None or not found.in_order):
        return []
    rows: Rows = [(axis, groups_text(plan, axis), f"{mesh[axis]:,} ranks {_AXIS_MEANS[axis]}") for axis in axes]
    return [*rows, (f"A step reads {counted(mesh.data_shards, 'batch')}, one for each data shard.",)]


def groups_text(plan: PlanFields, axis: str) -> str:
    """Short for any count: "[0, 1] [2, 3]", "[0, 8, ..., 56] and 7 more"."""
    mesh = plan.mesh
    groups = [mesh.group(axis, 0)]
    count = plan.world_size // mesh[axis]
    if count > 1 and (len(groups[0]) <= 2 or groups[0].step == 1):
        groups.append(mesh.group(axis, 1 if groups[0].step > 1 else len(groups[0])))
    more = f" and {count - len(groups):,} more" if count > len(groups) else ""
    return " ".join(map(_group_text, groups)) + more


def _group_text(ranks: range) -> str:
    if len(ranks) > 2 and ranks.step == 1:
        return f"[{ranks[0]}-{ranks[-1]}]"
    return f"[{', '.join(map(str, ranks if len(ranks) <= 4 else [*ranks[:2], '...', ranks[-1]]))}]"


def devices_text(devices: Sequence[str]) -> str:
    """Short for any count: "cuda:0-7", "cuda:1, cuda:3", "4 x cpu"."""
    if len(set(devices)) == 1:
        return devices[0] if len(devices) == 1 else f"{len(devices)} x {devices[0]}"
    kind = devices[0].partition(":")[0]
    indices = [int(device.partition(":")[2]) for device in devices]
    runs = [[index for _, index in run] for _, run in groupby(enumerate(indices), lambda pair: pair[1] - pair[0])]
    parts = []
    for run in runs:
        parts += [f"{kind}:{run[0]}-{run[-1]}"] if len(run) > 2 else [f"{kind}:{index}" for index in run]
    return ", ".join(parts if len(parts) <= 4 else [*parts[:3], f"... ({len(devices)} in all)"])


def _or_at_launch(value: int | str | None) -> str:
    if value is None:
        return "set at launch"
    return str(value) if str(value).isprintable() else shown(value)
