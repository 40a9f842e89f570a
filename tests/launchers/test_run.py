"""A script under `accelerator-connector run`, held against the same script under `python`."""

import json
import os
import signal
import zipfile
from pathlib import Path

import pytest

from tests.launchers.jobs import run_words
from tests.launchers.support import last_lines
from tests.processes import python, run

# What a script can see of how it was started, and all the ways in which it may leave work for the exit.
PROBE = """
import atexit, json, os, sys, threading, time

log = open(f"log{os.environ.get('RANK', '')}", "a", buffering=1)
main = sys.modules["__main__"]
seen = {
    "name": __name__, "file": __file__, "package": __package__, "spec": __spec__ and __spec__.name,
    "is main": vars(main) is globals(), "globals": sorted(globals()), "loader": type(__loader__).__name__,
    "argv": sys.argv, "orig_argv": sys.orig_argv[1:], "path": sys.path[0], "folder": os.getcwd(),
    "main thread": threading.current_thread() is threading.main_thread(), "threads": threading.active_count(),
    "collects": __import__("gc").isenabled(),
    "handlers": [str(__import__("signal").getsignal(number)) for number in (10, 13, 15, 17)],
}
print(json.dumps(seen), file=log)

class Finalised:
    def __del__(self, descriptor=os.dup(log.fileno()), write=os.write):
        write(descriptor, b"finalised\\n")

kept = Finalised()
atexit.register(print, "exit handler", file=log)
threading.Thread(target=lambda: (time.sleep(0.05), print("thread", file=log))).start()
os.never_closed = open(log.name + ".unclosed", "w")
os.never_closed.write("written")
sys.stdout.write("no line end;")
"""

TORCH_PROBE = """
import json, os, sys
preloaded = "torch" in sys.modules
import numpy, random, torch
seen = {"preloaded": preloaded, "threads": torch.get_num_threads(), "cuda": torch.cuda.is_initialized()}
seen["nvml"] = os.environ.get("PYTORCH_NVML_BASED_CUDA_CHECK")
seen["random"] = [random.random(), numpy.random.rand(), torch.rand(1).item()]
with open(f"seen{os.environ.get('RANK', '')}", "w") as file:
    json.dump(seen, file)
"""


@pytest.mark.parametrize(
    ("preloading", "program"),
    [("", program) for program in ("sub/probe.py", "-m sub.probe", "-m sub", "sub", "probe.zip")]
    + [("--no-preload", "sub/probe.py"), ("--no-preload", "-m sub.probe")],
)
def test_a_program_sees_what_python_shows_it_and_ends_the_same_way(program, preloading, start):
    Path("sub").mkdir()
    for path in ("sub/probe.py", "sub/__main__.py"):
        Path(path).write_text(PROBE)
    with zipfile.ZipFile("probe.zip", "w") as archive:
        archive.writestr("__main__.py", PROBE)
    words = [*program.split(), "--devices", "7", "-m", "two words", "--", ""]
    assert python(*words).stdout == "no line end;"
    wanted = Path("log").read_text()
    assert wanted.endswith("thread\nexit handler\nfinalised\n")

    job = start(run_words("--devices", "2", *preloading.split(), *words))
    assert (job.wait(), job.output) == (0, "no line end;" * 2)
    for rank in range(2):
        assert Path(f"log{rank}").read_text() == wanted
        assert Path(f"log{rank}.unclosed").read_text() == "written"


@pytest.mark.parametrize(
    "code",
    [
        "import sys; sys.exit()",
        "import sys; sys.exit(3)",
        "import sys; sys.exit('no data')",
        "import os; os._exit(7)",
        "def f():\n    1 / 0\nf()",
        "def f(:",
        "raise KeyboardInterrupt",
        "import os; os.kill(os.getpid(), 9)",
        "\ufeffprint('é')\r\nraise SystemExit(256 + 4)\r\n",
    ],
)
def test_the_exit_status_and_the_output_are_pythons(code, start):
    Path("script.py").write_bytes(code.encode())
    wanted = python("script.py", check=False)
    job = start(run_words("--devices=1", "script.py"))
    assert job.wait() == (wanted.returncode if wanted.returncode >= 0 else 128 - wanted.returncode)
    own = [line for line in job.output.splitlines() if not line.startswith("accelerator-connector: ")]
    assert own == (wanted.stdout + wanted.stderr).splitlines()


def test_a_modules_traceback_is_pythons(start):
    Path("script.py").write_text("1 / 0")
    job = start(run_words("--devices=1", "-m", "script"))
    assert job.wait() == 1 and job.output.startswith(python("-m", "script", check=False).stderr)


def test_a_rank_that_exits_with_a_status_ends_the_others(start):
    Path("script.py").write_text("import os, time\nexit(5) if os.environ['RANK'] == '1' else time.sleep(600)")
    job = start(run_words("--devices=2", "script.py"))
    assert job.wait() == 5 and last_lines(job.output, 1).endswith("rank 1 exited with status 5")
    job.assert_nothing_is_left()


