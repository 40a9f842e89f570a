"""A fit says where its time goes. The delays are sleeps that are long beside a busy machine's noise."""

import re
import socket
import time
import warnings
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from accelerator_connector.training.callbacks import Callback
from accelerator_connector.training.timing import reporter
from accelerator_connector.training.timing.report import FitTiming, SlowRank, compare, problems
from accelerator_connector.training.timing.tally import StepTally
from tests.helpers import Regression, dataset, loader, quiet_trainer
from tests.processes import ROOT
from tests.ranks import Cases, rank_tests

DELAY, STEPS = 0.1, 12


class SlowSamples(Dataset):
    """Each batch of 4 takes `delay`."""

    def __init__(self, samples, delay):
        self.data, self.delay = dataset(samples), delay

    def __len__(self):
        return len(self.data)

    def __getitem__(self, index):
        time.sleep(0 if index % 4 else self.delay)
        return self.data[index]


class Stream(IterableDataset):
    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return (self.data[index] for index in range(len(self.data)))


class Delaying(nn.Module):
    """Sleeps between two layers, which under FSDP is between two collectives."""

    def __init__(self, forward=0.0, backward=0.0):
        super().__init__()
        self.delays = forward, backward

    def forward(self, inputs):
        time.sleep(self.delays[0])
        if inputs.requires_grad:
            inputs.register_hook(lambda _: time.sleep(self.delays[1]))
        return inputs.tanh()


class AfterBatch(Callback):
    def __init__(self, action):
        self.action = action

    def on_train_batch_end(self, trainer, module, outputs, batch, batch_idx):
        self.action(trainer)


class SlowLogger:
    def log_metrics(self, metrics, step):
        time.sleep(DELAY)


def warnings_of_fit(trainer, *arguments):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.fit(*arguments)
    return [str(one.message) for one in caught if "timing" in one.filename]


# One rank.


def test_a_slow_loader_gets_a_warning_with_the_bar_off_and_the_figures_are_a_stopwatchs(capsys):
    times = []
    trainer = quiet_trainer(callbacks=[AfterBatch(lambda _: times.append(time.perf_counter()))])
    assert trainer.fit_timing is None
    [warning] = warnings_of_fit(trainer, Regression(partial(Delaying, 0.01)), DataLoader(SlowSamples(46, 0.04), 4))
    assert re.match(r"Training spends \d\d% of each step waiting for data\. .*num_workers", warning)
    seconds, timing = times[-1] - times[2], trainer.fit_timing
    assert timing.samples_per_second == pytest.approx(34 / seconds, rel=0.1)
    assert 9 * 0.04 <= timing.data_share * timing.step_seconds * 9 <= seconds - 9 * 0.01
    assert "samples/s" not in capsys.readouterr().err


def test_warm_up_validation_and_saves_are_no_part_of_a_step():
    class Slow(Regression):
        def training_step(self, batch, batch_idx):
            time.sleep(0.5 if self.global_step == 0 else 0)
            return self.loss(batch)

        def on_validation_start(self):
            time.sleep(0.5)

        def on_save_checkpoint(self, checkpoint):
            time.sleep(0.5)

    saving = AfterBatch(lambda trainer: trainer.global_step == 5 and trainer.save_checkpoint("hook.ckpt"))
    trainer = quiet_trainer(callbacks=[saving], val_check_interval=6, num_sanity_val_steps=0)
    assert not warnings_of_fit(trainer, Slow(), loader(samples=40), loader())
    assert trainer.fit_timing.step_seconds < 0.05 and trainer.fit_timing.other_share > 0.8


def test_a_fit_that_is_all_warm_up_has_no_timing():
    trainer = quiet_trainer()
    trainer.fit(Regression(), loader())
    assert trainer.fit_timing
    trainer.fit(Regression(), loader(8))
    assert trainer.fit_timing is None


# The comparison, on made-up steps.


def timing_of(*ranks):
    """Each rank is its seconds of computing in each step. It waits for the slowest."""
    tallies = [StepTally() for _ in ranks]
    for step in zip(*ranks, strict=True):
        for tally, own in zip(tallies, step, strict=True):
            tally.add(4, True, 0.0, own, max(step) - own)
    return compare([tally.figures("node", "cpu", rank) for rank, tally in enumerate(tallies)], 0.0, True)


@pytest.mark.parametrize(
    ("ranks", "slow"),
    [
        ([[1.0] * 999, [1.0] * 999, [1.3] * 999, [1.5] * 999], [3, 2]),
        ([[1.0] * 999, [1.0, 1.0, 2.0] * 333], [1]),
        ([[1.0] * 999, [1.05] * 999], []),
        ([[1.0] * 999, [1.0] * 500 + [900.0] + [1.0] * 498], []),
        ([[1.0] * 999, [3.0] * 600 + [1.0] * 399], []),
        ([[1.0] * 999, [1.0] * 999, [0.2] * 999], []),
        ([[1.0] * 7, [2.0] * 7], []),
    ],
    ids=["two", "each third step", "slightly", "a stall", "for a while", "a fast one", "too few steps"],
)
def test_only_a_steadily_slower_rank_is_named(ranks, slow):
    timing = timing_of(*ranks)
    assert [one.rank for one in timing.slow_ranks] == slow
    assert len(problems(timing, 999)) == len(slow)


