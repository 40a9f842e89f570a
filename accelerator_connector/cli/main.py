"""The command's entry point: runs the subcommand, and prints a refusal without a traceback."""

import argparse
import os
import sys
from collections.abc import Sequence
from importlib import import_module

from ..errors import ConfigurationError
from . import REFUSED

# Each module has `add_arguments(parser)` and `run(arguments) -> exit status`.
COMMANDS = {
    "explain": "print the plan for some flags, and why it was chosen",
    "table": "print the decision tables",
    "run": "start a script's ranks on this node",
    "tune": "time a script under the best few layouts, and print the flags to use",
    "doctor": "check that a job started this way could train",
    "checkpoint": "show or export a checkpoint",
}


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    parser = argparse.ArgumentParser(prog="accelerator-connector", allow_abbrev=False)
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, summary in COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        # Only the command that was asked for is imported: `explain` must stay quick.
        if words[:1] == [name]:
            import_module(f".{name}", __package__).add_arguments(command)
    try:
        arguments = parser.parse_args(words)
        status: int = import_module(f".{arguments.command}", __package__).run(arguments)
        if sys.stdout:
            sys.stdout.flush()
    except ConfigurationError as refusal:
        print(f"error: {refusal}", file=sys.stderr)
        return REFUSED
    except BrokenPipeError:
        # A reader such as `head` left. Python would complain again when it flushes at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    if argv is None and arguments.command == "run":
        os._exit(status)  # Only the supervisor gets here. It has run no user code, and unloading torch takes 0.3 s.
    return status
