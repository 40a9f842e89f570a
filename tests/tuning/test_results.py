"""The pick and the report, from given timings."""

import shlex

import pytest

from accelerator_connector.cli.main import main
from accelerator_connector.cli.tune import report
from accelerator_connector.selection.flags.parser import parse
from accelerator_connector.tuning.messages import Candidate, TrialRequest
from accelerator_connector.tuning.results import TrialResult, Tuning
from tests.processes import ROOT

REQUEST = TrialRequest(["train.py"], False, {}, 15)


def timed(name, simplicity, *steps, **fields):
    candidate = Candidate(f"strategy={name!r}", complexity=[simplicity], run_flags={"strategy": name}, **fields)
    return TrialResult(candidate, "timed", steps=steps)


@pytest.mark.parametrize(
    ("simple", "other", "pick", "is_noisy"),
    [
        ([1.01] * 5, [1.0] * 5, "ddp", False),
        ([1.04] * 5, [1.0] * 5, "fsdp", False),
        ([0.9, 0.95, 1.04, 1.1, 1.2], [1.0] * 5, "ddp", True),
        ([0.7, 0.8, 1.2, 1.5, 1.7], [1.0] * 5, "fsdp", True),
        ([1.0, 1.0, 1.0, 1.0, 60], [1.2] * 5, "ddp", False),
        ([0.1, 0.2, 1.0, 3, 4], [16.0] * 5, "ddp", False),
    ],
    ids=["a tie", "a steady gap", "a gap within the noise", "noise hides no large gap", "one slow step", "far"],
)
def test_the_pick_is_the_simplest_that_ties_with_the_fastest(simple, other, pick, is_noisy):
    tuning = Tuning({}, [timed("fsdp", 1, *other), timed("ddp", 0, *simple)])
    assert (tuning.pick.candidate.flags, tuning.is_noisy) == (f"strategy={pick!r}", is_noisy)


def test_the_printed_command_gives_a_shell_the_same_words_and_devices():
    words = ["my train.py", "--name", "a'b $(touch x); *", ""]
    flags = {"devices": [1], "accelerator": "cuda", "sync_batchnorm": True, "distributed_backend": "ddp"}
    tuning = Tuning(flags, [timed("fsdp", 1, 1.0, 1.0)])
    command = report.as_text(tuning, TrialRequest(words, False, flags, 15), True).splitlines()[-1]
    expected = "accelerator-connector run --devices 1, --accelerator cuda --sync-batchnorm --strategy fsdp"
    assert shlex.split(command) == [*expected.split(), *words]
    assert parse({"devices": "1,"}).value("devices") == (1,)


def test_the_trainers_flags_and_the_loaders_are_printed_apart():
    result = TrialResult(Candidate("strategy='ddp', tensor_parallel=2, batch_size=8"), "timed", steps=[1.0, 1.0])
    *_, flags, _, loader = report.as_text(Tuning({}, [result]), REQUEST, True).splitlines()
    assert (flags.strip(), loader.strip()) == ("strategy='ddp', tensor_parallel=2", "batch_size=8")


def test_the_page_shows_a_report_as_it_is_printed():
    results = [
        timed("ddp", 0, 0.41, 0.42, 0.43, predicted_seconds=0.35, is_own=True),
        timed("ddp_sharded", 1, 0.29, 0.3, 0.31, predicted_seconds=0.26),
        timed("fsdp", 3, 0.37, 0.38, 0.39, predicted_seconds=0.31),
    ]
    tuning = Tuning({"devices": 2}, results, job="2 cpu ranks, precision 32-true", samples=32)
    assert report.as_text(tuning, REQUEST, True) in (ROOT / "docs/tune.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("", {}, "nothing to tune"),
        ("missing.py", {}, "no script 'missing.py'"),
        ("--steps 1 -m train", {}, "--steps 1"),
        ("--layouts 0 -m train", {}, "or all"),
        ("--trial-timeout nan -m train", {}, "--trial-timeout nan"),
        ("--writable /dev/null -m train", {}, "'/dev/null' is not a folder"),
        ("--strategy dpp -m train", {}, "Did you mean 'ddp'"),
        ("-m train", {"SLURM_PROCID": "1", "SLURM_LOCALID": "1", "SLURM_NTASKS": "2"}, "without the launcher"),
        ("-m train", {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "2"}, "without the launcher"),
    ],
)
def test_a_bad_command_is_refused_before_any_trial(words, variables, expected, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert main(["tune", *words.split()]) == 2
    assert expected in capsys.readouterr().err
