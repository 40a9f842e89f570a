"""The coordinator: a thread in rank 0 that all ranks report to. It decides who failed or stalled, and when to stop."""

import contextlib
import selectors
import socket
import threading
import time
from dataclasses import asdict, dataclass, field, replace

from ..process.connection import Connection, Message, close_in_forks
from ..process.open_files import reserve_sockets
from .failures import FROZEN, Failure, name_ranks
from .stall_timer import TICK, StallTimer, heartbeat_seconds

#: Seconds for which a failure waits for the others: if all raise alike, the script may catch that and go on.
_GRACE = 1.5
#: Seconds for which a refusal waits for late ranks, so that they get it too.
_REFUSAL_GRACE = 10.0
#: Seconds for which a rank must have waited in a collective before its error can count as a time-out.
_SHORTEST_TIMEOUT = 1.0
_STACK_SECONDS = 1.0
#: For each member. A check looks at all of them, so one check for each message would cost the square.
_SECONDS_BETWEEN_CHECKS = 2e-4
_SAME_CALLS = "Every rank must make the same calls."


@dataclass
class RankRecord:
    """What the coordinator knows of one rank."""

    connection: Connection | None = None
    hello: Message = field(default_factory=dict)
    last_seen: float = 0.0
    #: Named barriers passed, and calls of `Job.record_progress` since the last of them.
    progress: list[int] = field(default_factory=lambda: [0, 0])
    #: How many collectives it has begun in each of its process groups.
    collectives: dict[str, int] = field(default_factory=dict)
    watched: bool = False
    #: The named barrier at which it waits.
    barrier: Message | None = None
    gone: Failure | None = None


