"""The other ranks of `python train.py` are forks of one process. Rank 0, which Python started, is the reference."""

import json
import os
import signal
import sys
from pathlib import Path

import psutil
import pytest

from accelerator_connector import ConfigurationError
from accelerator_connector.launchers.subprocess import preloaded_child
from accelerator_connector.launchers.subprocess.preloaded_child import request_forks
from tests.launchers.support import last_lines
from tests.processes import ROOT, python

PROBE = """
import sys
preloaded = "torch._dynamo" in sys.modules
import atexit, gc, json, multiprocessing, os, random, signal, threading
rank = os.environ.get("RANK", "0")
seen = {
    "globals": sorted(globals()), "file": __file__, "spec": __spec__ and __spec__.name,
    "is main": [vars(sys.modules[name]) is globals() for name in ("__main__", "__mp_main__")],
    "argv": sys.argv, "orig_argv": sys.orig_argv, "path": [*filter(os.path.isdir, sys.path[:8])], "folder": os.getcwd(),
    "options": [str(sys.flags), sys.warnoptions, sys._xoptions, sys.stdout.write_through],
    "threads": threading.active_count(), "collects": gc.isenabled(),
    "handlers": [str(signal.getsignal(number)) for number in (2, 10, 13, 15, 17)],
}
os.environ["SET_BY_THE_SCRIPT"] = rank
import numpy, torch
own = {"preloaded": preloaded, "pid": os.getpid(), "parent": os.getppid(), "input": sys.stdin.read()}
own["random"] = [random.random(), numpy.random.rand(), torch.rand(1).item()]
os.chdir("pkg")

from tests.helpers import *
from accelerator_connector.launchers.process.lifetime import adopts_orphans
for _ in range(2):
    model = Regression()
    trainer = quiet_trainer(strategy="ddp", devices=3)
    trainer.fit(model, loader())
    assert_same_weights(model, train_plainly(Regression(), loader(batch_size=12)))
assert str(trainer.global_rank) == os.environ["SET_BY_THE_SCRIPT"] and not adopts_orphans()
atexit.register(lambda: json.dump([seen, own], open(f"rank{rank}", "w")))
"""

# Starts the children as a first fit does, but with no torch in the parent, and with no job for them to join.
LIGHT = """
import os, sys, time
preloaded = "torch._dynamo" in sys.modules
from pathlib import Path
from accelerator_connector import resolve
from accelerator_connector.launchers.process.state import this_process
from accelerator_connector.launchers.subprocess import children, command, preloaded_child

if (rank := os.environ.get("RANK")) is None:
    plan, words = resolve(strategy="ddp", devices=3, accelerator="cpu"), command.command_words()
    script = this_process.script
    script.children = children.ChildRanks(plan, script.journal.fileno(), words, preloaded_child.request_forks(words))
    Path("started").touch()
else:
    this_process.script.attach_to_parent()
    Path(f"draft{rank}").write_text(f"{preloaded} {os.getppid()}")
    os.rename(f"draft{rank}", f"rank{rank}")
"""


@pytest.fixture
def _as_a_script(monkeypatch):
    monkeypatch.setattr(preloaded_child, "_is_main", lambda script: True)
    monkeypatch.delitem(sys.modules, "coverage", raising=False)


def both_have_started():
    return Path("rank1").exists() and Path("rank2").exists()


@pytest.mark.parametrize(
    "command",
    [
        "-u -W ignore::ResourceWarning -Xutf8 pkg/train.py",
        pytest.param("-sum pkg.train", marks=pytest.mark.slow),
    ],
)
def test_forked_ranks_see_what_python_shows_rank_0_and_train_twice(command):
    Path("pkg").mkdir()
    Path("pkg/train.py").write_text(PROBE)
    Path("input").write_text("typed")
    with open("input") as typed:
        python(*command.split(), "two words", "-m", "", stdin=typed)
    seen, own = zip(*(json.loads(Path(f"pkg/rank{rank}").read_text()) for rank in range(3)), strict=True)
    assert seen[1] == seen[2] == seen[0]
    assert [(one["preloaded"], one["input"]) for one in own] == [(False, "typed"), (True, ""), (True, "")]
    assert own[1]["parent"] == own[2]["parent"] == own[0]["pid"]
    assert len({number for one in own for number in one["random"]}) == 9


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux preloads")
@pytest.mark.parametrize(
    ("words", "options"),
    [
        ("train.py -c x", ""),
        ("-OO -W error -X dev -I train.py", "-OO -W error -X dev -I"),
        ("-uWignore::ImportWarning -mpkg.train -i", "-uWignore::ImportWarning"),
        ("-B -um pkg", "-B -u"),
        *((words, None) for words in ("-c pass", "-uc pass", "-i train.py", "-x train.py", "-", "train.pyc", "")),
    ],
)
def test_the_first_child_has_the_interpreters_options_or_the_command_is_repeated(words, options, _as_a_script):
    request = request_forks(["python", *words.split()])
    assert options == (request and " ".join(request.command[1 : request.command.index("-c")]))


def test_the_switch_is_read_as_people_type_it(monkeypatch, _as_a_script):
    for value, preloads in {"1": False, " True ": False, "0": True, "": True}.items():
        monkeypatch.setenv("ACCELERATOR_CONNECTOR_NO_PRELOAD", value)
        assert bool(request_forks(["python", "train.py"])) == (preloads and sys.platform == "linux")
    monkeypatch.setenv("ACCELERATOR_CONNECTOR_NO_PRELOAD", "maybe")
    with pytest.raises(ConfigurationError, match="NO_PRELOAD='maybe' is not 1 or 0"):
        request_forks(["python", "train.py"])


