"""`accelerator-connector tune` on real ranks."""

import json
import os
import re
import shutil
import signal
import sys
from pathlib import Path

import psutil
import pytest

from tests.cluster.hosts import wait_until
from tests.processes import python, run, started
from tests.tuning import scripts
from tests.tuning.folders import contents

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]
COMMAND = [sys.executable, "-m", "accelerator_connector", "tune", "--json", "--writable", "marks"]


@pytest.fixture(autouse=True)
def leaves_nothing(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(temporary := tmp_path_factory.mktemp("t")))
    yield
    assert [path.name for path in temporary.glob("tune-*")] == []
    others = [one for one in psutil.process_iter(["cwd"]) if one.info["cwd"] == os.getcwd() and one.pid != os.getpid()]
    assert [one.cmdline() for one in others] == []


def tune(*words, status=0, runs=1):
    """The report, and what the script marked. No other file may have changed."""
    os.mkdir("marks")
    Path("marks/seen").touch()
    before = contents()
    result = run(*COMMAND, f"--runs={runs}", *words[:-1], scripts.__file__, words[-1], timeout=300, check=False)
    assert result.returncode == status, result.stderr
    assert contents() | {"marks/seen": None} == before | {"marks/seen": None}
    return result.stdout and json.loads(result.stdout), Path("marks/seen").read_text().splitlines(), result.stderr


def test_a_finished_fit_is_timed_on_its_own_ranks_and_its_checkpoints_and_logs_stay():
    python(scripts.__file__, "named")
    assert list(Path("checkpoints").iterdir())
    report, marks, progress = tune("--steps", "4", "--layouts", "1", "named")
    own, best = report["trials"]
    assert own["is_own"] and own["flags"] == "strategy=FSDPStrategy(auto_wrap_policy=...)"
    assert best["flags"] == next(row["flags"] for row in report["ranking"] if row["allowed"])
    assert best["flags"].endswith("val_check_interval=2, batch_size=8")
    assert marks[0] == "ddp_fully_sharded 2 32-true 2 [auto_wrap_policy]"
    assert [mark.split()[1:4] for mark in marks[1:]] == [["2", "32-true", "1"]]
    assert [(len(one["steps"]), one["predicted_seconds"] > 0) for one in report["trials"]] == [(4, True)] * 2
    block = float(re.search(r"([\d.]+) ms for each of FSDP's blocks", " ".join(report["notes"]))[1]) / 1e3
    assert own["predicted_seconds"] >= 2 * block  # It accumulates two batches.
    assert report["samples"] == 16 and best["command"] is None
    assert "trial 2 of 2: " in progress and "\x1b" not in progress


def test_the_next_layout_takes_the_place_of_one_that_runs_out_of_memory():
    report, marks, _ = tune("--steps", "2", "--layouts", "1", "--devices", "2", "faulty")
    own, smallest, *failed, timed = report["trials"]
    assert own["is_own"] and "activation_checkpointing" in smallest["flags"] and smallest["predicted_seconds"]
    failed.insert(0, own)
    assert {one["status"] for one in failed} == {"out of memory"}
    assert "can't allocate memory" in failed[0]["reason"]
    assert any("SIGKILL" in one["reason"] for one in failed)
    assert "fsdp" in timed["flags"] and report["pick"] in (timed, smallest)
    assert "after" not in marks


def test_a_loop_that_has_finished_before_is_timed_up_to_its_end_and_no_further():
    python(scripts.__file__, "loop")
    report, marks, _ = tune("--layouts", "2", "--devices", "2", "loop")
    assert {(one["status"], len(one["steps"])) for one in report["trials"]} == {("timed", 4)}
    assert (marks, report["samples"]) == ([], 16)
    command = next(one["command"] for one in report["trials"] if not one["is_own"])
    assert command.startswith("accelerator-connector run --devices 2 --strategy ")
    shards = {one["flags"].removeprefix("strategy="): one["newly_shards"] for one in report["ranking"]}
    assert [shards[name] for name in ("'ddp'", "'ddp_sharded'", "'fsdp'")] == ["", "optimizer", "weights"]


