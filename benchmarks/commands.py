"""Runs the benchmarks' processes, each rank on one thread and all of them on loopback."""

import json
import os
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

HERE = Path(__file__).resolve().parent
PYTHON = [sys.executable]
OURS = [Path(sys.executable).with_name("accelerator-connector")]
_VARIABLES = {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
_PEER_ATTEMPTS = 10


class Failed(Exception):
    pass


def torchrun(ranks):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    return [
        *PYTHON,
        "-m",
        "torch.distributed.run",
        f"--nproc-per-node={ranks}",
        "--master-addr=127.0.0.1",
        f"--master-port={port}",
    ]


def output_of(*command, **variables):
    words = [str(word) for word in command]
    path = {"PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]}
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, **path, **_VARIABLES, **variables}
        done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True, timeout=1800)
    if done.returncode:
        raise Failed(f"{' '.join(words)} ended with status {done.returncode}:\n{done.stderr[-4000:]}")
    return done.stdout


def result_of(*command, **variables):
    """The JSON on the command's last line of output."""
    return json.loads(output_of(*command, **variables).splitlines()[-1])


def seconds_of(*command):
    began = time.perf_counter()
    output_of(*command)
    return time.perf_counter() - began


def for_peer(measure, *arguments):
    """A plain gloo job often aborts as it exits. Such a run is repeated; one of ours never is."""
    for _ in range(_PEER_ATTEMPTS - 1):
        try:
            return measure(*arguments)
        except Failed:
            print("A peer's run failed, and is repeated.", file=sys.stderr)
    return measure(*arguments)


def interleaved(sides, rounds):
    """Each side's results, taking turns and reversing the order in every other round."""
    samples = {side: [] for side in sides}
    for turn in range(rounds):
        for side in reversed(sides) if turn % 2 else sides:
            samples[side].append(sides[side]())
    return samples
