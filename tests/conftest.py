import contextlib
import gc
import os
import sys
from importlib.util import find_spec

import pytest

from tests.processes import ROOT, STARTUP

# Set before torch loads, here and in every process that a test starts.
os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "1"
if "torch" in sys.modules:  # The simulated GPUs load it earlier, and spawned ranks take their caller's count.
    sys.modules["torch"].set_num_threads(1)
# Without these, torch_xla asks a cloud metadata address whether it runs on a TPU.
os.environ["PJRT_DEVICE"] = "CPU"
os.environ["TPU_SKIP_MDS_QUERY"] = "1"
os.environ["PATH"] = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
# gloo's thread spins on a lock of the thread that woke it. Under this policy, which children inherit, it does not take
# that thread's core. On a busy machine that halves the cost of a collective.
with contextlib.suppress(AttributeError, OSError):
    os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))

#: What Python itself does at exit is their subject, so their processes start without `STARTUP`.
ABOUT_EXIT = [ROOT / "tests" / name for name in ("launchers/test_exit.py", "compat/test_cpython.py")]


def pytest_addoption(parser):
    parser.addoption("--fail-on-skip", action="store_true", help="a skip is a failure, except for want of a GPU")


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imported libraries stay to the end, so the garbage collector is spared its passes over them."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


def pytest_runtest_setup(item):
    for marker in item.iter_markers("backend"):
        if find_spec(marker.args[0]) is None:
            pytest.skip(f"{marker.args[0]} is not installed; `make test-backends` installs it")
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("no GPU here")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    """Around the test's fixtures too, since those of a module may spawn the ranks."""
    libraries = {marker.args[0] for marker in item.iter_markers("preload")}
    if not item.get_closest_marker("cuda"):  # DeepSpeed picks its kind of device as it loads.
        libraries |= {marker.args[0] for marker in item.iter_markers("backend")} & {"deepspeed"}
    if not libraries:
        return (yield)
    from tests.fork_servers import preloading

    with preloading(libraries):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    may_skip = item.get_closest_marker("cuda") and "SIMULATED_CUDA_LIBRARY" not in os.environ
    if report.skipped and item.config.getoption("--fail-on-skip") and not may_skip:
        report.outcome = "failed"
        report.longrepr = f"skipped, which --fail-on-skip forbids: {report.longrepr[-1]}"
    return report


@pytest.fixture(autouse=True, scope="module")
def _keep_module_fixtures_out_of_the_checkout(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("module"))
        yield


@pytest.fixture(autouse=True, scope="module")
def _start_python_quickly(request):
    with pytest.MonkeyPatch.context() as patch:
        if request.path not in ABOUT_EXIT:  # It comes last, since the simulated GPUs have a sitecustomize of their own.
            patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(STARTUP)])))
        yield


@pytest.fixture(autouse=True)
def _work_in_a_scratch_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