def test_a_stop_signal_reaches_a_script_that_has_no_trainer(start):
    Path("script.py").write_text("import os, time\nopen('up' + os.environ['RANK'], 'w')\ntime.sleep(600)")
    job = start(run_words("--devices=2", "script.py"))
    job.wait_for(lambda: Path("up0").exists() and Path("up1").exists())
    os.kill(job.pid, signal.SIGTERM)
    assert job.wait() == 128 + signal.SIGTERM
    job.assert_nothing_is_left()


def test_a_script_can_use_multiprocessing(start):
    Path("script.py").write_text(
        "import multiprocessing\n"
        "class Square(int): pass\n"
        "def square(x): return Square(x * x)\n"
        "if __name__ == '__main__':\n"
        "    for method in ('fork', 'spawn'):\n"
        "        with multiprocessing.get_context(method).Pool(1) as pool: print(pool.map(square, [2, 3]))\n"
    )
    job = start(run_words("--devices=1", "script.py"))
    assert (job.wait(), job.output) == (0, "[4, 9]\n" * 2)


@pytest.mark.parametrize(
    ("words", "refusal"),
    [
        (["--devices=2"], "There is nothing to run"),
        (["--devices=2", "absent.py"], "There is no script 'absent.py'"),
        (["--devices=0", __file__], "devices=0"),
        (["--devices=2", "--num-nodes=2", "--node-rank=1", __file__], "needs the address of node 0"),
    ],
)
def test_a_bad_command_is_refused_before_any_rank_starts(words, refusal):
    result = run(*run_words(*words), check=False)
    assert result.returncode == 2 and refusal in result.stderr and "Traceback" not in result.stderr


def test_the_launchers_flags_reach_the_scripts_trainer(start):
    Path("script.py").write_text(
        "from accelerator_connector import Trainer\n"
        "trainer = Trainer(strategy='ddp_spawn', devices=5, accelerator='cpu')\n"
        "trainer.print(trainer.world_size, trainer.plan.launcher, trainer.precision)\n"
    )
    job = start(run_words("--devices=2", "--precision=bf16-mixed", "script.py"))
    assert (job.wait(), job.output) == (0, "2 external bf16-mixed\n")


@pytest.mark.parametrize(
    ("flags", "variables", "first_line"),
    [
        (["--no-preload"], {}, ""),
        ([], {"ACCELERATOR_CONNECTOR_NO_PRELOAD": " True"}, ""),
        ([], {}, "os.environ['OMP_NUM_THREADS'] = '1'"),
        ([], {}, "if not sys.argv: import isaacgym"),
    ],
)
def test_preloading_is_off_by_a_switch_and_for_a_script_that_prepares_for_torch(flags, variables, first_line, start):
    Path("script.py").write_text(f"import os, sys\n{first_line}\nprint('torch' in sys.modules)")
    job = start(run_words("--devices=1", *flags, "script.py"), **variables)
    assert (job.wait(), job.output) == (0, "False\n")


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "chosen"), [(1, None), (2, None), (2, "2")])
def test_preloaded_ranks_have_their_own_threads_and_random_numbers_and_no_cuda(devices, chosen, monkeypatch):
    monkeypatch.delenv("PYTORCH_NVML_BASED_CUDA_CHECK", raising=False)  # importing Lightning sets it
    monkeypatch.delenv("MKL_NUM_THREADS")
    monkeypatch.setenv("OMP_NUM_THREADS", chosen) if chosen else monkeypatch.delenv("OMP_NUM_THREADS")
    Path("script.py").write_text(TORCH_PROBE)
    run(*run_words(f"--devices={devices}", "script.py"))
    ranks = [json.loads(Path(f"seen{rank}").read_text()) for rank in range(devices)]
    numbers = [number for seen in ranks for number in seen.pop("random")]
    assert len(set(numbers)) == 3 * devices
    threads = ranks[0]["threads"]
    assert ranks == [{"preloaded": True, "threads": threads, "cuda": False, "nvml": None}] * devices
    if devices == 1:
        assert threads == int(python("-c", "import torch; print(torch.get_num_threads())").stdout)
    else:
        cpus = len(os.sched_getaffinity(0))
        assert threads == min(2, cpus) if chosen else threads <= max(1, cpus // 2)


def test_ranks_are_not_forked_from_a_process_in_which_cuda_has_started(start):
    # There may be no GPU, so a stand-in says that importing torch started it.
    Path("script.py").write_text("import sys\nprint('torch' in sys.modules)")
    Path("starter.py").write_text(
        "import torch\nfrom accelerator_connector.cli.main import main\n"
        "torch.cuda.is_initialized = lambda: True\nraise SystemExit(main(['run', '--devices=1', 'script.py']))"
    )
    job = start(["starter.py"])
    assert (job.wait(), job.output) == (0, "False\n")


@pytest.mark.cuda
def test_a_preloaded_rank_can_start_cuda():
    Path("script.py").write_text(
        "import sys\nprint('torch' in sys.modules)\nimport torch\nprint(torch.ones(2, device='cuda').sum().item())"
    )
    assert run(*run_words("--accelerator=cuda", "--devices=1", "script.py")).stdout == "True\n2.0\n"
