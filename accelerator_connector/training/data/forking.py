"""Forks a loader's worker again if it never comes to life.

A child of Python 3.11 deadlocks inside `fork` if a native thread was just then entering the interpreter. gloo's threads
do that to release a collective's tensors, and an epoch's workers are forked right after a collective.
"""

import socket
from contextlib import suppress
from multiprocessing.context import ForkContext, ForkProcess
from typing import Any

_FIRST_PATIENCE_SECONDS = 2.0


class _Worker(ForkProcess):
    _line: socket.socket
    _parents_line: socket.socket

    @staticmethod
    def _Popen(process: Any) -> Any:
        patience = _FIRST_PATIENCE_SECONDS
        while True:
            ours, process._line = socket.socketpair()
            process._parents_line = ours
            with ours:
                with process._line:
                    child = ForkProcess._Popen(process)
                ours.settimeout(patience)
                with suppress(TimeoutError):
                    if ours.recv(1):
                        ours.send(b".")
                    return child
            child.kill()
            child.wait()
            patience *= 2  # On a machine that is only slow, some try has enough time.

    def run(self) -> None:
        # It waits for the answer, so one that is given up has touched none of the loader's queues.
        self._parents_line.close()
        with self._line:
            self._line.send(b".")
            if not self._line.recv(1):
                return
        super().run()


class CheckedForks(ForkContext):
    Process = _Worker
