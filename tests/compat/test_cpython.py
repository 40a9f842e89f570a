"""The private names of the standard library that `_compat/cpython.py` and `_compat/sys.py` use."""

import pkgutil

import pytest

from tests.compat.names import unlisted_names
from tests.processes import python

NAMES = ["runpy._run_module_as_main", "subprocess._args_from_interpreter_flags", "sys._current_frames"]
NAMES += ["atexit._clear", "atexit._run_exitfuncs", "threading._register_atexit", "threading._shutdown"]


@pytest.mark.parametrize("name", NAMES)
def test_this_python_has(name):
    assert callable(pkgutil.resolve_name(name))


def test_every_private_name_is_listed():
    assert unlisted_names("cpython", NAMES, ours=["_function", "_globals"]) == unlisted_names("sys", NAMES) == []


def test_this_python_closes_sys_after_the_other_modules():
    code = (
        "import functools, os\n"
        "from accelerator_connector._compat.cpython import LateExitHandler\n"
        "LateExitHandler(functools.partial(os.write, 1, b'last'))\n"
        "os.unclosed = open(1, 'w', closefd=False)\n"
        "os.unclosed.write('first, ')"
    )
    assert python("-c", code).stdout == "first, last"
