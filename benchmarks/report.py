"""Measures as a Markdown table."""

from statistics import median

HEADER = "| measure | side | median | lowest to highest | ratio | target |\n|---|---|---|---|---|---|"


def rows(measure):
    targets = {target.side: target for target in measure.targets}
    for index, (side, samples) in enumerate(measure.samples.items()):
        figures = [f"{short(median(samples))} {measure.unit}", f"{short(min(samples))} to {short(max(samples))}"]
        verdict = _verdict(measure, targets[side]) if side in targets else ["", ""]
        yield "| " + " | ".join(["" if index else measure.title, side, *figures, *verdict]) + " |"


def _verdict(measure, target):
    ratio = measure.ratio(target)
    met = ratio >= target.bound if target.at_least else ratio <= target.bound
    wanted = f"at {'least' if target.at_least else 'most'} {target.bound:g}"
    return [f"{ratio:.3f} of {measure.best_peer(target)}", f"{wanted}: {'met' if met else '**missed**'}"]


def short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
