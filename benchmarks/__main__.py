"""Measures this library beside hand-written PyTorch, Lightning, Fabric and Accelerate. See docs/benchmarks.md."""

import argparse
import os
import platform
import subprocess
from importlib.metadata import version

from . import report
from .commands import HERE, PYTHON
from .measures import MEASURES

# These have no peer, and print their own figures.
SCRIPTS = ("planning", "hostlists")
GROUPS = [*MEASURES, *SCRIPTS]


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=GROUPS, default=GROUPS)
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--chart", default="benchmarks.png", help="where to draw the chart")
    arguments = parser.parse_args()

    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "accelerate", "deepspeed"))
    print(f"{os.cpu_count()} cores, {arguments.accelerator}, Python {platform.python_version()}, {packages}\n")
    print(report.HEADER)
    measures = []
    for group in filter(MEASURES.__contains__, arguments.only):
        for measure in MEASURES[group](arguments.accelerator, arguments.repeats):
            measures.append(measure)
            print(*report.rows(measure), sep="\n", flush=True)
    if measures:
        report.draw(measures, arguments.chart)
    for script in filter(SCRIPTS.__contains__, arguments.only):
        print(flush=True)
        subprocess.run([*PYTHON, HERE / f"{script}.py"], check=False)


if __name__ == "__main__":
    main()
