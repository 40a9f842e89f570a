"""The launchers' per-process state, such as torch's default group, and the order in which it is released at exit."""

import atexit
import builtins
import functools
import io
import multiprocessing.util
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from ...selection.plan import Plan
from ..subprocess.shared_script import SharedScript
from ..supervisor.preload import ForkServer
from ..watchdog.failures import uncaught_error
from .connection import Pipe
from .lifetime import never_destroy, wait_for_gloo_threads

if TYPE_CHECKING:  # A rank's script may want to be the first to import torch.
    from torch.distributed import ProcessGroup, Store

    from ..watchdog.membership import Membership


class OwnedGroup:
    """The default process group that a job made. A group that the user made is never touched.

    A gloo group's destructor joins threads that may be waiting for the GIL. torch releases the GIL when Python drops
    the last reference, but not when a DDP reducer does. So this object always keeps its reference the longest.
    """

    def __init__(self) -> None:
        self._group: ProcessGroup | None = None
        self._store: Store | None = None
        self._backend = ""
        #: A gloo group of all ranks, beside a default group that takes no CPU tensors, and that default group.
        self.host_group: ProcessGroup | None = None
        self._beside: weakref.ref[Any] | None = None
        #: Destroying an NCCL group waits for every rank, so after a failure it is aborted.
        self.has_failed = False
        self._is_inherited = False
        self._releases: list[weakref.WeakMethod[Callable[[], object]]] = []
        #: Closed groups that something else still refers to.
        self._closed: list[ProcessGroup] = []
        never_destroy(self._closed)

    def is_default(self) -> bool:
        """Whether torch's default group is one that a job made."""
        return self._group is not None and sys.modules["torch.distributed"].group.WORLD is self._group

    def open(self, plan: Plan, store: "Store", backend: str, timeout: timedelta) -> None:
        """Makes the default group, unless there is one of the user's or one on the same `store`."""
        import torch.distributed as dist

        if store is not self._store or backend != self._backend:
            self.close()
        if not dist.is_initialized():
            self.close()
            # A store outlives its groups, and each group needs keys of its own.
            generation = store.add(f"groups made by rank {plan.global_rank}", 1)
            dist.init_process_group(
                backend,
                store=dist.PrefixStore(f"group {generation}", store),
                rank=plan.global_rank,
                world_size=plan.world_size,
                timeout=timeout,
            )
            self._group, self._store, self._backend = dist.group.WORLD, store, backend
            self._is_inherited = self.has_failed = False

    def open_host_group(self, timeout: timedelta | None) -> None:
        """Called on every rank. It lasts as long as the default group, whoever made that."""
        import torch.distributed as dist

        if self._beside is None or self._beside() is not dist.group.WORLD:
            self.host_group = dist.new_group(backend="gloo", timeout=timeout)
            self._beside = weakref.ref(dist.group.WORLD)

    def close(self) -> None:
        if self.is_default():
            from ..._compat.torch import abort_process_groups

            must_abort = self.has_failed and self._backend == "nccl"
            (abort_process_groups if must_abort else sys.modules["torch.distributed"].destroy_process_group)()
        if self._group is not None:
            self._closed += filter(None, [self._group, self.host_group])
            self.host_group = self._beside = None
        self._group = self._store = None
        # Those that nothing else refers to are destroyed here.
        references = [weakref.ref(group) for group in self._closed]
        self._closed.clear()
        self._closed.extend(group for reference in references if (group := reference()) is not None)

    def release_at_exit(self, method: Callable[[], object]) -> None:
        self._releases = [*(one for one in self._releases if one()), weakref.WeakMethod(method)]

    def close_at_exit(self) -> None:
        """Releases the engines, and then the group that they use."""
        while self._releases:
            if release := self._releases.pop()():
                release()
        if not self._is_inherited:
            self.close()
        # A group's threads live on while anything refers to it, also if it is the user's.
        if "torch.distributed" in sys.modules:
            wait_for_gloo_threads()

    def disown(self) -> None:
        """In a fork, which has none of the groups' threads."""
        never_destroy([self._group, self.host_group, self._store, *self._closed])
        self._releases, self._is_inherited = [], True


