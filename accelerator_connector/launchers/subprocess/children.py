"""The subprocess launcher's other ranks: this script, run again, for as long as the script runs."""

import contextlib
import os
import pickle
import signal
import subprocess
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from typing import IO, Any

import psutil

from ..._compat.cpython import LateExitHandler
from ...errors import RankError
from ...selection.plan import Plan
from ..process.lifetime import adopting_orphans, kill_trees, shell_status, show_stack_of, tied_to_this_thread
from ..process.output import NOTICE_PREFIX
from ..process.variables import started_rank_variables, thread_variables
from ..watchdog.failures import Failure, describe_exit, name_ranks
from ..watchdog.stall_timer import StallTimer
from .command import starting_folder
from .forking import AdoptedProcess, ForkRequest

#: Seconds that a failed child gets to finish its own exit.
_EXIT_SECONDS = 2.0
#: The most seconds for which a busy child counts as starting.
_START_SECONDS = 30.0


class ChildRanks:
    """The processes that the parent started for its node's other ranks."""

    def __init__(self, plan: Plan, journal: int, command: list[str], request: ForkRequest | None) -> None:
        """With a `request`, only the first is started, and it forks the others. Otherwise `command` starts each."""
        self._processes: dict[int, subprocess.Popen[bytes] | AdoptedProcess] = {}
        self._request = request
        #: Rank -> where the child pickles the `Failure` that ended its script, or None for a normal end.
        self._ending_files: dict[int, IO[bytes]] = {}
        self._started = time.monotonic()
        self._cpu_seconds = 0.0
        self.first_failure: Failure | None = None
        self._lock = threading.RLock()
        self.plan = plan
        self.local_world_size = plan.local_world_size or 1
        started: Future[None] = Future()
        threads = thread_variables(plan)
        children = [self._describe(local_rank, threads, journal) for local_rank in range(1, self.local_world_size)]
        arguments = (children, journal, command, started)
        threading.Thread(target=self._start, args=arguments, name="children", daemon=True).start()
        started.result()

    def _describe(self, local_rank: int, threads: dict[str, str], journal: int) -> dict[str, Any]:
        plan = self.plan.for_local_rank(local_rank)
        file = self._ending_files[plan.global_rank] = tempfile.TemporaryFile()  # noqa: SIM115
        inherited = {"journal": journal, "ending_file": file.fileno(), "parent": os.getpid()}
        variables = started_rank_variables(plan, "subprocess", threads, inherited)
        return {"rank": plan.global_rank, "ending_file": file.fileno(), "variables": variables}

    def _start(self, children: list[dict[str, Any]], journal: int, command: list[str], started: Future[None]) -> None:
        """Starts them. The kernel kills the children when the thread that started them ends, so this one never does."""
        request = self._request
        try:
            if request:
                ending_files = [child["ending_file"] for child in children]
                self._start_interpreter(children[0], request.command, [journal, request.descriptor, *ending_files])
            else:
                for child in children:
                    self._start_interpreter(child, command, [journal, child["ending_file"]])
        except Exception as error:
            started.set_exception(error)
            return
        started.set_result(None)
        if request:
            with adopting_orphans():
                forks = request.forks(children)
            # A new dict, since other threads go through the old one.
            self._processes = self._processes | {
                one["rank"]: fork for one, fork in zip(children[1:], forks, strict=False)
            }
            request.release(len(children))
        threading.Event().wait()

    def _start_interpreter(self, child: dict[str, Any], command: list[str], descriptors: list[int]) -> None:
        self._processes[child["rank"]] = subprocess.Popen(
            tied_to_this_thread(command),
            cwd=starting_folder(),
            env={**os.environ, **child["variables"]},
            stdin=subprocess.DEVNULL,
            pass_fds=descriptors,
        )

    def departures(self) -> list[Failure]:
        """How each child that is no longer running has ended."""
        return [self.failure_of(rank, status) for rank, status in self._statuses().items()]

    def are_starting(self) -> bool:
        """Whether they are new and were busy since the last call. A short timeout is not meant for `import torch`."""
        before, self._cpu_seconds = self._cpu_seconds, 0.0
        for process in self._processes.values():
            with contextlib.suppress(psutil.Error):
                self._cpu_seconds += sum(psutil.Process(process.pid).cpu_times()[:2])
        return self._cpu_seconds > before + 0.015 and time.monotonic() < self._started + _START_SECONDS

    def check(self) -> None:
        """Raises if one has ended."""
        for failure in self.departures():
            raise RankError(str(replace(failure, summary=f"{failure.summary} (before it joined the others)")))

    def failure_of(self, rank: int, status: int) -> Failure:
        ending = self._ending_of(rank)
        raised: Failure | None = pickle.loads(ending) if ending and status > 0 else None
        return raised or Failure.of_exit(rank, status)

    def _ending_of(self, rank: int) -> bytes:
        return os.pread(self._ending_files[rank].fileno(), 1 << 24, 0)

    def end_after(self, failure: Failure) -> Failure:
        """Ends all children, as the job has failed. Returns `failure`, with the exit status of a child that died."""
        with self._lock:
            if self.first_failure is None:
                culprit = self._processes.get(failure.rank)
                if culprit and failure.kind in ("raised", "died", "left"):
                    with contextlib.suppress(subprocess.TimeoutExpired):
                        status = culprit.wait(_EXIT_SECONDS)
                        if status and failure.kind != "raised":
                            failure = self.failure_of(failure.rank, status)
                elif culprit and culprit.poll() is None and failure.kind == "absent" and not failure.details:
                    show_stack_of(culprit.pid)
                self.kill()
                self.first_failure = failure
            return self.first_failure

    def kill(self) -> None:
        if self._request:
            self._request.cancel()
        kill_trees(process.pid for process in self._processes.values() if process.poll() is None)
        for process in self._processes.values():
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_EXIT_SECONDS)

    def wait(self, expected: int, limit: float | None = None) -> tuple[int, int] | None:
        """Waits for all to end, or for the first with an unexpected status, which is returned with its rank.

        With no `limit`, those that only have Python's own exit left are waited for at the end of this process's.
        """
        timer = StallTimer()
        while True:
            statuses = self._statuses()
            for rank, status in statuses.items():
                if status not in (0, expected):
                    return rank, status
            running = self._processes.keys() - statuses.keys()
            if not running or (limit is not None and timer.exceeds(limit)):
                return None
            if limit is None and all(self._ending_of(rank) == pickle.dumps(None) for rank in running):
                LateExitHandler(_last_wait({rank: self._processes[rank] for rank in running}, expected))
                return None
            timer.remind(f"{name_ranks(running)} to finish the script")
            time.sleep(0.01)

    def _statuses(self) -> dict[int, int]:
        return {rank: status for rank, process in self._processes.items() if (status := process.poll()) is not None}


def _last_wait(processes: "dict[int, subprocess.Popen[bytes] | AdoptedProcess]", expected: int) -> Callable[[], None]:
    """Python takes about a second to exit with torch loaded. Waiting so late lets the ranks all do that at once."""
    waitpid, status_of, write, exit_now = os.waitpid, os.waitstatus_to_exitcode, os.write, os._exit
    statuses = set(range(-signal.NSIG, 256)) - {0, expected}
    failures = {status: (describe_exit(status), shell_status(status)) for status in statuses}
    prefix = NOTICE_PREFIX

    def wait() -> None:
        for process in processes.values():
            if process.returncode is None:
                process.returncode = status_of(waitpid(process.pid, 0)[1])
        for rank, process in processes.items():
            if failure := failures.get(process.returncode or 0):
                write(2, f"{prefix}rank {rank} {failure[0]}\n".encode())
                exit_now(failure[1])

    return wait