@pytest.mark.parametrize(("script", "samples", "expected"), [("short_epochs", 16, ["True"]), ("ragged_loop", 4, [])])
def test_the_scripts_own_epochs_run_with_their_saves_and_only_full_steps_count(script, samples, expected):
    report, marks, _ = tune("--layouts", "1", script)
    steps = report["trials"][0]["steps"]
    assert (len(steps), report["samples"], marks[1:]) == (2, samples, expected)
    assert 0.2 <= min(steps) < 0.7  # A validation would add 0.5 s.


def test_short_steps_are_timed_in_larger_numbers_and_all_ranks_stop_together():
    report, _, _ = tune("--layouts", "1", "--devices", "2", "endless")
    assert all(15 < len(trial["steps"]) <= 200 for trial in report["trials"])


def test_close_layouts_run_again_and_keep_their_times_if_such_a_run_fails():
    report, marks, progress = tune(
        "--steps", "2", "--layouts", "1", "--devices", "2", "fails_in_its_fourth_run", runs=2
    )
    assert sorted((len(one["runs"]), len(one["steps"])) for one in report["trials"]) == [(1, 2), (2, 4)]
    assert len(marks) == 4 and {*marks[2:]} == {*marks[:2]} and len({*marks}) == 2
    assert "not when it ran again" in report["notes"][-1] and "the fourth run" in report["notes"][-1]
    assert "trial 4 of 4: " in progress and report["pick"]


def test_a_run_that_reads_its_end_from_a_checkpoint_is_told_so():
    python(scripts.__file__, "ragged_loop")
    shutil.rmtree("marks")
    assert "It loaded last, and may have read there that its run is over" in tune("ragged_loop", status=1)[2]


@pytest.mark.parametrize(("script", "error"), [("typo", "KeyError: 'no such setting'"), ("exiting", "be positive.")])
def test_the_scripts_error_ends_the_output_of_the_only_trial(script, error):
    errors = tune("--devices", "2", script, status=1)[2]
    assert errors.rstrip().endswith(error) and errors.count(error) == 1 and "trial 2" not in errors


def test_an_interruption_as_a_trial_starts_leaves_no_process():
    code = (
        "import signal, subprocess, sys, psutil\n"
        "from accelerator_connector.cli.main import main\n"
        "start = subprocess.Popen._execute_child\n"
        "def interrupted(self, *args):\n"
        "    start(self, *args)\n"
        "    if 'tuning.node' in str(args[0]): signal.raise_signal(signal.SIGINT)\n"
        "subprocess.Popen._execute_child = interrupted\n"
        "print(main(['tune', sys.argv[1], 'loop']), psutil.Process().children())"
    )
    assert run(sys.executable, "-c", code, scripts.__file__, timeout=100).stdout.splitlines()[-1] == "130 []"


def test_ctrl_c_in_a_trial_that_hangs_reports_the_earlier_ones():
    os.mkdir("marks")
    Path("marks/seen").touch()
    with started(*COMMAND, "--steps", "2", "--layouts", "all", "--devices", "2", scripts.__file__, "hanging") as tuning:
        wait_until(lambda: tuning.poll() is not None or "hanging" in Path("marks/seen").read_text(), "the hang")
        os.killpg(tuning.pid, signal.SIGINT)
        report = json.loads(tuning.communicate(timeout=60)[0])
    assert (tuning.returncode, report["complete"]) == (130, False)
    assert (report["trials"][0]["status"], report["trials"][-1]["status"]) == ("timed", "interrupted")
    assert "after" not in Path("marks/seen").read_text()


@pytest.mark.parametrize(
    ("words", "status", "expected"),
    [
        (["broken"], 1, "KeyError: 'no such setting'"),
        (["--trial-timeout", "0.1", "hanging"], 1, "the first optimizer step did not end within 0.1 s"),
        (["plain"], 2, "without accelerator_connector's Trainer or Runtime"),
        (["lightning"], 2, "Lightning's own Trainer"),
    ],
)
def test_a_script_that_cannot_be_timed_says_why_after_one_trial(words, status, expected):
    if words == ["lightning"]:
        pytest.importorskip("lightning")
    _, marks, errors = tune(*words, status=status)
    assert expected in errors and "trial 2" not in errors
    assert marks == []
