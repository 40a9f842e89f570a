"""A trial's process on one node. It supervises the ranks as `run` does, and ends them when its input closes.

Its standard output carries events, from the first node alone. All that the script prints goes to standard error.
"""

import os
import sys
import traceback
from contextlib import suppress
from functools import partial
from pathlib import Path

from ..errors import ConfigurationError
from ..launchers.process.connection import Pipe
from ..launchers.process.lifetime import abort
from ..launchers.process.variables import setting, thread_variables
from ..launchers.run.function import plan_node
from ..launchers.run.script import UserScript
from ..launchers.supervisor.preload import preload
from ..launchers.supervisor.rank_process import report_error
from ..launchers.supervisor.supervisor import LaunchRequest, supervise
from .isolation import Isolation
from .messages import TrialRequest, send


class _ClosingInput(Pipe):
    """Standard input, as the supervisor's connection to its caller."""

    def __init__(self, descriptor: int) -> None:
        self.fileno = lambda: descriptor

    def receive(self) -> None:
        return None


def main() -> None:
    request, events, caller = TrialRequest.read(sys.argv[1]), os.dup(1), _ClosingInput(os.dup(0))
    os.dup2(2, 1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    node = os.getpid()
    isolation = Isolation(request.words, request.writable, request.made)
    try:
        if isolation.warning:
            send(events, "note", text=isolation.warning)
        _run(request, isolation, events, caller)
    except ConfigurationError as refusal:
        send(events, "refused", reason=str(refusal))
    except (KeyboardInterrupt, BrokenPipeError):
        pass
    finally:
        if os.getpid() == node:
            isolation.discard()
    os._exit(0)  # Unloading torch takes a while.


def _run(request: TrialRequest, isolation: Isolation, events: int, caller: Pipe) -> None:
    script = UserScript(request.words[0], tuple(request.words[1:]), request.is_module)
    plan = plan_node(request.flags, None, None, None)
    threads = thread_variables(plan)
    with setting(threads):
        is_preloaded = not script.must_import_torch_itself() and preload()
    body = partial(_rank, request, script, isolation, events)
    launch = LaunchRequest(plan, body, "run", request.flags, needs_results=False, variables=threads)
    result = supervise(launch, "preloaded" if is_preloaded else "fork", caller)
    if not plan.global_rank:
        from .._compat.torch import is_out_of_memory

        reason, details = (result.failure.summary, result.failure.details) if result.failure else ("", "")
        lacks_memory = "MemoryError" in reason or is_out_of_memory(RuntimeError(reason))
        send(events, "ended", status=result.status, reason=reason, details=details, out_of_memory=lacks_memory)


def _rank(request: TrialRequest, script: UserScript, isolation: Isolation, events: int, local_rank: int) -> None:
    from .rank.script import run_trial

    with suppress(OSError):  # When memory runs out, the kernel should end a rank, and not `tune` or the user's shell.
        Path("/proc/self/oom_score_adj").write_text("1000")
    status = 1
    try:
        status = run_trial(request, partial(script, local_rank), isolation, events)
    except Exception as error:
        traceback.print_exc()
        report_error(error)
    finally:
        abort(status)  # The script's exit handlers may save or upload.


if __name__ == "__main__":
    main()
