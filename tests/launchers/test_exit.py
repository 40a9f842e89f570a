"""What a rank leaves unfinished at its exit is finished as plain `python` would, and its group is closed in order."""

import atexit
import gc
import gzip
import importlib
import os
import weakref
import zipfile
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

from accelerator_connector import Runtime, launch, resolve
from accelerator_connector.launchers import start as launchers
from accelerator_connector.launchers.process import state
from tests.launchers.jobs import run_words
from tests.launchers.support import forks, run, total
from tests.processes import python

pytestmark = pytest.mark.slow

SCRIPT = """
import atexit, csv, gc, gzip, os, sys, threading, time, zipfile
from pathlib import Path
from accelerator_connector import launch
from tests.helpers import Regression, loader, quiet_trainer

def unclosed_files(path):
    text, packed = open(f"{path}.txt", "w"), gzip.open(f"{path}.gz", "wt")
    archive, table = zipfile.ZipFile(f"{path}.zip", "w"), csv.writer(open(f"{path}.csv", "w"))
    text.write("written"), packed.write("written"), archive.writestr("entry", "written"), table.writerow(["written"])
    return [text, packed, archive, table]

def write_after_the_main_thread(path):
    threading.main_thread().join()
    time.sleep(0.1)
    path.write_text("written")

class Untidy(Regression):
    def on_fit_start(self):
        global files
        folder = Path(f"{sys.argv[1]}{self.trainer.global_rank}").absolute()
        folder.mkdir()
        self.files, cycle = unclosed_files(folder / "object"), [unclosed_files(folder / "cycle")]
        cycle.append(cycle)
        gc.collect()  # Python closes the layers of a file in a cycle in the right order only once it has seen them.
        files = unclosed_files(folder / "global")
        atexit.register((folder / "exit handler.txt").write_text, "written")
        threading.Thread(target=write_after_the_main_thread, args=[folder / "thread.txt"]).start()

def main(**flags):
    quiet_trainer(**flags).fit(Untidy(), loader())

if sys.argv[1] == "launch":
    launch(main, devices=2)
else:
    strategies = {"subprocess": "ddp", "spawn": "ddp_spawn", "fork": "ddp_fork"}
    main(**{"strategy": strategies[sys.argv[1]], "devices": 2} if sys.argv[1] in strategies else {})
"""
READERS = {
    ".txt": Path.read_bytes,
    ".csv": lambda path: path.read_bytes().strip(),
    ".gz": lambda path: gzip.decompress(path.read_bytes()),
    ".zip": lambda path: zipfile.ZipFile(path).read("entry"),
}


def intact_files(folder):
    def is_intact(path):
        try:
            return READERS[path.suffix](path) == b"written"
        except (EOFError, zipfile.BadZipFile):
            return False

    return {path.name for path in Path(folder).iterdir() if is_intact(path)}


@pytest.fixture(scope="module")
def intact_under_python():
    Path("script.py").write_text(SCRIPT)
    python("script.py", "python")
    intact = intact_files("python0")
    held = {holder + suffix for holder in ("global", "object", "cycle") for suffix in READERS}
    assert intact == {*held, "exit handler.txt", "thread.txt"}
    return intact


@pytest.mark.parametrize(
    "launcher",
    ["run", "fork", "launch", "spawn", "subprocess"],
)
def test_a_rank_finishes_what_python_would(launcher, intact_under_python):
    Path("script.py").write_text(SCRIPT)
    result = python(*(run_words("--devices=2") if launcher == "run" else []), "script.py", launcher)
    assert "Traceback" not in result.stderr
    for rank in range(2):
        assert intact_under_python - intact_files(f"{launcher}{rank}") == set()


SLOW_CHILD = """
import os, sys, time
from accelerator_connector import Runtime

class Slow:
    def __del__(self, sleep=time.sleep, mkdir=os.mkdir):
        sleep(5)
        mkdir("finalised")

runtime = Runtime(accelerator="cpu", devices=2, strategy="ddp")
runtime.launch()
if runtime.global_rank == 1:
    slow = Slow()
    sys.exit(3)
"""


def test_the_subprocess_launchers_parent_outlives_its_children_and_takes_their_status():
    Path("script.py").write_text(SLOW_CHILD)
    result = python("script.py", check=False)
    assert result.returncode == 3 and result.stderr.endswith("accelerator-connector: rank 1 exited with status 3\n")
    assert Path("finalised").exists()


def test_a_forked_rank_closes_its_own_files_and_finalises_nothing_of_the_callers():
    class Holder:
        def __del__(self):
            Path(f"finalised in {os.getpid()}").touch()

    def work(job):
        model.log = gzip.open(f"{job.plan.global_rank}.gz", "wt")  # noqa: SIM115
        model.log.write("written")

    model, garbage = Holder(), Holder()
    model.kept, garbage.cycle = Holder(), garbage
    del garbage
    atexit.register(handler := lambda: Path(f"finalised by a handler in {os.getpid()}").touch())
    run(work, holders=[model])
    atexit.unregister(handler)
    assert [gzip.decompress(Path(f"{rank}.gz").read_bytes()) for rank in range(2)] == [b"written"] * 2
    assert {path.name for path in Path().glob("finalised*")} <= {f"finalised in {os.getpid()}"}
    model = None
    gc.collect()  # While the scratch folder is the current one.