class CallerObjects:
    """Objects that a forked rank may keep files on, such as the model, and never finalises. Made before the fork."""

    def __init__(self, holders: Iterable[object]) -> None:
        self._attributes = [(vars(one), dict(vars(one))) for one in holders if hasattr(one, "__dict__")]
        held = (one for _, inherited in self._attributes for one in inherited.values())
        self._files = weakref.WeakSet(one for one in held if type(one) in (io.TextIOWrapper, io.BufferedWriter))
        self._flush()  # Or each rank would write what the caller has buffered.

    def enter_rank(self) -> None:
        """Notes the files that this rank opens, since an object of the caller's may be all that holds one."""
        plain_open = io.open

        @functools.wraps(plain_open)
        def noting_open(*args: Any, **options: Any) -> Any:
            self._files.add(file := plain_open(*args, **options))
            return file

        builtins.open = io.open = noting_open

    def release(self) -> None:
        """In a rank, at its exit: drops the attributes that the rank assigned, and flushes the files that remain."""
        for live, inherited in self._attributes:
            for name in live.keys() - inherited.keys():
                del live[name]
            live.update(inherited)
        self._flush()

    def _flush(self) -> None:
        for file in list(self._files):
            with suppress(ValueError):  # It is closed.
                # Flushing a compressed stream from several processes would corrupt it.
                if isinstance(getattr(file, "buffer", file), io.BufferedWriter | io.BufferedRandom):
                    file.flush()


class ProcessState:
    """This process's part in a job, which outlives any one call of a Trainer. The only instance is `this_process`."""

    def __init__(self) -> None:
        #: Not reset in a fork, which still sees torch's default group and must know who made it.
        self.group = OwnedGroup()
        self._reset()

    def _reset(self) -> None:
        #: The job of several ranks that this process is in.
        self.membership: Membership | None = None
        #: In a rank that a supervisor started: the pipe to it.
        self.supervisor: Pipe | None = None
        #: In a rank of the fork launcher: what it shares with the caller.
        self.caller_objects: CallerObjects | None = None
        self.script = SharedScript()
        self.fork_server = ForkServer()

    def reset_after_fork(self) -> None:
        """A fork has no part in its parent's job, and must close nothing of it."""
        never_destroy(dict(vars(self)))
        self.group.disown()
        self.script.journal.close()
        self._reset()

    def tell_supervisor(self, *message: object) -> None:
        if self.supervisor:
            self.supervisor.send(*message)

    def enter_job(self, membership: "Membership") -> None:
        self.membership = membership
        # Registered only now, so that the other ranks need not wait for the script's earlier exit handlers.
        atexit.unregister(self.announce_exit)
        atexit.register(self.announce_exit)
        multiprocessing.util.Finalize(None, self.announce_exit, exitpriority=0)  # Its forks run no exit handlers.

    def leave_job(self) -> None:
        """Leaves the job, so that another can be joined."""
        if self.membership:
            self.group.has_failed |= bool(self.membership.client.failure)
            self.membership.client.close()
        self.membership = None

    def announce_exit(self) -> None:
        if self.membership:
            self.membership.announce_exit()

    def close(self) -> None:
        """Releases everything, in this order, before Python itself exits."""
        self.announce_exit()
        self.fork_server.stop()
        client = self.membership.client if self.membership else None
        self.script.finish(client)  # It waits for the children's scripts, not for their groups, which need this one.
        self.group.has_failed |= bool(uncaught_error() or (client and client.failure))
        self.group.close_at_exit()
        if self.caller_objects:
            self.caller_objects.release()


this_process = ProcessState()
os.register_at_fork(after_in_child=this_process.reset_after_fork)
atexit.register(this_process.close)  # On import, so that it runs after the script's own exit handlers.
