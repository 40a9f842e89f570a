"""`accelerator-connector tune` in a SLURM allocation."""

import json
import os

import pytest

from tests.tuning import scripts

pytestmark = pytest.mark.cluster


def test_trials_use_every_node_of_the_allocation(cluster):
    line = f"accelerator-connector tune --json --steps 2 --layouts 1 {scripts.__file__} allocated"
    before = os.listdir()
    report = json.loads(cluster.run(f"salloc --nodes=2 --ntasks-per-node=2 {line}", timeout=300).stdout)
    assert report["job"].startswith("4 cpu ranks on 2 nodes")
    assert {trial["status"] for trial in report["trials"]} == {"timed"}
    assert report["trials"][0]["command"].startswith("srun --nodes=2 ")
    assert os.listdir() == before