class Coordinator:
    """The server that watches a job's members. A message with topic X from one of them goes to `_on_X`.

    `noun` is what the members are called: the ranks of a job, or the nodes that `run` was started on.
    `hint` ends the message about one that never arrives.
    """

    def __init__(self, listener: socket.socket, token: str, size: int, timeout: float, noun: str, hint: str) -> None:
        reserve_sockets(size)
        self._listener = close_in_forks(listener)
        self._token = token
        self._timeout = timeout
        self._noun = noun
        self._hint = hint
        self._members = [RankRecord() for _ in range(size)]
        self._ranks: dict[Connection, int] = {}
        #: Processes whose rank is taken or out of range, with the reason.
        self._rejected: dict[Connection, str] = {}
        self._reports: dict[int, Failure] = {}
        self._idle_before_report = 0.0
        self._stop_asked = False
        self._boundaries: dict[int, list[int]] | None = None
        self._stall: tuple[list[int], str] | None = None
        self._stacks: dict[int, str] = {}
        self._has_failed = False
        #: Set if this thread itself has failed, which a member that it has not welcomed cannot be told.
        self.own_failure: Failure | None = None
        self._not_at_barrier = size
        self._next_check = 0.0
        self._clock, self._idle, self._since_report, self._since_stall = (StallTimer() for _ in range(4))
        self._selector = selectors.DefaultSelector()
        self._selector.register(listener, selectors.EVENT_READ)
        threading.Thread(target=self._serve, name="coordinator", daemon=True).start()

    def _serve(self) -> None:
        wait = TICK
        while self._ranks or not (self._members[0].connection or self.own_failure):
            try:
                wait = self._serve_once(wait)
            except Exception as error:
                self.own_failure = Failure.of_watchdog(0, f"the coordinator in {self._noun} 0", error)
                self._stop_listening()
                self._fail_job(self.own_failure)
        self._stop_listening()
        for connection in self._rejected:
            connection.close()
        self._selector.close()

    def _serve_once(self, wait: float) -> float:
        """Reads what arrives within `wait` seconds, and checks the job if that is due. Returns the next wait."""
        for key, _ in self._selector.select(wait):
            if isinstance(key.fileobj, Connection):
                self._read(key.fileobj)
            else:
                with contextlib.suppress(ConnectionError):  # It has hung up already.
                    self._selector.register(Connection(self._listener.accept()[0]), selectors.EVENT_READ)
        self._clock.seconds()
        if (early := self._next_check - time.monotonic()) > 0:
            return early
        if not self._has_failed:
            self._check()
        self._not_at_barrier = sum(member.barrier is None for member in self._members)
        self._next_check = time.monotonic() + min(_SECONDS_BETWEEN_CHECKS * len(self._members), TICK)
        return TICK

    def _stop_listening(self) -> None:
        if self._listener.fileno() >= 0:
            self._selector.unregister(self._listener)
            self._listener.close()

    def _read(self, connection: Connection) -> None:
        messages = connection.receive()
        for message in messages or []:
            if connection in self._ranks:
                self._members[self._ranks[connection]].last_seen = self._clock.seconds()
                getattr(self, f"_on_{message['topic']}")(self._ranks[connection], message)
            elif message["topic"] == "hello" and message.get("token") == self._token:
                self._register(connection, message)
            elif connection not in self._rejected:
                messages = None
        if messages is None:
            self._selector.unregister(connection)
            connection.close()
            if (rank := self._ranks.pop(connection, None)) is not None:
                self._members[rank].gone = self._members[rank].gone or Failure.of_lost_connection(rank)

    def _register(self, connection: Connection, hello: Message) -> None:
        rank, size, noun = hello["rank"], len(self._members), self._noun
        connection.send("welcome")
        self._idle.reset()
        if rank >= size:
            self._rejected[connection] = f"{noun} {rank} counts {hello['size']} {noun}s, but {noun} 0 counts {size}"
        elif self._members[rank].connection:
            first = self._members[rank].hello["host"]
            self._rejected[connection] = f"two processes claim to be {noun} {rank}, on {first} and on {hello['host']}"
        else:
            self._ranks[connection] = rank
            self._members[rank] = RankRecord(connection, hello, self._clock.seconds())

    def _broadcast(self, topic: str, **fields: object) -> None:
        # Rank 0 is told last, since this thread ends with it.
        for connection in [*self._rejected, *sorted(self._ranks, key=lambda connection: -self._ranks[connection])]:
            connection.send(topic, **fields)

    def _on_heartbeat(self, rank: int, message: Message) -> None:
        member = self._members[rank]
        changed = member.watched != message["watched"] or member.collectives != message["collectives"]
        if changed or message["progress"] > member.progress:
            self._idle.reset()
        member.progress, member.watched = max(member.progress, message["progress"]), message["watched"]
        member.collectives = message["collectives"]
        if member.connection:
            member.connection.send("heartbeat")
        if message.get("note") is not None and (first := self._members[0].connection):
            first.send("note", rank=rank, note=message["note"])

    def _on_starting(self, _rank: int, _: Message) -> None:
        self._idle.reset()

    def _on_barrier(self, rank: int, message: Message) -> None:
        self._members[rank].barrier = message
        self._idle.reset()
        self._timeout = message["timeout"]
        self._not_at_barrier -= 1
        if not self._not_at_barrier:
            self._next_check = 0.0

    def _on_failed(self, rank: int, message: Message) -> None:
        if not self._reports:
            self._since_report.reset()
            self._idle_before_report = self._idle.seconds()
        self._reports[rank] = Failure(**message["failure"])

    def _on_gone(self, _: int, message: Message) -> None:
        """Sent by a rank that leaves, or by a parent for a child that has."""
        failure = Failure(**message["failure"])
        if failure.rank < len(self._members):
            member = self._members[failure.rank]
            if member.gone is None or member.gone.kind == "died":
                member.gone = failure
        if failure.rank == 0:
            self._broadcast("leaving", failure=asdict(failure))

    def _on_stop(self, _: int, message: Message) -> None:
        if not self._stop_asked:
            self._stop_asked, self._boundaries = True, {}
            self._broadcast("stop_requested", signal=message["signal"])

    def _on_boundary(self, rank: int, message: Message) -> None:
        if self._boundaries is not None:
            self._boundaries[rank] = message["boundary"]

    def _on_stack(self, rank: int, message: Message) -> None:
        self._stacks[rank] = message["text"]

    def _check(self) -> None:
        present = {rank for rank, member in enumerate(self._members) if not member.gone}
        if self._boundaries and present <= self._boundaries.keys():
            self._broadcast("stop_after", boundary=max(self._boundaries.values()))
            self._boundaries = None
        if self._stall:
            self._check_stall(*self._stall)
        elif self._reports:
            self._check_reports(present)
        elif gone := self._gone_but_needed():
            self._fail_job(gone)
        elif not self._check_barrier() and not self._check_passed_by():
            self._check_progress()

    def _fail_job(self, failure: Failure, frozen: list[Message] | None = None) -> None:
        self._has_failed = True
        self._broadcast("job_failed", failure=asdict(failure), frozen=frozen or [])

    def _open_barrier(self) -> Message | None:
        return next((member.barrier for member in self._members if member.barrier), None)

    def _gone_but_needed(self, needed: bool = False) -> Failure | None:
        """The first rank that has gone although the others need it. With `needed`, any rank that has gone."""
        barrier = self._open_barrier()
        furthest = max((member.progress for member in self._members if member.watched and not member.gone), default=[])
        gone = [(member.gone, member) for member in self._members if member.gone]
        for failure, member in sorted(gone, key=lambda pair: pair[0].kind == "left"):
            if failure.kind != "left" and (needed or barrier or member.watched or member.progress < furthest):
                return failure
            if needed or barrier:
                where = f"waited for it at {barrier['name']}" if barrier else "still needed it"
                return replace(failure, summary=f"{failure.summary} while others {where}. {_SAME_CALLS}")
        return None

    def _check_reports(self, present: set[int]) -> None:
        """Finds the first failure, once some rank has reported an exception."""
        reports = list(self._reports.values())
        primary = [report for report in reports if not report.may_be_secondary]
        alike = len({(report.kind, report.error_type, report.may_be_secondary) for report in reports}) == 1
        settled = present <= self._reports.keys() or self._since_report.exceeds(_GRACE)
        if len(reports) == len(self._members) and alike:
            self._reports = {}
            self._broadcast("all_raised", barriers=max(member.progress[0] for member in self._members) + 1)
            for member in self._members:
                member.barrier = None
        elif primary:
            if settled:
                self._fail_job(primary[0])
        elif gone := self._gone_but_needed(needed=True):
            self._fail_job(gone)
        elif settled:
            unreported = present - self._reports.keys()
            # A collective timed out if no rank had moved for that long. A move is known only from the next heartbeat.
            timed_out = self._idle_before_report >= self._timeout - 2 * heartbeat_seconds(self._timeout) > 0
            if not timed_out and self._idle_before_report >= _SHORTEST_TIMEOUT:  # A user's group may time out sooner.
                timed_out = not unreported.isdisjoint(self._missing_from_a_collective())
            if unreported and timed_out:
                stalled = self._silent() or self._behind() or sorted(unreported)
                self._ask_for_stacks(stalled, "stalled: a collective timed out waiting for it")
            else:
                self._fail_job(reports[0])

    def _check_barrier(self) -> bool:
        """Releases or refuses the ranks at a named barrier. Returns whether it did."""
        barriers = {rank: member.barrier for rank, member in enumerate(self._members) if member.barrier}
        if 0 not in barriers:
            return False
        complete = len(barriers) == len(self._members)
        if elsewhere := [rank for rank, barrier in barriers.items() if barrier["name"] != barriers[0]["name"]]:
            if complete:
                here, there = barriers[0]["name"], barriers[elsewhere[0]]["name"]
                summary = f"{name_ranks(elsewhere)} never came to {here}, where rank 0 waits, but went on to {there}."
                self._fail_job(Failure("absent", elsewhere[0], f"{summary} {_SAME_CALLS}"))
            return complete
        problems = list(self._rejected.values()) + [
            f"{self._noun} {rank} has {name}={barrier['settings'].get(name)}, but {self._noun} 0 has {name}={value}"
            for rank, barrier in barriers.items()
            for name, value in barriers[0]["settings"].items()
            if barrier["settings"].get(name) != value
        ]
        if not (complete or problems):
            return False
        all_have_come = len(barriers) + len(self._rejected) >= len(self._members)
        if all_have_come or not problems:  # A rank that tries again after a refusal must find the next coordinator.
            self._stop_listening()
        if not problems:
            self._release()
        elif all_have_come or self._idle.exceeds(min(self._timeout, _REFUSAL_GRACE)):
            self._broadcast("refused", problems=problems[:8])
        else:
            return False
        for member in self._members:
            member.barrier = None
            member.progress = [member.progress[0] + 1, 0]
        return True

    def _check_passed_by(self) -> bool:
        """Releases the ranks at a barrier that another rank has gone past without stopping. Returns whether it did."""
        waiting = [member for member in self._members if member.barrier and member.barrier.get("may_be_passed")]
        # Sends of the user's own skew the counts of collectives, so those only count once nothing else moves.
        settled = self._idle.exceeds(1.5 * heartbeat_seconds(self._timeout))

        def is_ahead(other: RankRecord) -> bool:
            counts = waiting[0].collectives
            began_more = any(count > counts.get(group, count) for group, count in other.collectives.items())
            return other.progress > waiting[0].progress or (settled and began_more)

        if not waiting or not any(is_ahead(member) for member in self._members if not member.barrier):
            return False
        for member in waiting:
            member.barrier = None
            if member.connection:
                member.connection.send("passed_by")
        return True

    def _release(self) -> None:
        """At the first barrier, each member also learns its host's number, and the addresses at which we were found."""
        if self._members[0].progress[0]:
            self._broadcast("barrier_passed")
            return
        hosts = dict.fromkeys(member.hello["host"] for member in self._members)
        nodes = {host: node for node, host in enumerate(hosts)}
        addresses = sorted({member.hello["found_at"] for member in self._members})
        for member in reversed(self._members):
            if member.connection:
                node = nodes[member.hello["host"]]
                member.connection.send("barrier_passed", node=node, nodes=len(nodes), addresses=addresses)

    def _silent(self, seconds: float | None = None) -> list[int]:
        """The ranks that have sent nothing for that long, or for several heartbeats."""
        limit = self._clock.seconds() - (seconds or 4 * heartbeat_seconds(self._timeout))
        return [rank for rank, member in enumerate(self._members) if not member.gone and member.last_seen < limit]

    def _behind(self) -> list[int]:
        """The ranks with the least progress, if a watched rank is ahead of them."""
        present = {rank: member for rank, member in enumerate(self._members) if not member.gone}
        least = min((member.progress for member in present.values()), default=[])
        if any(member.watched and member.progress > least for member in present.values()):
            return [rank for rank, member in present.items() if member.progress == least]
        return []

    def _missing_from_a_collective(self, backend: str = "") -> list[int]:
        """The ranks that have not begun a collective that another rank has."""
        present = {
            rank: {group: count for group, count in member.collectives.items() if group.startswith(backend)}
            for rank, member in enumerate(self._members)
            if not member.gone
        }
        most: dict[str, int] = {}
        for counts in present.values():
            most |= {group: max(count, most.get(group, 0)) for group, count in counts.items()}
        return [rank for rank, counts in present.items() if any(counts[group] < most[group] for group in counts)]

    def _check_progress(self) -> None:
        """Names the ranks that the others wait for: in a notice at first, and in a failure at the timeout."""
        barrier = self._open_barrier()
        late = self._idle.exceeds(self._timeout)
        if barrier:
            awaited = [rank for rank, member in enumerate(self._members) if not member.barrier]
        elif any(member.watched and not member.gone for member in self._members):
            # Ranks with the same progress may all be at work. If one waits, its collective times out.
            awaited = self._silent(self._timeout if late else None) or self._behind()
            if late and not awaited:  # NCCL would not raise, but abort the rank that waits.
                awaited = self._missing_from_a_collective("nccl")
            # Sends of the user's own skew gloo's counts, so they give notices but end no job.
            if not awaited and (missing := self._missing_from_a_collective()):
                self._idle.remind(f"{name_ranks(missing)} in a collective", self._timeout)
        else:
            awaited = []
        if not awaited:
            return
        if not late:
            where = f" at {barrier['name']}" if barrier else ""
            self._idle.remind(name_ranks(awaited, self._noun) + where, self._timeout)
        elif unconnected := [rank for rank in awaited if self._members[rank].connection is None]:
            summary = f"{name_ranks(unconnected, self._noun)} never arrived (timeout={self._timeout:g} s). {self._hint}"
            self._fail_job(Failure("absent", unconnected[0], summary))
        elif barrier:
            problem = f"did not come to {barrier['name']} (timeout={self._timeout:g} s). {_SAME_CALLS}"
            self._ask_for_stacks(awaited, problem)
        else:
            self._ask_for_stacks(awaited, f"stalled: no progress while others waited (timeout={self._timeout:g} s)")

    def _ask_for_stacks(self, ranks: list[int], problem: str) -> None:
        self._stall = (ranks, f"{name_ranks(ranks, self._noun)} {problem}")
        self._since_stall.reset()
        self._broadcast("show_stack")

    def _check_stall(self, ranks: list[int], summary: str) -> None:
        """Fails the job once the stacks have come. A stalled rank that sent none is frozen."""
        if not self._stacks.keys() >= set(self._ranks.values()) and not self._since_stall.exceeds(_STACK_SECONDS):
            return
        frozen = [self._members[rank].hello for rank in ranks if rank not in self._stacks]
        # One rank on its host has a frozen rank print its stack, and then ends it.
        neighbours = {self._members[rank].hello["host"]: rank for rank in sorted(self._stacks, reverse=True)}
        to_end = [{"process": hello["process"], "ended_by": neighbours.get(hello["host"])} for hello in frozen]
        self._fail_job(Failure("absent", ranks[0], summary, self._stacks.get(ranks[0], FROZEN)), to_end)
