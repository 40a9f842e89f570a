"""Real launches: each process's variables and its true ranks."""

import json
from pathlib import Path

CASES = Path(__file__).parent.parent / "cases"
LAUNCHES = {launch["name"]: launch for launch in json.loads((CASES / "launches.json").read_text())}


def variables_of(name, process=0, **changes):
    return {**LAUNCHES[name]["processes"][process]["env"], **changes}


def parse(line, **more):
    """`A=1 B=2` as a mapping."""
    return dict(word.split("=", 1) for word in line.split()) | more
