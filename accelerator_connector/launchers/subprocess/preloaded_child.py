"""The subprocess launcher's first child, which imports torch, forks the others, and runs the script."""

import os
import re
import socket
import sys
import warnings
from importlib.machinery import PathFinder
from typing import Any

from ..process.lifetime import adopts_orphans
from ..process.state import this_process
from ..run.script import BEFORE_TORCH, UserScript
from ..supervisor.preload import preloading_is_wanted
from .command import starting_folder
from .forking import ForkRequest, fork_children

#: One word of the interpreter's options. Not among them: -c, -i and -x, which change how it runs the script.
_OPTIONS = re.compile(r"-(?=.)(?P<flags>[bBdEIOPqRsSuv]*)(?:(?P<with_value>[WXm])(?P<value>.*))?", re.DOTALL)
# This package is the parent's. No other module comes from the script's folders unless it is nowhere else.
_CODE = """import marshal, sys
own = sys.path[:]; sys.path[:] = filter(None, own); import typing
folder, path, children = marshal.load(open(int(sys.argv[1]), "rb", closefd=False))
sys.path += path; sys.path.insert(0, folder); import {package}; del sys.path[0]
from {module} import main; main(own, path, children)"""


def request_forks(command: list[str]) -> ForkRequest | None:
    """None where each child must be started with `command` itself."""
    script = _script_of(command[1:])
    is_off = not preloading_is_wanted() or any(name in sys.modules for name in BEFORE_TORCH)
    if is_off or script is None or not _is_main(script) or adopts_orphans() is None:
        return None
    code = _CODE.format(package=__name__.partition(".")[0], module=__name__).replace("\n", "; ")
    python = [command[0], *script.options, "-c", code]
    return ForkRequest([*python, *command[1:]], descriptor_at=len(python))


def _script_of(words: list[str]) -> UserScript | None:
    """What `python *words` runs, if that is a module or a source file."""
    at = 0
    while words[at:] and (option := _OPTIONS.fullmatch(words[at])):
        after = at + (2 if option["with_value"] and not option["value"] else 1)
        if option["with_value"] == "m":
            options = (*words[:at], *([f"-{option['flags']}"] if option["flags"] else []))
            return UserScript(option["value"] or words[at + 1], tuple(words[after:]), True, options)
        at = after
    if not words[at:] or words[at].startswith("-") or words[at].endswith(".pyc"):
        return None
    return UserScript(words[at], tuple(words[at + 1 :]), False, tuple(words[:at]))


def _is_main(script: UserScript) -> bool:
    """False for a program, such as a debugger, that runs another script and wants to see its imports."""
    main = sys.modules["__main__"]
    if script.is_module:
        return getattr(getattr(main, "__spec__", None), "name", None) in (script.target, f"{script.target}.__main__")
    path = os.path.join(starting_folder(), script.target)
    files = (os.path.realpath(path), os.path.realpath(os.path.join(path, "__main__.py")))
    return os.path.realpath(getattr(main, "__file__", None) or "") in files


def main(own_path: list[str], parents_path: list[str], children: list[dict[str, Any]]) -> None:
    parent_socket, words = socket.socket(fileno=int(sys.argv[1])), sys.argv[2:]
    parent_socket.set_inheritable(False)
    script, variables, searched = _script_of(words), dict(os.environ), set(sys.path)
    assert script
    is_preloaded = _preload_for(script, parents_path)
    child = children.pop(fork_children(parent_socket, len(children)))
    for other in children:
        os.close(other["ending_file"])
    if not is_preloaded:
        os.execve(sys.executable, [sys.executable, *words], variables | child["variables"])
    os.environ.update(child["variables"])
    this_process.script.attach_to_parent()
    sys.path[:] = [*own_path, *(entry for entry in sys.path if entry not in searched)]
    sys.orig_argv = [sys.executable, *words]
    script.run_as_main()


def _preload_for(script: UserScript, parents_path: list[str]) -> bool:
    """Whether this process now has the modules that the script would have imported, and is safe to fork."""
    this_process.script.attach_to_parent()  # It shows its stack if the import stalls.
    show, warnings.showwarning = warnings.showwarning, lambda *_: None  # The parent has shown those that are wanted.
    try:
        return script.preload() and not _any_module_is_shadowed(parents_path)
    except Exception:  # The script may prepare for the import. If not, it meets the error itself.
        return False
    finally:
        warnings.showwarning = show


def _any_module_is_shadowed(path: list[str]) -> bool:
    """Whether the script's `path` has another file for a module that is loaded."""
    for name, module in list(sys.modules.items()):
        loaded = None if "." in name else getattr(module, "__spec__", None)
        if loaded and loaded.has_location and loaded.name == name:
            found = PathFinder.find_spec(name, path)
            if found and found.origin and os.path.realpath(found.origin) != os.path.realpath(loaded.origin):
                return True
    return False
