"""Starts a trial's process, here or on each node of a SLURM allocation, and reads its events."""

import json
import os
import select
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any

import psutil

from .._compat.cpython import interpreter_options
from .._utils.values import parse_int
from ..environments.detection.catalog import detect
from ..errors import ConfigurationError
from ..launchers.process.lifetime import kill_trees
from . import node
from .messages import TrialRequest

#: Seconds for a trial's process to end its ranks and remove its scratch folder. It may still be importing torch.
_EXIT_SECONDS = 30
_LAST_OUTPUT_BYTES = 3000
#: srun would read these, and give a node's one task only one rank's share of the node.
_PER_TASK = ("_PER_TASK", "SLURM_NTASKS_PER_", "_TRES_BIND", "SLURM_GPU_BIND", "SLURM_CPU_BIND", "SLURM_LABELIO")


def allocation_flags(command: Sequence[str]) -> dict[str, int]:
    """The nodes of the SLURM allocation around this process, and its tasks on each. Refuses one task of several."""
    environment = detect(os.environ)
    topology = environment.topology(os.environ)
    if topology.started != "nothing" and (topology.world_size, topology.num_nodes) not in ((1, 1), (1, None)):
        raise ConfigurationError(
            f"tune was started by a launcher ({environment.name}), but it starts the ranks of each trial itself.",
            f"Run it once, without the launcher, as in a batch script or an salloc shell: {shlex.join(command)}",
        )
    if not _in_allocation():
        return {}
    nodes = parse_int(os.environ.get("SLURM_JOB_NUM_NODES")) or 1
    tasks = (parse_int(os.environ.get("SLURM_NTASKS")) or nodes) // nodes
    return {"num_nodes": nodes, **({"devices": tasks} if tasks > 1 else {})}


def _in_allocation() -> bool:
    return bool(os.environ.get("SLURM_JOB_ID"))


def launcher_for(flags: Mapping[str, Any]) -> list[str]:
    """The words that start one process on each node, or none where this process's own node is the only one."""
    nodes = parse_int(flags.get("num_nodes")) or 1
    is_on_a_node = "SLURMD_NODENAME" in os.environ  # salloc's shell is on the login node.
    if not _in_allocation() or (nodes == 1 and is_on_a_node):
        return []
    one_on_each = [f"--nodes={nodes}", f"--ntasks={nodes}", "--ntasks-per-node=1"]
    return ["srun", *one_on_each, "--whole", "--overlap", "--cpu-bind=none"]


def wait_for_trials() -> None:
    """An interruption that came while a trial's process was being started has only closed its input."""
    psutil.wait_procs(psutil.Process().children(), _EXIT_SECONDS)


class TrialProcess:
    """A running trial. When the block ends, so have all of its processes."""

    def __init__(self, request: TrialRequest) -> None:
        launcher = launcher_for(request.flags)
        launcher += ["--export=ALL", "--input=all"] if launcher else []
        dropped = [name for name in os.environ if launcher and name.startswith(("SLURM", "SRUN"))]
        dropped = [name for name in dropped if any(part in name for part in _PER_TASK)]
        variables = {name: value for name, value in os.environ.items() if name not in dropped}
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        # Ctrl-C must not reach the script, which may answer it by saving.
        self._process = subprocess.Popen(
            [*launcher, sys.executable, *interpreter_options(), "-u", "-m", node.__name__, request.text()],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._output,
            env=variables,
            start_new_session=True,
        )
        #: The end of what the script printed, after the block.
        self.output = ""

    def events(self, timeout: float, on_wait: Callable[[], None]) -> Iterator[dict[str, Any]]:
        """Until the process ends. Raises TimeoutError once none has come for `timeout` seconds."""
        assert self._process.stdout is not None
        descriptor, unread, deadline = self._process.stdout.fileno(), b"", time.monotonic() + timeout
        while time.monotonic() < deadline:
            if not select.select([descriptor], [], [], 0.5)[0]:
                on_wait()
                continue
            if not (data := os.read(descriptor, 1 << 16)):
                return
            *lines, unread = (unread + data).split(b"\n")
            for line in lines:
                if line.startswith(b'{"topic"'):  # A site's start-up files may print too.
                    deadline = time.monotonic() + timeout
                    with suppress(json.JSONDecodeError):  # Several nodes may refuse at once.
                        yield json.loads(line)
        raise TimeoutError

    def __enter__(self) -> "TrialProcess":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._process.communicate(timeout=_EXIT_SECONDS)  # It closes the input, which asks the nodes to end.
        except KeyboardInterrupt:  # Killing it now would leave its scratch folder behind.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(_EXIT_SECONDS)
            raise
        except subprocess.TimeoutExpired:
            self._process.terminate()  # srun then cancels its step.
            with suppress(subprocess.TimeoutExpired):
                self._process.wait(5)
        finally:
            if self._process.poll() is None:
                kill_trees([self._process.pid])
            with self._output as output:
                output.seek(max(0, output.seek(0, os.SEEK_END) - _LAST_OUTPUT_BYTES))
                self.output = output.read().decode(errors="replace")
