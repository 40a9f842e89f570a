"""Measures this library beside hand-written PyTorch, Lightning, Fabric and Accelerate. See docs/benchmarks.md."""

import argparse
import json
import os
import platform
import sys
import time
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path

from . import report
from .measures import MEASURES, quick
from .ratios import FEWEST_ROUNDS


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--only", nargs="+", choices=[*MEASURES, "quick"], default=list(MEASURES))
    parser.add_argument("--accelerator", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--repeats", type=int, default=FEWEST_ROUNDS, help="rounds; the speeds take a multiple")
    arguments = parser.parse_args()

    used = ["torch"] if arguments.only == ["quick"] else ["torch", "lightning", "accelerate", "deepspeed"]
    packages = ", ".join(f"{name} {version(name)}" for name in used)
    print(f"{os.cpu_count()} cores, {arguments.accelerator}, Python {platform.python_version()}, {packages}\n")
    print(report.HEADER)
    measures, took = [], []
    for group in arguments.only:
        began = time.monotonic()
        for measure in MEASURES.get(group, quick)(arguments.accelerator, arguments.repeats):
            print(*report.rows(measure), sep="\n", flush=True)
            measures.append(asdict(measure))
            Path("benchmarks.json").write_text(json.dumps(measures))
        took.append(f"{group} {(time.monotonic() - began) / 60:.1f}")
    print(f"\nMinutes: {', '.join(took)}", file=sys.stderr)


if __name__ == "__main__":
    main()
