"""Draws the saved measures as one chart: python -m benchmarks.chart RESULTS.json CHART.png"""

import json
import sys
from pathlib import Path
from statistics import median

from matplotlib import pyplot

from .measures import Measure, Target
from .report import short

_OURS, _PEERS = "#1f6fb2", "#b0b0b0"


def draw(measures, path):
    grid = [measures[start : start + 2] for start in range(0, len(measures), 2)]
    heights = [1.5 + max(len(measure.samples) for measure in pair) for pair in grid]
    size = (14, 0.27 * sum(heights) + 0.3)
    figure, panels = pyplot.subplots(len(grid), 2, figsize=size, height_ratios=heights, squeeze=False, layout="tight")
    for panel in panels.flat:
        panel.set_frame_on(False)
        panel.set(xticks=[], yticks=[])
    for panel, measure in zip(panels.flat, measures, strict=False):
        _draw_one(panel, measure)
    figure.savefig(path, dpi=90)


def _draw_one(panel, measure):
    ratios = {target.side: f":  {measure.ratio(target)}, {measure.verdict(target)}" for target in measure.targets}
    for row, (side, samples) in enumerate(measure.samples.items()):
        middle = median(samples)
        spread = [[middle - min(samples)], [max(samples) - middle]]
        panel.barh(row, middle, color=_OURS if side.startswith("our") else _PEERS, xerr=spread, ecolor="#404040")
        panel.text(max(samples), row, f"  {short(middle)}{ratios.get(side, '')}", va="center", fontsize=9)
    better = "higher" if measure.targets[0].at_least else "lower"
    panel.set_title(
        f"{measure.title} ({measure.unit}, {better} is better)", loc="left", x=-0.4, fontsize=9, weight="bold"
    )
    panel.set_yticks(range(len(measure.samples)), measure.samples, fontsize=9)
    panel.tick_params(length=0)
    panel.set_xlim(0, 2.6 * max(map(max, measure.samples.values())))  # Room for the ratios.
    panel.invert_yaxis()


if __name__ == "__main__":
    saved = json.loads(Path(sys.argv[1]).read_text())
    draw([Measure(**{**one, "targets": [Target(**target) for target in one["targets"]]}) for one in saved], sys.argv[2])
