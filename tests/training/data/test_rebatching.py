"""A loader that is read in other batches, on other data shards, gives each step the samples of the plain loader."""

import itertools

import pytest
import torch
from torch.utils.data import BatchSampler, DataLoader, DistributedSampler, RandomSampler, WeightedRandomSampler

from accelerator_connector.distributed.collectives import SingleProcessCollectives
from accelerator_connector.training.data import indexed
from accelerator_connector.training.data.rebatching import Rebatching
from tests.training.data.forked_ranks import distribute, flat, listed, load, on_forked_ranks, save

pytestmark = pytest.mark.timeout(120)

#: The user has 2 data shards with batches of 3, and a step of 24 samples.
BATCH, SHARDS, STEP = 3, 2, 24


def seeded():
    return torch.Generator().manual_seed(5)


def loaders(samples, drop_last):
    data = torch.arange(samples)
    with_replacement = RandomSampler(data, replacement=True, generator=seeded())
    weighted = WeightedRandomSampler(data + 1.0, samples, generator=seeded())
    by_lists = BatchSampler(RandomSampler(data, generator=seeded()), BATCH, drop_last)
    return [
        DataLoader(data, BATCH, shuffle=True, generator=seeded(), drop_last=drop_last),
        DataLoader(data, BATCH, sampler=with_replacement, drop_last=drop_last),
        DataLoader(data, BATCH, sampler=weighted, drop_last=drop_last),
        DataLoader(data, BATCH, sampler=DistributedSampler(data, 1, 0, shuffle=False), drop_last=drop_last),
        DataLoader(data, None, sampler=by_lists),
    ]


def plain_steps(loader, drop_last, limit):
    batches = [listed(batch) for batch in loader]
    batches = batches[: len(batches) - len(batches) % SHARDS] if drop_last else batches
    samples = flat(batches[: limit and limit * SHARDS])
    return [sorted(samples[start : start + STEP]) for start in range(0, len(samples), STEP)]


def rebatched(loader, collectives, batch_size):
    ours, rebatching = (
        distribute(loader, collectives),
        Rebatching(batch_size, batch_size * collectives.size, BATCH * SHARDS),
    )
    ours.redistribute((collectives.rank, collectives.size), None, rebatching)
    return ours, STEP // rebatching.round_samples


def steps_of(micro_batches, collectives):
    own = []
    for micro_batch in micro_batches:
        own += listed(micro_batch.batch) if micro_batch.size else []
        if micro_batch.closes_window:
            step = sorted(flat(collectives.all_gather_object(own)))
            assert micro_batch.window_samples == len(step)
            yield step
            own = []


@pytest.mark.parametrize("ranks", [1, 2])
def test_each_step_has_the_samples_that_it_had(ranks, monkeypatch):
    monkeypatch.setattr(indexed, "CHUNK_SAMPLES", 50)

    def work(collectives):
        for samples, drop_last, limit, size in itertools.product((48, 59, 67), (False, True), (None, 7), (1, 4, 12)):
            pairs = zip(loaders(samples, drop_last), loaders(samples, drop_last), strict=True)
            for given, plain in itertools.islice(pairs, 5 if size == 4 else 1):
                ours, window = rebatched(given, collectives, size)
                for epoch in range(1 if limit else 2):
                    wanted = plain_steps(plain, drop_last, limit)
                    assert list(steps_of(ours.epoch(epoch, window=window, limit=limit), collectives)) == wanted
                    assert limit or ours.rounds == -(-len(flat(wanted)) // (size * ranks))

    on_forked_ranks(ranks, work)


@pytest.mark.parametrize(("drop_last", "limit"), [(False, None), (True, None), (False, 9)])
def test_an_epoch_resumes_after_any_step_in_other_batches(drop_last, limit):
    alone, wanted = SingleProcessCollectives(), plain_steps(loaders(67, drop_last)[0], drop_last, limit)
    for done, (before, after) in itertools.product((1, 2, 3), [(12, 1), (1, 12), (8, 8)]):
        ours, window = rebatched(loaders(67, drop_last)[0], alone, before)
        steps = steps_of(ours.epoch(0, window=window, limit=limit), alone)
        first = list(itertools.islice(steps, done))
        save(ours, alone)
        ours, window = rebatched(loaders(67, drop_last)[0], alone, after)
        rest = steps_of(ours.epoch(load(ours, alone), window=window, limit=limit), alone)
        assert [*first, *rest] == wanted
