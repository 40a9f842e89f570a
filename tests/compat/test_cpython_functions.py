from tests.processes import python

CODE = """
import os, pathlib, posix, tarfile
from accelerator_connector._compat.cpython_functions import replace_everywhere

made = []
replace_everywhere({id(os.mkdir): lambda path, mode=0: made.append(str(path)), id(open): made.append})
pathlib.Path("folder").mkdir()
tarfile.bltn_open("file")
assert made == ["folder", "file"] and posix.mkdir is not os.mkdir
"""


def test_modules_that_kept_a_function_call_its_replacement():
    assert python("-c", CODE, check=False).returncode == 0
