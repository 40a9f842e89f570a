"""A rank's connection to the coordinator: a thread that reports its progress, and acts on what is decided."""

import contextlib
import selectors
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from ..._compat.sys import current_frame_of
from ..._compat.torch import collective_counts
from ...errors import ConfigurationError, RankError
from ..process.connection import Connection, Message, close_in_forks
from ..process.lifetime import request_stack
from ..subprocess.children import ChildRanks
from .activity import activity
from .failures import FROZEN, Failure
from .stall_timer import TICK, StallTimer, heartbeat_seconds

#: Seconds to wait for the coordinator's decision on a failure.
_DECISION_SECONDS = 4.0


@dataclass(slots=True)
class RankProgress:
    """How far a rank has come. The training thread writes it, and the client's thread reads it."""

    #: Named barriers passed, and calls of `Job.record_progress` since the last of them.
    barriers: int = 0
    count: int = 0
    #: The last step boundary passed, as (barriers, step).
    boundary: tuple[int, int] = (-1, 0)
    #: The signal that asked the job to stop, or 0.
    signal: int = 0
    stopped: bool = False
    watched: bool = False
    thread: int = field(default_factory=threading.get_ident)


class CoordinatorClient:
    """One rank's end of the connection. A message with topic X from the coordinator goes to `_on_X`."""

    def __init__(
        self, connection: Connection, early: list[Message], rank: int, contact: Message, timeout: float
    ) -> None:
        self.rank = rank
        self.timeout = timeout
        self.progress = RankProgress()
        #: The job's first failure, once it is known.
        self.failure: Failure | None = None
        #: Whether the training thread waits for the coordinator, and so will learn of a failure by itself.
        self.waiting = False
        #: Called in the client's thread once the job has failed, with the frozen processes that this rank must end.
        self.on_failure: Callable[[Failure, list[list[float]]], None] = lambda failure, frozen: None
        #: The ranks that this process started.
        self.children: ChildRanks | None = None
        #: Whether all ranks of a process group make the same calls on it, so that the one with the fewest is late.
        self.compares_collectives = False
        #: What the next heartbeat takes to rank 0, and there, each rank's latest.
        self.note: object = None
        self.notes: dict[int, Any] = {}
        self.local_address: str = connection.socket.getsockname()[0]
        self._connection = connection
        self._coordinator = contact
        self._coordinator_left: Failure | None = None
        self._heartbeat_answered = True
        self._since_answer = StallTimer()
        self._changed = threading.Condition()
        self._answer: Message | None = None
        self._stop_after: tuple[int, ...] | None = None
        self._interrupted_at: float | None = None
        self._closed = False
        self._signals, self.signal_socket = (close_in_forks(end) for end in socket.socketpair())
        self.signal_socket.setblocking(False)
        self._thread = threading.Thread(target=self._serve, args=(early,), name="coordinator-client", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def send_heartbeat(self) -> None:
        progress = self.progress
        with self._changed:
            collectives = collective_counts() if progress.watched and self.compares_collectives else {}
            position = [progress.barriers, progress.count]
            note, self.note = self.note, None
            fields = {"progress": position, "watched": progress.watched, "collectives": collectives, "note": note}
            self._connection.send("heartbeat", **fields)

    def named_barrier(self, name: str, settings: Mapping[str, str] | None = None, **options: bool) -> Message:
        """Waits until all ranks have come to `name`. Their `settings` must be equal."""
        self.ask_to_stop()
        self.progress.thread = threading.get_ident()
        self._answer = None
        self._connection.send("barrier", name=name, settings=dict(settings or {}), timeout=self.timeout, **options)
        self._wait(lambda: self._answer is not None, f"waited for it at {name}")
        answer: Message = self._answer or {}
        if answer["topic"] == "refused":
            problem = f"The job's processes disagree: {'; '.join(answer['problems'])}."
            fix = "Start every process with the same script and flags, and give each a rank of its own."
            raise ConfigurationError(problem, fix)
        return answer

    def ask_to_stop(self) -> None:
        if self.progress.signal:
            self._connection.send("stop", signal=self.progress.signal)

    def last_boundary(self) -> tuple[int, ...]:
        """The last step boundary that any rank had passed when it learned of the stop."""
        if self._stop_after is None:
            self.ask_to_stop()
            self._wait(lambda: self._stop_after is not None, "were stopping")
        return self._stop_after or ()

    def report(self, failure: Failure) -> Failure | None:
        """Reports this rank's failure. Returns the job's first one, or None if all ranks raised alike."""
        self._interrupted_at = self._answer = None
        self.send_heartbeat()
        self._connection.send("failed", failure=asdict(failure))
        with self._waiting():
            self._changed.wait_for(lambda: self.failure or self._all_raised() or self._closed, _DECISION_SECONDS)
        if self.failure or self._all_raised():
            return self.failure
        return self._coordinator_left if failure.may_be_secondary and self._coordinator_left else failure

    def leave(self, failure: Failure | None = None) -> None:
        """Announces that this rank will take no further part."""
        self.progress.watched = failure is not None and self.progress.watched
        self.send_heartbeat()
        self._connection.send("gone", failure=asdict(failure or Failure.of_exit(self.rank, 0)))
        self.progress.watched = False
        if self.rank == 0:  # The coordinator needs a moment to pass this on.
            with self._changed:
                self._changed.wait_for(lambda: self._coordinator_left or self._closed, 1.0)

    def close(self) -> None:
        self.leave()
        self._coordinator_left = self._coordinator_left or Failure.of_exit(self.rank, 0)
        with contextlib.suppress(OSError):
            self._connection.socket.shutdown(socket.SHUT_WR)

    def _all_raised(self) -> bool:
        return self._answer is not None and self._answer["topic"] == "all_raised"

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        with self._changed:
            self.waiting = True
            try:
                yield
            finally:
                self.waiting = False

    def _wait(self, done: Callable[[], bool], doing: str) -> None:
        with self._waiting():
            while not (done() or self.failure or self._closed):
                self._changed.wait(TICK)
        if not done():
            left = self._coordinator_left or Failure.of_lost_connection(0)
            self.failure = self.failure or replace(left, summary=f"{left.summary} while others {doing}")
            raise RankError(str(self.failure))

    def _serve(self, early: list[Message]) -> None:
        try:
            self._serve_until_closed(early)
        except Exception as error:
            failure = Failure.of_watchdog(self.rank, f"rank {self.rank}'s connection to the coordinator", error)
            self._connection.send("gone", failure=asdict(failure))
            self._fail(failure)
        self._connection.close()
        if self._coordinator_left is None or self._coordinator_left.kind != "left":
            self._fail(self._coordinator_left or Failure.of_lost_connection(0))
        with self._changed:
            self._closed = True
            self._changed.notify_all()

    def _serve_until_closed(self, early: list[Message]) -> None:
        messages: list[Message] | None = early
        next_check = 0.0
        with selectors.DefaultSelector() as selector:
            selector.register(self._connection, selectors.EVENT_READ)
            selector.register(self._signals, selectors.EVENT_READ)
            while messages is not None:
                for message in messages:
                    getattr(self, f"_on_{message['topic']}")(message)
                if time.monotonic() >= next_check and not self.failure:
                    next_check = time.monotonic() + TICK
                    self._check()
                ready = [key.fileobj for key, _ in selector.select(TICK)]
                if self._signals in ready and signal.SIGINT in self._signals.recv(256):
                    self._interrupted_at = time.monotonic()
                messages = self._connection.receive() if self._connection in ready else []

    def _check(self) -> None:
        if self.children:
            for failure in self.children.departures():
                self._connection.send("gone", failure=asdict(failure))
            if self.progress.barriers == 0 and self.children.are_starting():
                self._connection.send("starting")
        if activity.is_set():
            activity.clear()
            self._connection.send("starting")
        busy = self.progress.watched or self.waiting
        if self._interrupted_at and time.monotonic() > self._interrupted_at + 2 * TICK:
            # Python raises KeyboardInterrupt only once the main thread is out of its collective.
            self._interrupted_at = None
            if busy and signal.getsignal(signal.SIGINT) is signal.default_int_handler:
                self._connection.send("failed", failure=asdict(Failure.of(self.rank, KeyboardInterrupt())))
        if self._heartbeat_answered and self._since_answer.exceeds(heartbeat_seconds(self.timeout) - TICK):
            self._heartbeat_answered = False
            self.send_heartbeat()
        if not busy or self.rank == 0:
            if not self._heartbeat_answered:
                self._since_answer.reset()
        elif self._since_answer.exceeds(self.timeout + 2 * TICK):
            summary = f"rank 0 stalled: it has not answered while others waited (timeout={self.timeout:g} s)"
            # Rank 1 stands in for the coordinator, and ends rank 0 if they share a host.
            ends_it = self.rank == 1 and self._coordinator["host"] == socket.gethostname()
            self._fail(Failure("absent", 0, summary, FROZEN), [self._coordinator["process"]] if ends_it else [])
        elif self.rank == 1:
            self._since_answer.remind("rank 0", self.timeout)

    def _fail(self, failure: Failure, frozen: list[list[float]] | None = None) -> None:
        if self.failure:
            return
        for process in frozen or []:
            request_stack(process)
            time.sleep(TICK)
        with self._changed:
            self.failure = failure
            self.on_failure(failure, frozen or [])
            self._changed.notify_all()

    def _on_heartbeat(self, _: Message) -> None:
        self._heartbeat_answered = True
        self._since_answer.reset()

    def _on_note(self, message: Message) -> None:
        self.notes[message["rank"]] = message["note"]

    def _on_barrier_passed(self, message: Message) -> None:
        with self._changed:
            self.progress.count = 0
            self.progress.barriers = message.get("barriers", self.progress.barriers + 1)
            self._answer = message
            self._changed.notify_all()

    _on_refused = _on_all_raised = _on_barrier_passed

    def _on_passed_by(self, message: Message) -> None:
        with self._changed:
            self._answer = message
            self._changed.notify_all()

    def _on_stop_requested(self, message: Message) -> None:
        # In this order: from now on the training thread passes no boundary until the coordinator allows it.
        self.progress.signal = message["signal"]
        self._connection.send("boundary", boundary=self.progress.boundary)

    def _on_stop_after(self, message: Message) -> None:
        with self._changed:
            self._stop_after = tuple(message["boundary"])
            self._changed.notify_all()

    def _on_leaving(self, message: Message) -> None:
        with self._changed:
            self._coordinator_left = Failure(**message["failure"])
            self._changed.notify_all()

    def _on_show_stack(self, _: Message) -> None:
        frame = current_frame_of(self.progress.thread)
        stack = "".join(traceback.format_stack(frame)) if frame else ""
        self._connection.send("stack", text=f"Stack (most recent call last):\n{stack}")

    def _on_job_failed(self, message: Message) -> None:
        frozen = [one["process"] for one in message["frozen"] if one["ended_by"] == self.rank]
        self._fail(Failure(**message["failure"]), frozen)
