"""What to tell the user when a trial's failure may have to do with its files."""

import os
import re
from collections.abc import Sequence

from ..results import TrialResult

#: How Python, C, Rust and SQLite report a file that cannot be written or found, and how a program's failure shows.
_FILE_ERROR = re.compile(
    r"errno \d|os error|OSError|Not(Found|ADirectory)Error|CalledProcessError|permission denied|read-only|readonly"
    r"|no such file|(does not|doesn't) exist|not found|cannot be opened|no space left"
    r"|(unable to|cannot|could not|failed to) (open|create|find|load)",
    re.IGNORECASE,
)
_ADVICE = (
    "Trials keep their writes apart from your files. "
    "If the script works without tune, let them really change the folder that it writes in, with --writable"
)


def with_real_paths(text: str) -> str:
    """Gives the paths in the mirror as the user knows them."""
    return re.sub(r"/[^\s'\"=]*/tune-\w+/files(?=/)", "", text)


def with_advice(reason: str) -> str:
    reason = with_real_paths(reason)
    return f"{reason.rstrip('.')}. {_ADVICE}" if _FILE_ERROR.search(reason) else reason


def unfinished_data(writable: Sequence[str], results: Sequence[TrialResult]) -> list[str]:
    """A warning for each folder with files, if the first trial, which prepares them, did not get to its end."""
    if not results or results[0].status not in ("timed out", "interrupted", "failed", "out of memory"):
        return []
    return [
        f"The first trial ended early ({results[0].status}), so what it was writing in {folder!r} may be incomplete. "
        "Check that folder before you train."
        for folder in writable
        if os.access(folder, os.R_OK) and os.listdir(folder)
    ]
