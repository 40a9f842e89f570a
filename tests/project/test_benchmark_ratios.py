"""The benchmarks' ratios, their intervals and their verdicts."""

import pytest

from benchmarks import measures, report
from benchmarks.measures import Measure, Target
from benchmarks.ratios import Ratio


@pytest.mark.parametrize(
    ("rounds", "ends"),
    [(5, None), (6, (1, 6)), (8, (1, 8)), (9, (2, 8)), (12, (3, 10)), (20, (6, 15)), (100, (40, 61))],
)
def test_the_interval_has_the_ranks_of_the_sign_tests_table(rounds, ends):
    assert Ratio.of(range(rounds, 0, -1), [1] * rounds) == Ratio((rounds + 1) / 2, ends)


@pytest.mark.parametrize(
    ("bound", "at_least", "verdict"),
    [
        *[(0.6, False, "met"), (0.55, False, "**undecided**"), (0.3, False, "**missed**")],
        *[(0.4, True, "met"), (0.45, True, "**undecided**"), (0.7, True, "**missed**")],
    ],
)
def test_a_verdict_follows_from_the_paired_rounds(bound, at_least, verdict):
    samples = {"slow": [999] * 6, "peer": [10, 20, 40, 80, 160, 320], "ours": [4, 10, 20, 40, 80, 192]}
    *_, row = report.rows(Measure("", "s", samples, [Target("ours", ["slow", "peer"], bound, at_least)]))
    assert "| 0.500 (0.400 to 0.600) of peer |" in row and row.endswith(f": {verdict} |")


def test_too_few_rounds_decide_nothing():
    assert Ratio.of([1] * 5, [100] * 5).verdict(0.5) == "undecided"


def test_only_the_fastest_peer_runs_every_round_on_8_ranks(monkeypatch):
    seconds = {"by_hand": 21, "lightning": 22, "fabric": 20, "accelerate": 23, "trainer": 6}
    monkeypatch.setattr(measures, "torchrun", lambda ranks: [])
    monkeypatch.setattr(measures, "seconds_of", lambda *words: seconds[words[-3]])
    _, eight = measures.startup("cpu", 6)
    assert [len(samples) for samples in eight.samples.values()] == [2, 2, 6, 2, 6, 6]
    assert [*report.rows(eight)][-1].endswith("| 0.300 (0.300 to 0.300) of Fabric | at most 0.4: met |")
