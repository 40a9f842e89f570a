"""`explain --html`: one page that needs no other file and runs no script."""

import os
import re
from collections.abc import Sequence
from html import escape
from importlib.resources import files

from .._utils.text import counted
from ..errors import ConfigurationError
from ..selection.explanation import render
from ..selection.explanation.chart import PARTS, Chart, ChartBar
from ..selection.explanation.ranking import RankingTable
from ..selection.memory.model import size_text
from ..selection.plan import Plan

_POLICY = "default-src 'none'; style-src 'unsafe-inline'"
_MOST_RANKS_IN_A_NODE = 16
_MOST_LAYOUTS = 8
_SENTENCE_END = re.compile(r"\n|(?<=\.) (?=[A-Z])")

Blocks = Sequence[tuple[str, Sequence[str]]]


def write_page(
    path: str,
    plan: Plan | None,
    chart: Chart | None,
    ranking: RankingTable | None,
    refusal: ConfigurationError | None,
    extras: Blocks,
) -> None:
    """With a `refusal` too, `plan` is as far as resolving got. `extras` are further titled paragraphs."""
    title = "Refused" if refusal or not plan else render.headline(plan)
    body = [f"<h1>{escape(title)}</h1>"]
    if refusal:
        body.append(f'<div class="refusal">{_paragraphs(_SENTENCE_END.split(str(refusal)))}</div>')
    if ranking:
        body.append(_section(ranking.title, _ranking(ranking, plan.memory.advice if plan and plan.memory else "")))
    if chart:
        body.append(_section(chart.title, _chart(chart)))
    if plan:
        blocks = dict(render.sections(plan))
        body.append(_section("Decision path", _decision_path(plan)))
        body.append(_section("Where every rank runs", _nodes(plan) or _table(blocks["Where every rank runs"])))
        body += [_section("Groups", _table(blocks["Groups"]))] if "Groups" in blocks else []
        values = [row for row in blocks["Plan"] if not (refusal and row == ("strategy", plan.strategy, "auto"))]
        body.append(_section("Values and their sources", _table(values)))
        extras = [("Warnings", plan.warnings), ("Notes", plan.notes), *extras]
    body += [_section(heading, _paragraphs(lines)) for heading, lines in extras if lines]
    style = files(__package__).joinpath("page.css").read_text(encoding="utf-8")
    head = f'<meta charset="utf-8"><meta http-equiv="Content-Security-Policy" content="{_POLICY}">'
    head += f'<meta name="viewport" content="width=device-width, initial-scale=1"><title>{escape(title)}</title>'
    lines = ["<!doctype html>", f'<html lang="en"><head>{head}<style>\n{style}</style></head><body>', *body]
    try:
        with open(os.path.expanduser(path), "w", encoding="utf-8", errors="replace") as file:
            file.write("\n".join([*lines, "</body></html>\n"]))
    except OSError as error:
        raise ConfigurationError(f"--html {path} cannot be written: {error.strerror}.", "Check the path.") from None


def _section(heading: str, markup: str) -> str:
    return f"<section><h2>{escape(heading)}</h2>{markup}</section>"


def _paragraphs(lines: Sequence[str]) -> str:
    return "".join(f"<p>{escape(line)}</p>" for line in lines if line)