def test_the_manual_shows_what_is_printed():
    timing = FitTiming(12800, 0.08, 0.02, 0.1, (SlowRank(1, "node7", "cuda:1", 0.03, "computing"),))
    page, [warning] = (ROOT / "docs/training.md").read_text(encoding="utf-8"), problems(timing, 100).values()
    assert f"timing  {timing}\n" in page and f"{warning.partition(' Look')[0]} ...\n" in page


# Real ranks.


def names_the_slow_rank(flags, place, rank=1):
    trainer = quiet_trainer(**{"devices": 2, **flags})
    delays = {place: DELAY * (trainer.global_rank == rank)}
    if place == "callback":
        trainer.callbacks.append(AfterBatch(lambda _: time.sleep(delays[place])))
    model = Regression(partial(Delaying, delays.get("forward", 0), delays.get("backward", 0)))
    data = SlowSamples(8 * STEPS, delays.get("loader", delays.get("stream", 0)))
    told = warnings_of_fit(trainer, model, DataLoader(Stream(data) if place == "stream" else data, 4))
    [slow], cause = trainer.fit_timing.slow_ranks, "data" if place in ("loader", "stream") else "computing"
    assert (slow.rank, slow.host, slow.cause) == (rank, socket.gethostname(), cause)
    assert slow.device.startswith(trainer.accelerator)
    assert slow.extra_seconds == pytest.approx(DELAY * (2 if place == "stream" else 1), rel=0.5)
    assert len(told) == trainer.is_global_zero
    assert all(re.match(rf"Rank {rank} \({slow.device} on {slow.host}\) .* its {cause} takes", one) for one in told)


def counts_each_sample_once(flags, samples_a_step):
    """With two shards, an epoch's second round has a ragged batch and a filler."""
    trainer = quiet_trainer(devices=2, max_epochs=-1, max_steps=9, callbacks=[AfterBatch(bool)], **flags)
    trainer.fit(Regression(), loader(samples=10))
    assert trainer.fit_timing.samples_per_second * trainer.fit_timing.step_seconds == pytest.approx(samples_a_step)


CASES, MORE_CASES, ZERO_CASES = Cases(), Cases(), Cases()
CASES["ddp", "backward"] = partial(names_the_slow_rank, {"strategy": "ddp"}, "backward")
CASES["ddp", "samples"] = partial(counts_each_sample_once, {"strategy": "ddp"}, 10 / 2)
for name, place, rank in [
    ("ddp", "callback", 0),
    ("ddp", "loader", 1),
    ("ddp", "stream", 1),
    ("ddp_sharded", "backward", 1),
    ("fsdp", "forward", 0),
    ("fsdp", "backward", 1),
]:
    MORE_CASES[name, place] = partial(names_the_slow_rank, {"strategy": name}, place, rank)
MORE_CASES["pipeline", "samples"] = partial(counts_each_sample_once, {"strategy": "pipeline"}, 10 / 3)
for stage, place in [(2, "backward"), (3, "forward")]:
    ZERO_CASES[str(stage)] = partial(names_the_slow_rank, {"strategy": f"deepspeed_stage_{stage}"}, place)


@MORE_CASES.add
def logging_and_a_stall_make_no_rank_slow():
    stall = AfterBatch(lambda trainer: time.sleep((trainer.global_rank, trainer.global_step) == (1, 6)))
    trainer = quiet_trainer(devices=2, strategy="ddp", logger=SlowLogger(), log_every_n_steps=1, callbacks=[stall])
    assert not warnings_of_fit(trainer, Regression(), loader(samples=8 * STEPS))
    assert trainer.fit_timing.slow_ranks == ()


@MORE_CASES.add
def a_rank_is_not_slow_for_having_more_data():
    trainer = quiet_trainer(devices=2, strategy="ddp", use_distributed_sampler=False)
    batches = loader(samples=4 * STEPS if trainer.global_rank else 4)
    assert not warnings_of_fit(trainer, Regression(partial(Delaying, DELAY)), batches)


@MORE_CASES.add
def a_long_epoch_is_told_of_a_slow_rank_once_and_torch_is_left_as_it_was():
    before, told_at = dict(vars(torch.distributed.Work)), []

    def after_batch(trainer):
        time.sleep(0.05 * trainer.global_rank)
        told_at.append(sum("Rank 1" in str(one.message) for one in caught))

    trainer = quiet_trainer(devices=2, strategy="ddp", timeout=30, callbacks=[AfterBatch(after_batch)])
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        patch.setattr(reporter, "PERIOD_SECONDS", 0.0)
        trainer.fit(Regression(), loader(samples=8 * 64))
    assert told_at[-1] == trainer.is_global_zero
    assert dict(vars(torch.distributed.Work)) == before


test_on_two_ranks = rank_tests(CASES)
test_more_on_two_ranks = pytest.mark.slow(rank_tests(MORE_CASES))
test_under_deepspeed = pytest.mark.backend("deepspeed")(rank_tests(ZERO_CASES))


@pytest.mark.slow
def test_the_timing_comes_back_from_the_ranks():
    trainer = quiet_trainer(strategy="ddp_fork", devices=2)
    trainer.fit(Regression(), loader(samples=48))
    assert trainer.fit_timing.samples_per_second * trainer.fit_timing.step_seconds == pytest.approx(8)
