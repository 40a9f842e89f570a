"""Starts the subprocess launcher's children, and decides which of the script's calls each of them makes."""

import os
import pickle
from collections.abc import Callable
from typing import TypeVar, cast

from ...environments.detection import rank_zero
from ...environments.detection.handover import LaunchInfo
from ...errors import ConfigurationError, RankError
from ...selection.plan import Plan
from ...selection.probe import script_kind
from .. import external
from ..job import Job
from ..process import signals
from ..process.network import open_main_port, with_address
from ..process.state import this_process
from ..supervisor.preload import import_without_gc
from ..watchdog.rendezvous import host_store
from .children import ChildRanks
from .command import command_words, refuse_restarted_script
from .preloaded_child import request_forks
from .shared_script import SPAWN_FIX, JournalEntry, call_site

T = TypeVar("T")

# On import, so that a child can be named and show its stack even if it never comes to a run.
this_process.script.attach_to_parent()


def run_once(ranks: int, call: Callable[[], T]) -> T:
    """Makes `call` in the first `ranks` of the node's processes. The others get the parent's result."""
    script = this_process.script
    if script.in_call or not (ranks > 1 or signals.in_main_thread()):
        return call()
    if not (script.is_child or script.children) and (LaunchInfo.read(os.environ) or script_kind() != "repeatable"):
        return call()  # This process can never have children.
    refuse_restarted_script(script.children is not None)
    site = call_site()
    started = script.children.local_world_size if script.children else ranks
    if script.parents_journal:
        rank_zero.set_process_rank(int(os.environ["RANK"]))  # A plan without this rank has said otherwise.
        entry = script.parents_journal.look_up(ranks, site)
        if entry.outcome is not None:
            _leave_job_of_other_size(ranks)
            parents_result, parents_error = pickle.loads(entry.outcome)
            if parents_error:
                raise parents_error
            return cast(T, parents_result)
    elif ranks > started:
        raise ConfigurationError(
            f"This run needs {ranks} local ranks, but the script's first run started {started}, which live as long "
            "as the script.",
            f"Put the run with the most devices first. Or: {SPAWN_FIX}",
        )
    elif ranks > 1:
        script.write_entry(JournalEntry(ranks, site))
    leaves_children_out = not script.is_child and (ranks == 1 or ranks < started)
    script.in_call = True
    try:
        result = call()
    except Exception as error:
        if leaves_children_out:
            script.write_outcome(ranks, site, None, error)
        raise
    finally:
        script.in_call = False
    if leaves_children_out:
        script.write_outcome(ranks, site, result)
    return result


def _leave_job_of_other_size(ranks: int) -> None:
    if ranks > 1 and ranks != this_process.script.ranks:
        this_process.script.ranks = ranks
        this_process.leave_job()


def join(plan: Plan) -> Job:
    script, ranks = this_process.script, plan.local_world_size or 1
    if script.in_call or ranks == 1:
        return _join(plan, ranks)
    if script.children and ranks < script.children.local_world_size:
        raise ConfigurationError(
            f"This run has {ranks} local ranks, but the script's first run started "
            f"{script.children.local_world_size}, and the others cannot skip a loop of your own.",
            "Use the same devices throughout, or put each run in a function and start it with launch().",
        )
    return run_once(ranks, lambda: _join(plan, ranks))


def _join(plan: Plan, ranks: int) -> Job:
    script = this_process.script
    _leave_job_of_other_size(ranks)
    if script.is_child:
        import_without_gc("torch._dynamo")
        return external.join_as_child(plan)
    if script.children is None:
        command = command_words()
        request = request_forks(command)
        plan, listener = open_main_port(plan)
        script.store = host_store(listener, plan.timeout) if listener else None
        script.children = ChildRanks(plan, script.journal.fileno(), command, request)
        import_without_gc("torch._dynamo")  # Any optimizer needs it, and the children are still starting.
    first = script.children.plan
    try:
        return external.enter(with_address(plan, first.main_address, first.main_port), script.store, script.children)
    except (RankError, KeyboardInterrupt):
        script.children.kill()
        raise
