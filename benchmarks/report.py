"""Measures as a Markdown table, and as one chart."""

from statistics import median

HEADER = "| measure | side | median | lowest to highest | ratio | target |\n|---|---|---|---|---|---|"
_OURS, _PEERS = "#1f6fb2", "#b0b0b0"


def rows(measure):
    targets = {target.side: target for target in measure.targets}
    for index, (side, samples) in enumerate(measure.samples.items()):
        figures = [f"{_short(median(samples))} {measure.unit}", f"{_short(min(samples))} to {_short(max(samples))}"]
        verdict = _verdict(measure, targets[side]) if side in targets else ["", ""]
        yield "| " + " | ".join(["" if index else measure.title, side, *figures, *verdict]) + " |"


def draw(measures, path):
    import matplotlib

    matplotlib.use("agg")
    from matplotlib import pyplot

    grid = [measures[start : start + 2] for start in range(0, len(measures), 2)]
    heights = [1.5 + max(len(measure.samples) for measure in pair) for pair in grid]
    size = (11, 0.27 * sum(heights) + 0.3)
    figure, panels = pyplot.subplots(len(grid), 2, figsize=size, height_ratios=heights, squeeze=False, layout="tight")
    for panel in panels.flat:
        panel.set_frame_on(False)
        panel.set(xticks=[], yticks=[])
    for panel, measure in zip(panels.flat, measures, strict=False):
        _draw_one(panel, measure)
    figure.savefig(path, dpi=90)


def _draw_one(panel, measure):
    for row, (side, samples) in enumerate(measure.samples.items()):
        middle = median(samples)
        spread = [[middle - min(samples)], [max(samples) - middle]]
        panel.barh(row, middle, color=_OURS if side.startswith("our") else _PEERS, xerr=spread, ecolor="#404040")
        panel.text(max(samples), row, f"  {_short(middle)}", va="center", fontsize=9)
    better = "higher" if measure.targets[0].at_least else "lower"
    panel.set_title(f"{measure.title} ({measure.unit}, {better} is better)", loc="left", fontsize=9, weight="bold")
    panel.set_yticks(range(len(measure.samples)), measure.samples, fontsize=9)
    panel.tick_params(length=0)
    panel.margins(x=0.15)
    panel.invert_yaxis()


def _verdict(measure, target):
    ratio = measure.ratio(target)
    met = ratio >= target.bound if target.at_least else ratio <= target.bound
    wanted = f"at {'least' if target.at_least else 'most'} {target.bound:g}"
    return [f"{ratio:.3f} of {measure.best_peer(target)}", f"{wanted}: {'met' if met else '**missed**'}"]


def _short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
