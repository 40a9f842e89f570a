"""`accelerator-connector tune` in a SLURM allocation."""

import json
import os
from pathlib import Path

import pytest

from tests.cluster.hosts import job_log, wait_until
from tests.tuning import scripts

pytestmark = pytest.mark.cluster


def test_trials_and_the_printed_command_use_every_node_of_the_allocation(cluster):
    line = f"accelerator-connector tune --json --steps 2 --layouts 1 --runs 1 {scripts.__file__} allocated"
    before = os.listdir()
    report = json.loads(cluster.run(f"salloc --nodes=2 --ntasks-per-node=2 {line}", timeout=300).stdout)
    assert report["job"].startswith("4 cpu ranks on 2 nodes")
    assert {trial["status"] for trial in report["trials"]} == {"timed"}
    assert os.listdir() == before
    trained = cluster.run(f"salloc --nodes=2 --ntasks-per-node=2 {report['trials'][-1]['command']}", timeout=300)
    assert "2 nodes" in trained.stderr
    assert os.listdir("checkpoints")


def test_a_stop_signal_ends_the_trial_and_neither_saves_nor_requeues(cluster):
    os.mkdir("marks")
    Path("marks/seen").touch()
    line = f"accelerator-connector tune --steps 1000000 --writable marks {scripts.__file__} endless"
    job = cluster.submit(f"--nodes=2 --requeue --wrap='exec {line}'")
    wait_until(Path("marks/seen").read_text, "the first steps")
    cluster.run(f"scancel --signal=USR1 {job}")
    wait_until(lambda: not cluster.run(f"squeue --noheader --jobs={job}").stdout, "the end of the job", 60)
    assert cluster.job(job)["Restarts"] == "0"
    assert "tune was interrupted" in job_log()
    assert sorted(os.listdir()) == ["job.log", "marks"]
    assert "after" not in Path("marks/seen").read_text()