def _table(rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for *first, last in rows:
        cells = "".join(f"<td>{escape(cell)}</td>" for cell in first)
        lines.append(f'<tr>{cells}<td colspan="{3 - len(first)}">{escape(last)}</td></tr>')
    return f"<table>{''.join(lines)}</table>"


def _decision_path(plan: Plan) -> str:
    steps = [
        f'<li><span class="stage">{escape(step.table)}</span><div><b>{escape(step.outcome)}</b> '
        f"{f'<code>{escape(step.row)}</code>' if step.row else ''}<p>{escape(step.reason)}</p></div></li>"
        for step in render.shown_decisions(plan)
    ]
    return f'<ol class="path">{"".join(steps)}</ol>'


def _nodes(plan: Plan) -> str:
    """Empty where the variables do not say which ranks a node has."""
    placement = render.placement(plan)
    if placement is None or not placement.in_order:
        return ""
    boxes = []
    for node in placement.nodes:
        if node.skipped:
            boxes.append(f'<div class="node gap">{counted(node.skipped, "more node")}</div>')
        devices = plan.devices if len(node.ranks) == len(plan.devices) else ()
        shared = render.devices_text(plan.devices) if len(node.ranks) == plan.local_world_size else plan.accelerator
        chips = [
            f'<span class="rank{" own" if rank == plan.global_rank else ""}"><b>{rank}</b>'
            f"{escape(devices[at] if devices else shared)}</span>"
            for at, rank in enumerate(node.ranks[:_MOST_RANKS_IN_A_NODE])
        ]
        if len(node.ranks) > len(chips):
            chips.append(f'<span class="rank">up to<b>{node.ranks[-1]}</b></span>')
        boxes.append(f'<div class="node"><h3>node {node.number}</h3><div>{"".join(chips)}</div></div>')
    notes = [f"This plan is that of rank {plan.global_rank}.", placement.caveat]
    return f'<div class="nodes">{"".join(boxes)}</div><div class="small">{_paragraphs(notes)}</div>'


def _ranking(table: RankingTable, advice: str) -> str:
    shown = table.shown(_MOST_LAYOUTS)
    span = max((each.row.speed.tokens_per_second * (1 + each.row.speed.error) for each in shown), default=1)
    header = f"<span></span><span>flags</span><span>{table.ranking.unit} a second, and the error</span>"
    lines = [f'<div class="layout small">{header}<span></span><span class="size">memory</span></div>'] if shown else []
    for each in shown:
        share, error = each.row.speed.tokens_per_second / span, each.row.speed.error
        flags = escape(each.row.flags).replace("(", "(<wbr>")
        lines.append(
            f'<div class="layout{" planned" * (each.mark == "plan")}"><span class="stage">{each.place}</span>'
            f'<span class="flags">{flags}{f" <em>{each.mark}</em>" if each.mark else ""}</span>'
            f'<span class="track"><span class="fill"><i class="part0" style="width:{share:.2%}"></i></span>'
            f'<i class="range" style="left:{share * (1 - error):.2%};width:{2 * share * error:.2%}"></i></span>'
            f'<span class="size">{each.row.speed.rate_text} <small>&plusmn;{each.error}</small></span>'
            f'<span class="size">{size_text(each.row.memory.peak)}</span></div>'
        )
    return f'{"".join(lines)}{_paragraphs([advice])}<div class="small">{_paragraphs(table.notes(shown))}</div>'


def _chart(chart: Chart) -> str:
    marks = scale = ""
    notes = chart.notes
    if chart.limit:
        limit = chart.limit / chart.span
        band = limit * chart.headroom
        marks = f'<i class="headroom" style="left:{limit - band:.2%};width:{band:.2%}"></i>'
        label = f'<span style="width:{limit:.2%}">limit {size_text(chart.limit)}</span>'
        scale = f'<div class="bar"><span></span><span class="scale">{label}</span></div>'
        notes = [f"To fit is to leave {chart.headroom:.0%} free: the hatched band.", *notes]
    legend = "".join(f'<span><i class="part{at}"></i>{part}</span>' for at, part in enumerate(PARTS))
    bars = "".join(_bar(bar, chart.span, marks) for bar in chart.bars)
    return f'{scale}{bars}<p class="legend">{legend}</p><div class="small">{_paragraphs(notes)}</div>'


def _bar(bar: ChartBar, span: float, marks: str) -> str:
    parts = "".join(
        f'<i class="part{at}" style="width:{min(size / span, 1):.2%}" title="{part}: {size_text(size)}"></i>'
        for at, (part, size) in enumerate(bar.parts.items())
    )
    name = escape(bar.name) + (" <em>plan</em>" if bar.planned else "")
    cut_off = " cut" if bar.estimate.peak > span else ""
    return (
        f'<div class="bar{" planned" if bar.planned else ""}"><span>{name}</span>'
        f'<span class="track"><span class="fill{cut_off}">{parts}</span>{marks}</span>'
        f'<span class="size">{size_text(bar.estimate.peak)}</span>'
        f'<span class="{bar.fit.replace(" ", "-")}">{bar.fit}</span></div>'
    )
