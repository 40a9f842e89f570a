"""`Job`: a rank's handle on the job that it is part of. Every launcher gives its ranks one."""

import contextlib
import signal
import subprocess
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from ..environments.detection.variables import Variables
from ..errors import RankError
from ..selection.plan import Plan
from .process import signals
from .process.output import output_guard
from .process.state import this_process
from .process.threads import thread_wait
from .process.variables import rank_variables, setting, share_cores
from .watchdog.client import RankProgress
from .watchdog.failures import print_notice, signal_name
from .watchdog.membership import Membership


class Job:
    """One rank's handle on its job: the store, the watchdog, and requests to stop."""

    def __init__(
        self, plan: Plan, store: dist.Store, membership: Membership | None = None, variables: Variables | None = None
    ) -> None:
        self.plan = plan
        #: Shared by all ranks, for `init_process_group`.
        self.store = store
        self._membership = membership  # None in a job of one rank.
        self._client = membership.client if membership else None
        self._progress = self._client.progress if self._client else RankProgress()
        self._notes: dict[int, Any] = self._client.notes if self._client else {}
        self._variables = rank_variables(plan) if variables is None else variables  # Set while it is watched.
        self._watching = False
        #: While a stop can be asked for: the handlers that ours replaced.
        self._handlers: dict[int, Any] | None = None
        self._received: set[int] = set()
        signals.also_stop_on(plan.requeue_signal)

    def release_at_exit(self, method: Callable[[], object]) -> None:
        """Has an engine's `method` called at exit, before the group is closed, if the engine is still alive then."""
        this_process.group.release_at_exit(method)

    @contextlib.contextmanager
    def watch(self, stoppable: bool = False) -> Iterator[None]:
        """Sets the rank's variables and watches for failures and stalls. If `stoppable`, a signal only asks to stop."""
        with contextlib.ExitStack() as stack:
            if not self._watching:
                self._watching = True
                stack.callback(setattr, self, "_watching", False)
                stack.enter_context(thread_wait.noting_failure())
                stack.enter_context(output_guard.active())
                stack.enter_context(setting(self._variables))
                if threads_before := share_cores(self.plan):
                    stack.callback(torch.set_num_threads, threads_before)
                if self._membership:
                    stack.enter_context(self._membership.watch())
            if stoppable and self._handlers is None:
                stack.enter_context(self._taking_stop_requests())
            yield

    def watch_until_exit(self) -> None:
        """For a loop that has no block around it. The variables are left alone, and signals keep their meaning."""
        output_guard.activate()
        if self._membership:
            share_cores(self.plan)
            self._membership.watch_until_exit()

    def record_progress(self) -> None:
        """All ranks call this equally often, so the one with the fewest calls is the one that stalled."""
        self._progress.count += 1

    def send_note(self, note: object) -> None:
        """Has the next heartbeat take `note` to rank 0, as JSON. A later one replaces it, and nothing waits for it."""
        if self._client:
            self._client.note = note
        else:
            self._notes[0] = note

    def notes_from_ranks(self) -> dict[int, Any]:
        """A dict that starts empty, and in which rank 0 finds each rank's latest note."""
        self._notes.clear()
        return self._notes

    def named_barrier(self, name: str) -> None:
        """Waits until every rank has come to `name`. It goes through the coordinator, and is no collective."""
        if self._client:
            with self.watch():
                self._client.named_barrier(name)

    def all_ranks_reach(self, name: str) -> bool:
        """`named_barrier` for a place that other ranks may pass by. False once one of them is seen to be further on."""
        if self._client is None:
            return True
        with self.watch():
            self._client.send_heartbeat()
            return bool(self._client.named_barrier(name, may_be_passed=True)["topic"] != "passed_by")

    def has_stop_signal(self) -> bool:
        """This rank's own knowledge, which the others need not share yet."""
        return bool(self._progress.signal)

    def must_stop(self, step: int) -> bool:
        """Whether to save and exit at this step boundary; the same answer on every rank."""
        progress = self._progress
        earlier = progress.boundary
        # Written before the request is read, while the client's thread does the reverse: one sees the other.
        progress.boundary = here = (progress.barriers, step)
        if not progress.signal:
            return False
        if self._client is None:
            return True
        progress.boundary = earlier
        return here > self._client.last_boundary()

    def exit_stopped(self) -> NoReturn:
        """Once all ranks have saved: requeues if that is due, and exits with 128 plus the signal."""
        self.named_barrier("the end of the save")
        self._announce_stop()
        # A launcher may end rank 0 as soon as any rank has left.
        with contextlib.suppress(RankError):
            self.named_barrier("the exit")
        self._exit()

    @contextlib.contextmanager
    def _taking_stop_requests(self) -> Iterator[None]:
        progress = self._progress
        output_guard.is_stopping = lambda: progress.signal
        try:
            with signals.handling(signals.stop_signals(), self._on_stop_signal) as self._handlers:
                yield
            if self._progress.signal:  # It came after the last boundary.
                if self._client:
                    self._client.ask_to_stop()
                self._announce_stop()
                self._exit()
        finally:
            self._handlers = None

    def _on_stop_signal(self, number: int) -> None:
        self._received.add(number)
        self._progress.signal = self._progress.signal or number

    def _announce_stop(self) -> None:
        number = self._progress.signal = self._progress.signal or signal.SIGTERM
        self._progress.stopped = True
        output_guard.activate()  # The signal may have ended the reader, and a failed last flush changes the status.
        this_process.tell_supervisor("stopped", 128 + number)
        if self.plan.global_rank == 0:
            print_notice(f"stopped by {signal_name(number)}")
            if number == self.plan.requeue_signal and (command := self.plan.requeue_command):
                print_notice(f"requeueing: {' '.join(command)}")
                try:
                    subprocess.run(command, check=True, stdin=subprocess.DEVNULL, timeout=60)
                except (OSError, subprocess.SubprocessError) as error:
                    print_notice(f"could not requeue ({error}). The checkpoint is saved: submit the job again.")

    def _exit(self) -> NoReturn:
        signals.call_handlers(self._handlers or {}, self._received)
        raise SystemExit(128 + self._progress.signal)
