"""`accelerator-connector run`: starts a script's ranks on this node, and exits with their status."""

import argparse
import signal

from ..errors import ConfigurationError
from ..launchers.process.variables import setting, thread_variables
from ..launchers.run.function import plan_node
from ..launchers.run.script import UserScript
from ..launchers.supervisor.preload import preloading_is_wanted
from ..launchers.supervisor.supervisor import LaunchRequest, supervise
from ..launchers.watchdog.failures import print_notice
from . import REFUSED
from .flags import add_flags, given_flags


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] (script.py | -m module) [arguments]"
    add_flags(parser)
    nodes = parser.add_argument_group("several nodes")
    nodes.add_argument("--node-rank", "--node_rank", metavar="R", help="this node's number, from 0")
    nodes.add_argument("--main-address", "--main_address", metavar="HOST", help="node 0, as the others know it")
    nodes.add_argument("--main-port", "--main_port", metavar="PORT", help="a free port on node 0")
    parser.add_argument("--no-preload", action="store_true", help="start each rank as a new interpreter, not as a fork")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


def run(arguments: argparse.Namespace) -> int:
    words = [*(arguments.module or []), *arguments.script]
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise ConfigurationError("There is nothing to run.", "Give a script, or -m and a module, after the flags.")
    program = UserScript(words[0], tuple(words[1:]), is_module=arguments.module is not None)
    flags = given_flags(arguments)
    plan = plan_node(flags, arguments.node_rank, arguments.main_address, arguments.main_port)
    threads = thread_variables(plan)
    request = LaunchRequest(
        plan, program, "run", flags, needs_results=False, variables=threads, port_is_given=bool(arguments.main_port)
    )
    try:
        with setting(threads):
            is_off = program.must_import_torch_itself() or arguments.no_preload or not preloading_is_wanted()
            preloaded = not is_off and program.preload()
        result = supervise(request, "preloaded" if preloaded else "interpreter")
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    if result.failure:
        # A rank on this node has printed its own traceback.
        printed = result.failure.kind == "raised" and plan.world_size == 1
        print_notice(result.failure.summary if printed else str(result.failure))
    return REFUSED if result.refusal else result.status
