"""`accelerator-connector tune`: times a script under the best few layouts, and prints the flags to use."""

import argparse
import itertools
import json
import os
import re
import shlex
import signal
import sys
from contextlib import suppress
from dataclasses import replace

from ..._utils.values import parse_int, parse_number
from ...errors import ConfigurationError
from ...launchers.process import signals
from ...launchers.run.script import UserScript
from ...selection.flags.parser import parse
from ...tuning.isolation.advice import unfinished_data
from ...tuning.isolation.writable import writable_folders
from ...tuning.messages import FEWEST_STEPS, WARM_UP_STEPS, TrialRequest
from ...tuning.processes import allocation_flags, wait_for_trials
from ...tuning.search import LayoutSearch
from ..flags import Once, add_flags, given_flags
from . import report
from .progress import TrialProgress

_STARTER = re.compile(r"python[\d.]*|torchrun")
#: The default length of a trial. A host's speed drifts, so a few short steps may all be slow or all be fast.
_STEPS, _SECONDS = 15, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [flags] (script.py | -m module) [arguments]"
    add_flags(parser)
    add = parser.add_argument_group("trials").add_argument
    add("--layouts", metavar="N", action=Once, help="how many of the best layouts to time, or all; 3 by default")
    summary = f"the steps to time, after {WARM_UP_STEPS} to warm up; by default {_STEPS}, or more to fill {_SECONDS} s"
    add("--steps", metavar="N", action=Once, help=summary)
    add("--runs", metavar="N", action=Once, help="the most runs of a layout that is close to the fastest; 3 by default")
    summary = "end a trial that has taken no optimizer step for so long; 600 by default"
    add("--trial-timeout", "--trial_timeout", metavar="SECONDS", action=Once, help=summary)
    summary = "a folder in which trials may really write, such as one for prepared data; may be repeated"
    add("--writable", metavar="FOLDER", action="append", default=[], help=summary)
    parser.add_argument("--json", action="store_true", help="print the results as JSON")
    parser.add_argument("-m", dest="module", nargs=argparse.REMAINDER, help="run a module, with its arguments")
    parser.add_argument("script", nargs=argparse.REMAINDER, help="the script, with its arguments")


def run(arguments: argparse.Namespace) -> int:
    request = _request(arguments)
    is_all = (arguments.layouts or "").strip().lower() == "all"
    layouts = None if is_all else _count("--layouts", arguments.layouts, 3, least=1, other=", or all")
    runs = _count("--runs", arguments.runs, 3, least=1)
    timeout = parse_number(600 if arguments.trial_timeout is None else arguments.trial_timeout)
    if timeout is None or not timeout > 0:
        raise ConfigurationError(f"--trial-timeout {arguments.trial_timeout} is no time.", "Give seconds, above 0.")
    stopped_by: list[int] = []

    def stop(number: int) -> None:
        stopped_by.append(number)
        if len(stopped_by) == 1:  # A second one would cut the clean-up short.
            raise KeyboardInterrupt

    with writable_folders(request.writable) as made, TrialProgress() as progress:
        search = LayoutSearch(replace(request, made=made), layouts, runs, timeout, progress)
        with suppress(KeyboardInterrupt), signals.handling([signal.SIGINT, *signals.stop_signals()], stop):
            with suppress(KeyboardInterrupt):
                search.run()
            if stopped_by:
                wait_for_trials()
    tuning = search.tuning
    if arguments.json:
        print(json.dumps(report.as_json(tuning, request, is_complete=not stopped_by), indent=2))
    elif tuning.pick or stopped_by or len(tuning.results) > 1:
        print(report.as_text(tuning, request, is_complete=not stopped_by))
    sys.stdout.flush()
    closing = [f"warning: {text}" for text in unfinished_data(request.writable, tuning.results)]
    if not (tuning.pick or stopped_by):  # The script's own error is the last thing that it prints.
        closing.insert(len(closing) if tuning.results[0].status == "failed" else 0, report.failure(tuning))
    for text in closing:
        print(text, file=sys.stderr)
    return 128 + stopped_by[0] if stopped_by else 0 if tuning.pick else 1


def _request(arguments: argparse.Namespace) -> TrialRequest:
    words, is_module = [*(arguments.module or []), *arguments.script], arguments.module is not None
    if words[:1] == ["--"]:
        del words[0]
    if not words:
        raise ConfigurationError("There is nothing to tune.", "Give a script, or -m and a module, after the flags.")
    if not is_module and _STARTER.fullmatch(os.path.basename(words[0])):
        script = itertools.dropwhile(lambda word: word != "-m" and not word.endswith(".py"), words[1:])
        fix = f"Leave that word out, and end the command with: {shlex.join(script) or 'script.py'}"
        raise ConfigurationError(f"tune starts the script itself, but was given {words[0]!r} before it.", fix)
    UserScript(words[0], (), is_module).must_import_torch_itself()  # It refuses a script that is not there.
    writable = [os.path.expanduser(folder) for folder in arguments.writable]
    flags = given_flags(arguments)
    given = parse(flags).settings
    guessed = [name for name in ("accelerator", "devices", "num_nodes") if name not in given]
    allocated = allocation_flags(["accelerator-connector", *sys.argv[1:]])
    flags |= {name: value for name, value in allocated.items() if name in guessed}
    steps = _count("--steps", arguments.steps, _STEPS, least=FEWEST_STEPS)
    return TrialRequest(words, is_module, flags, steps, writable, guessed, seconds=0 if arguments.steps else _SECONDS)


def _count(flag: str, given: str | None, default: int, least: int, other: str = "") -> int:
    count = default if given is None else parse_int(given)
    if count is None or count < least:
        raise ConfigurationError(f"{flag} {given} cannot be used.", f"Give a whole number from {least} up{other}.")
    return count