SLOW_GLOO_THREADS = """
import os, pathlib, torch
from accelerator_connector import Runtime

runtime = Runtime(accelerator="cpu")
runtime.barrier()
group = torch.distributed.group.WORLD  # keeps the group's threads until Python exits
for _ in range(20):
    runtime.barrier()
cores = sorted(os.sched_getaffinity(0))
for task in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(task.name), {cores[runtime.global_rank % len(cores)]})
    if "gloo_runloop" in (task / "comm").read_text():
        os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
torch.distributed.all_reduce(torch.ones(3))
"""


@pytest.mark.parametrize("users_group", ["", "torch.distributed.init_process_group('gloo')\n"])
def test_a_gloo_thread_that_runs_late_does_not_abort_the_exit(start, users_group):
    Path("script.py").write_text(SLOW_GLOO_THREADS.replace("runtime = ", f"{users_group}runtime = "))
    for _ in range(3):
        job = start(run_words("--devices=2", "script.py"))
        assert job.wait() == 0 and "terminate" not in job.output, job.output


NATIVE_EXIT = """
import ctypes, os, sys
libc, rank = ctypes.CDLL(None), os.environ["RANK"]
libc.fopen.restype = libc.strdup.restype = ctypes.c_void_p
libc.fputs(b"buffered", ctypes.c_void_p(libc.fopen(f"stream {rank}".encode(), b"w")))
libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(b"echo ran > handler")), None)
sys.exit(3)
"""


def test_a_preloaded_rank_keeps_its_status_its_c_streams_and_its_native_exit_handlers(start):
    Path("script.py").write_text(NATIVE_EXIT)
    assert start(run_words("--devices=1", "script.py")).wait() == 3
    assert [Path(name).read_text() for name in ("stream 0", "handler")] == ["buffered", "ran\n"]


OPENED_BEFORE = """
from tests.helpers import Regression, loader, quiet_trainer

class Noting(Regression):
    def on_fit_start(self):
        for file in (log, self.notes, self.layers.notes):
            file.write(f"rank {self.global_rank}\\n")

model = Noting()
log, model.notes, model.layers.notes = files = [open(name, "w") for name in ("global", "model", "layer")]
[file.write("before\\n") for file in files]
quiet_trainer(strategy="ddp_fork", devices=2).fit(model, loader())
[file.write("after\\n") for file in files]
"""


OPENED_IN_THE_RANK = """
import functools, pathlib
from tests import helpers

files = {}

@functools.cache
def cached(rank):
    return pathlib.Path(f"cached {rank}").open("w")

class Noting(helpers.Regression):
    def on_fit_start(self):
        rank = self.global_rank
        files[rank], helpers.log = open(f"dict {rank}", "w"), open(f"module {rank}", "w")
        for file in (files[rank], helpers.log, cached(rank)):
            file.write("written")

helpers.quiet_trainer(strategy="ddp_fork", devices=2).fit(Noting(), helpers.loader())
"""


def test_a_forked_rank_flushes_the_files_that_it_opened_whatever_holds_them():
    Path("script.py").write_text(OPENED_IN_THE_RANK)
    python("script.py")
    names = [f"{holder} {rank}" for holder in ("dict", "module", "cached") for rank in (0, 1)]
    assert [Path(name).read_text() for name in names] == ["written"] * 6


def test_forked_ranks_writes_to_a_file_of_the_callers_arrive_once():
    Path("script.py").write_text(OPENED_BEFORE)
    python("script.py")
    for name in ("global", "model", "layer"):
        first, *ranks, last = Path(name).read_text().splitlines()
        assert (first, sorted(ranks), last) == ("before", ["rank 0", "rank 1"], "after")


def test_a_collection_never_destroys_the_group():
    def main():
        importlib.import_module("torch._dynamo")  # Imported later, it would keep the group in default arguments.
        job = launchers.join(resolve(accelerator="cpu"))
        with job.watch():
            state.this_process.group.open(job.plan, job.store, "gloo", timedelta(seconds=60))
        group = weakref.ref(dist.group.WORLD)
        cycle = [torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))]
        cycle.append(cycle)
        state.this_process.group.close()
        del cycle
        gc.collect()
        assert not dist.is_initialized() and group() is not None
        state.this_process.group.close()
        assert group() is None

    assert forks(main, [{}]) == [(0, "")]


def test_exit_handlers_run_first_and_then_engines_are_released_and_then_the_group():
    def work():
        def log(event):
            with open(f"events{os.environ['RANK']}", "a") as events:
                print(event, file=events)

        class Engine:
            def release(self):
                log(f"engine, with a group: {dist.is_initialized()}")

        atexit.register(lambda: log(f"handler, with {total(1):.0f} ranks"))
        job = launchers.join(resolve())
        state.this_process.group.open(job.plan, job.store, "gloo", timedelta(seconds=60))
        os.engine, os.watcher = Engine(), weakref.ref(dist.group.WORLD, lambda _: log("group"))
        job.release_at_exit(os.engine.release)

    launch(work, devices=2)
    for rank in range(2):
        events = Path(f"events{rank}").read_text().splitlines()
        assert events == ["handler, with 2 ranks", "engine, with a group: True", "group"]


def test_a_loop_that_ends_with_a_collective_always_exits():
    def work():
        runtime = Runtime(strategy="ddp", accelerator="cpu")
        model = torch.nn.Linear(8, 8)
        model, _ = runtime.setup(model, torch.optim.SGD(model.parameters(), lr=1))
        runtime.all_gather(model(torch.randn(2, 8)))

    for _ in range(20):  # Whether a thread of gloo's still needs the GIL at exit is a race.
        launch(work, devices=2)
