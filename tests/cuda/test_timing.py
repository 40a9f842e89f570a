"""On a GPU a fit's steps are timed by events, which the host never waits for."""

from functools import partial

import pytest
import torch

from tests.cuda.gpus import ONE_GPU, host_waits, lagging_gpu, two_ranks
from tests.helpers import Regression, loader, quiet_trainer
from tests.ranks import Cases, rank_tests
from tests.training.loops.test_timing import AfterBatch, names_the_slow_rank

pytestmark = pytest.mark.cuda


def test_only_some_of_many_short_steps_get_events_and_none_is_read_early(monkeypatch):
    read, elapsed_time = [], torch.cuda.Event.elapsed_time
    monkeypatch.setattr(torch.cuda.Event, "elapsed_time", lambda a, b: read.append(b.query()) or elapsed_time(a, b))
    watch = AfterBatch(lambda trainer: torch.cuda.set_sync_debug_mode("warn" if trainer.global_step < 390 else 0))
    trainer = quiet_trainer(**ONE_GPU, callbacks=[watch])
    with host_waits() as places, lagging_gpu():
        trainer.fit(Regression(), loader(samples=1600))
    assert not places and read and all(read)
    timing = trainer.fit_timing
    assert timing.samples_per_second * timing.step_seconds == pytest.approx(4)
    assert len(read) < 2 * 390 or timing.step_seconds > 0.003


def a_slow_gpu_is_named(name):
    names_the_slow_rank(two_ranks(name), "backward")


CASES = Cases({name: partial(a_slow_gpu_is_named, name) for name in ("ddp", "fsdp")})
test_on_two_ranks = rank_tests(CASES)
