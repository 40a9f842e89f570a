"""Measures as a Markdown table."""

from statistics import median

HEADER = "| measure | side | median | lowest to highest | ratio (95% interval) | target |\n|---|---|---|---|---|---|"


def rows(measure):
    targets = {target.side: target for target in measure.targets}
    for index, (side, samples) in enumerate(measure.samples.items()):
        figures = [f"{short(median(samples))} {measure.unit}", f"{short(min(samples))} to {short(max(samples))}"]
        verdict = _verdict(measure, targets[side]) if side in targets else ["", ""]
        yield "| " + " | ".join(["" if index else measure.title, side, *figures, *verdict]) + " |"


def _verdict(measure, target):
    wanted, verdict = f"at {'least' if target.at_least else 'most'} {target.bound:g}", measure.verdict(target)
    shown = verdict if verdict == "met" else f"**{verdict}**"
    return [f"{measure.ratio(target)} of {measure.best_peer(target)}", f"{wanted}: {shown}"]


def short(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"
