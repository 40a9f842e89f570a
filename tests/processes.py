"""Runs real commands for tests, each with a time limit and leaving nothing behind."""

import contextlib
import os
import signal
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
#: On PYTHONPATH, it makes Python import torch and exit sooner.
STARTUP = ROOT / "tests" / "startup"
#: The limit of any wait that only a hang would reach, even on a slow and busy machine. A planted hang lasts 600 s.
HANG_SECONDS = 400


@contextlib.contextmanager
def started(*command, env=None, **options):
    """The running command, in a process group of its own that ends with the block."""
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))  # It may hold simulated GPUs.
    variables = {**os.environ, "PYTHONPATH": path, **(env or {})}
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    words = [str(word) for word in command]
    with subprocess.Popen(words, env=variables, text=True, start_new_session=True, **options) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(*command, timeout=HANG_SECONDS, check=True, **options):
    with started(*command, **options) as process:
        out, err = process.communicate(timeout=timeout)
    if check:
        assert process.returncode == 0, f"exit status {process.returncode}\n{out}\n{err}"
    return subprocess.CompletedProcess(command, process.returncode, out, err)


def python(*arguments, **options):
    return run(sys.executable, *arguments, **options)
