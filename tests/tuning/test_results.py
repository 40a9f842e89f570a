"""The pick and the report, from given timings."""

import shlex

import pytest

from accelerator_connector.cli.main import main
from accelerator_connector.cli.tune import report
from accelerator_connector.selection.flags.parser import parse
from accelerator_connector.tuning.messages import Candidate, TrialRequest
from accelerator_connector.tuning.results import TrialResult, Tuning
from tests.processes import ROOT

REQUEST = TrialRequest(["train.py"], False, {"devices": 2}, 3)


def timed(name, simplicity, *steps, **fields):
    candidate = Candidate(f"strategy={name!r}", complexity=[simplicity], **{"run_flags": {"strategy": name}, **fields})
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


def after_runs(name, simplicity, first, *later):
    result = timed(name, simplicity, first, first)
    for seconds in later:
        result = result.with_run(timed(name, simplicity, seconds, seconds))
    return result


@pytest.mark.parametrize(
    ("ddp", "fsdp", "pick", "repeated"),
    [
        ([1.3], [1.0], "fsdp", 0),
        ([1.2], [1.0], "fsdp", 2),
        ([1.2, 1.2], [1.0, 1.0], "fsdp", 0),
        ([1.2, 0.9], [1.0, 1.0], "ddp", 2),
        ([1.2, 0.9, 0.9], [1.0, 1.0, 1.0], "ddp", 2),
    ],
    ids=["far", "close", "confirmed", "contradicted", "one slow run"],
)
def test_close_layouts_run_again_until_their_runs_agree(ddp, fsdp, pick, repeated):
    tuning = Tuning({}, [after_runs("ddp", 0, *ddp), after_runs("fsdp", 1, *fsdp), after_runs("slow", 2, 9.0)])
    assert (tuning.pick.candidate.flags, len(tuning.to_repeat(len(ddp)))) == (f"strategy={pick!r}", repeated)


def test_the_printed_command_gives_a_shell_the_same_words_and_devices():
    words = ["my train.py", "--name", "a'b $(touch x); *", ""]
    flags = {"devices": [1], "accelerator": "cuda", "sync_batchnorm": True, "distributed_backend": "ddp"}
    tuning = Tuning(flags, [timed("fsdp", 1, 1.0, 1.0)])
    command = report.as_text(tuning, TrialRequest(words, False, flags, 15), True).splitlines()[-1]
    expected = "accelerator-connector run --devices 1, --accelerator cuda --sync-batchnorm --strategy fsdp"
    assert shlex.split(command) == [*expected.split(), *words]
    assert parse({"devices": "1,"}).value("devices") == (1,)


def test_the_trainers_flags_and_the_loaders_are_printed_apart():
    candidate = Candidate("strategy='ddp', tensor_parallel=2, batch_size=8", needs_edit="the batch_size changes")
    result = TrialResult(candidate, "timed", steps=[1.0, 1.0])
    *_, flags, _, loader, no_command = report.as_text(Tuning({}, [result]), REQUEST, True).splitlines()
    assert (flags.strip(), loader.strip()) == ("devices=2, strategy='ddp', tensor_parallel=2", "batch_size=8")
    assert no_command.endswith("since the batch_size changes.")


def test_advice_with_a_class_has_its_import_and_ends_with_what_is_rounded():
    candidate = Candidate("strategy=FSDPStrategy(activation_checkpointing=True)", rounding="It is rounded.")
    result = TrialResult(candidate, "timed", steps=[1.0, 1.0])
    *_, flags, _, imports, _, last = report.as_text(Tuning({}, [result]), REQUEST, True).splitlines()
    exec(f"{imports.strip()}\ngiven = dict({flags})", names := {})
    assert (names["given"]["strategy"].family, last) == ("ddp_fully_sharded", "It is rounded.")


@pytest.mark.parametrize(("own_seconds", "strategy", "tensor"), [(1.0, "fsdp", 2), (3.0, "ddp", 1)])
def test_the_advice_keeps_the_commands_flags(own_seconds, strategy, tensor):
    flags = {"strategy": "fsdp", "devices": 2, "precision": "bf16-mixed", "tensor_parallel": 2}
    other = Candidate("strategy='ddp', tensor_parallel=1", run_flags={"strategy": "ddp", "tensor_parallel": 1})
    results = [timed("fsdp", 0, own_seconds, own_seconds, is_own=True), TrialResult(other, "timed", steps=[2.0, 2.0])]
    text = report.as_text(Tuning(flags, results), TrialRequest(["train.py"], False, flags, 2), True)
    *_, arguments, _, command = text.splitlines()
    expected, words = flags | {"strategy": strategy, "tensor_parallel": tensor}, shlex.split(command)[2:-1]
    assert eval(f"dict({arguments})") == expected
    assert dict(zip(words[::2], words[1::2], strict=True)) == {
        f"--{name.replace('_', '-')}": str(value) for name, value in expected.items()
    }
    assert "(the command's)" in text and "the script's own" not in text


def test_flags_that_came_from_an_allocation_are_not_advised_for_the_script():
    request = TrialRequest(["train.py"], False, {"num_nodes": 2}, 2, guessed=["num_nodes"])
    tuning = Tuning({"num_nodes": 2}, [timed("ddp", 0, 1.0, 1.0, is_own=True)])
    assert report.as_text(tuning, request, True).splitlines()[-1].startswith("Keep the script as it is")


def test_the_page_shows_a_report_as_it_is_printed():
    results = [
        timed("ddp", 0, 0.41, 0.42, 0.43, predicted_seconds=0.35, is_own=True),
        timed("ddp_sharded", 1, 0.29, 0.3, 0.31, predicted_seconds=0.26, newly_shards="optimizer"),
        timed("fsdp", 3, 0.37, 0.38, 0.39, predicted_seconds=0.31),
    ]
    tuning = Tuning({"devices": 2}, results, job="2 cpu ranks, precision 32-true", samples=32)
    assert report.as_text(tuning, REQUEST, True) in (ROOT / "docs/tune.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(
    ("words", "variables", "expected"),
    [
        ("", {}, "nothing to tune"),
        ("missing.py", {}, "no script 'missing.py'"),
        ("python3 -u train.py --lr 1", {}, "end the command with: train.py --lr 1"),
        ("--steps 1 -m train", {}, "--steps 1"),
        ("--runs 0 -m train", {}, "--runs 0"),
        ("--layouts 0 -m train", {}, "or all"),
        ("--trial-timeout nan -m train", {}, "--trial-timeout nan"),
        ("--writable /dev/null -m train", {}, "'/dev/null' is not a folder"),
        ("--writable . -m train", {}, "'.' holds the working folder"),
        ("--writable .. -m train", {}, "'..' holds the working folder"),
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