def test_a_library_that_must_come_before_torch_is_noticed_wherever_it_was_imported(monkeypatch, _as_a_script):
    monkeypatch.setitem(sys.modules, "isaacgym", sys)
    assert request_forks(["python", "train.py"]) is None


@pytest.mark.slow
@pytest.mark.parametrize(
    ("path", "text", "preloaded"),
    [
        ("test.py", "", True),  # The standard library has one too, but nothing imports it.
        ("timeit.py", "open('imported', 'w')", False),
        ("train.py", LIGHT + "os.environ['TORCH_LOGS'] = ''", False),
        (
            "hooks/sitecustomize.py",
            "import threading as t; t.Thread(target=t.Event().wait, daemon=True).start()",
            False,
        ),
        ("hooks/sitecustomize.py", "import sys; sys.modules['torch'] = None", False),
        ("train.py", f"import logging.config; logging.config.dictConfig({{'version': 1}}){LIGHT}", False),
        ("train.py", f"{LIGHT}import logging.config; logging.config.dictConfig({{'version': 1}})", True),
        ("train.py", f"import sys; sys.path.insert(0, 'vendor'); import timeit; del sys.path[0]{LIGHT}", False),
    ],
    ids=[
        "unused name",
        "shadowed module",
        "torch's variable",
        "thread",
        "failing import",
        "early logging",
        "late logging",
        "vendored",
    ],
)
def test_ranks_are_new_interpreters_where_a_fork_would_differ(path, text, preloaded, monkeypatch):
    Path("hooks").mkdir()
    Path("vendor").mkdir()
    Path("vendor/timeit.py").touch()
    Path("train.py").write_text(LIGHT)
    Path(path).write_text(text)
    monkeypatch.setenv("PYTHONPATH", os.path.abspath("hooks"), prepend=os.pathsep)
    assert python("train.py").stderr == ""
    assert Path("rank1").read_text() == Path("rank2").read_text() and not Path("imported").exists()
    assert Path("rank1").read_text().split()[0] == str(preloaded)


@pytest.mark.slow
@pytest.mark.parametrize("command", ["train.py", "-m accelerator_connector run --devices 2 train.py"])
def test_a_forked_script_is_the_main_module_for_dill_and_its_files_are_closed(command):
    Path("train.py").write_text(
        """
import os, typing, dill
from tests.helpers import *
class Settings:
    def log(self): ...
cached = typing.Optional[Settings]  # It keeps the script's globals in a cycle that a fork never collects.
out = open("out" + os.environ.get("RANK", "0"), "w")
quiet_trainer(strategy="ddp", devices=2).fit(Regression(), loader())
class Farewell:
    def __del__(self):
        out.write(os.sep)
farewell = Farewell()
out.write(str(dill.loads(dill.dumps(lambda: Settings))() is Settings))
"""
    )
    python(*command.split(), env={"PYTHONPATH": str(ROOT)})
    assert Path("out0").read_text().startswith("True") and Path("out1").read_text() == "True/"


@pytest.mark.parametrize("runner", ["runner.py", "-m runner"])
def test_a_program_that_runs_the_script_starts_before_torch_in_every_rank(runner):
    Path("train.py").write_text(LIGHT)
    Path("runner.py").write_text("import runpy, sys\nrunpy.run_path(sys.argv[1], run_name='__main__')")
    python(*runner.split(), "train.py")
    assert [Path(f"rank{rank}").read_text().split()[0] for rank in (1, 2)] == ["False"] * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status", "message"),
    [
        ("sys.exit(3)", 3, "rank 2 exited with status 3"),
        ("1 / 0", 1, "rank 2 failed with ZeroDivisionError: division by zero"),
        ("os.kill(os.getpid(), 9)", 137, "rank 2 was killed by SIGKILL"),
    ],
)
def test_a_fork_that_fails_is_named_and_ends_the_others(ending, status, message, start):
    Path("train.py").write_text(f"{LIGHT}    {ending} if rank == '2' else time.sleep(600)")
    job = start(["train.py"])
    assert job.wait() == status and last_lines(job.output, 1).endswith(message), job.output
    assert "preloaded_child" not in job.output
    job.assert_nothing_is_left()


@pytest.mark.slow
@pytest.mark.parametrize(("victim", "when"), [(0, "importing"), (1, "importing"), (0, "running"), (1, "running")])
def test_a_killed_rank_leaves_no_process(victim, when, start):
    Path("train.py").write_text(f"{LIGHT}    time.sleep(600)")
    job = start(["train.py"])
    job.wait_for(both_have_started if when == "running" else Path("started").exists)
    ranks = [job.pid, *sorted(child.pid for child in psutil.Process(job.pid).children())]
    assert len(ranks) == len(job.processes()) == 3 or when == "importing"
    os.kill(ranks[victim], signal.SIGKILL)
    assert job.wait() == (137 if victim else -signal.SIGKILL)
    assert not victim or last_lines(job.output, 1).endswith("rank 1 was killed by SIGKILL")
    job.assert_nothing_is_left()


@pytest.mark.slow
def test_importing_torch_reads_no_variable_that_differs_between_ranks():
    code = """
import os
import accelerator_connector.launchers.process.threads  # It only asks whether RANK is set.
from accelerator_connector.launchers.supervisor.preload import preload
read, look_up = set(), type(os.environ).__getitem__
type(os.environ).__getitem__ = lambda self, name: read.add(name) or look_up(self, name)
preload()
print(*read)
"""
    read = set(python("-c", code).stdout.split())
    assert "TORCH_LOGS" in read and not read & {"RANK", "LOCAL_RANK", "ROLE_RANK"}
