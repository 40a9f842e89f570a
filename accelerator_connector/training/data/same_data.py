"""Checks once that all ranks have the same data. Parts that the user has split by rank would be split a second time."""

import warnings
from collections.abc import Callable
from itertools import pairwise
from typing import Any, NamedTuple, TypeVar

from torch.utils.data import DataLoader, IterableDataset

from ...distributed.collectives import Collectives
from ...errors import ConfigurationError
from . import samplers
from .attributes import preserving_generators
from .contents import Contents, Summary
from .distributor import length_of
from .fetching import BatchFetcher

SHARDS_ITSELF_FIX = (
    "set `shards_itself = True` on the dataset, or pass use_distributed_sampler=False to the Trainer or to "
    "Runtime.setup_dataloaders"
)
_ITEMS_READ = 4
T = TypeVar("T")


class _RankData(NamedTuple):
    """What a rank tells the others of its dataset and loader."""

    length: int | None
    batch_size: int | None
    held: dict[str, Summary]
    is_complete: bool


def data_length(loader: Any) -> int | None:
    return length_of(loader.dataset if isinstance(loader, DataLoader) else loader)


def check_same_data(loader: Any, batch_size: int | None, collectives: Collectives) -> None:
    """Refuses a split that can be recognised, and warns of any other difference. Called on every rank.

    A stream is only measured here. It is compared as it is read.
    """
    own = _RankData(data_length(loader), batch_size, {}, True)
    if isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset):
        contents = Contents(loader.dataset, "dataset")
        # Rank 0's order is followed, so samplers may differ, unless each has its own part of the indices.
        held = {**contents.summaries, **_sampler_indices(loader)}
        own = own._replace(held=held, is_complete=contents.is_complete)
    ranks = collectives.all_gather_object(own)
    first, differences = ranks[0], []
    for rank, theirs in enumerate(ranks[1:], 1):
        _refuse_other_length(first, theirs, rank)
        for path, summary in first.held.items():
            other = theirs.held.get(path, summary)
            if other.digest != summary.digest and _is_split(summary, other):
                raise ConfigurationError(
                    f"The loader's `{path}` holds other samples on rank {rank} than on rank 0. Each rank takes only "
                    "its share of a loader's batches, so some samples would never be used.",
                    f"If each rank is meant to read its own part, {SHARDS_ITSELF_FIX}. Otherwise give all ranks the "
                    "same data: call seed_everything(0) before random_split or a shuffle, or seed its generator.",
                )
            if other.digest != summary.digest and path.startswith("dataset"):
                in_other_folder = bool(summary.files) and summary.files == other.files
                differences.append((summary.per_sample and not in_other_folder, f"`{path}`", rank))
    where = next((difference[1:] for difference in differences if difference[0]), None)
    has_samples = any(summary.per_sample for summary in first.held.values())
    if where is None and (differences or not (has_samples or all(one.is_complete for one in ranks))):
        where = _compare_items(loader, collectives)
    if where and collectives.rank == 0:
        warnings.warn(
            f"THE RANKS HAVE DIFFERENT DATA: the loader's {where[0]} is not the same on rank {where[1]} as on rank 0. "
            "Each rank takes only its share of a loader's batches, so if this data was split by rank or shuffled "
            f"without a seed, some samples are never used. If it was split, {SHARDS_ITSELF_FIX}. If it is random, "
            "call seed_everything(0) before making it.",
            stacklevel=2,
        )


def _refuse_other_length(first: _RankData, theirs: _RankData, rank: int) -> None:
    if theirs[:2] != first[:2]:
        ours, other = (f"length {one.length} and batch size {one.batch_size}" for one in (first, theirs))
        problem = f"The ranks have different data: {ours} on rank 0, but {other} on rank {rank}."
        fix = f"Give every rank the same loader. If each is meant to read its own part, {SHARDS_ITSELF_FIX}."
        raise ConfigurationError(problem, fix)


def _sampler_indices(loader: DataLoader[Any]) -> dict[str, Summary]:
    for sampler in samplers.samplers_of(loader):
        indices = getattr(sampler, "indices", sampler)
        if hasattr(indices, "__getitem__") and (summary := Contents(indices, "").summaries.get("")) and summary.ids:
            return {"sampler": Summary(summary.digest, ids=summary.ids)}
    return {}


def _is_split(first: Summary, other: Summary) -> bool:
    if first.selection != other.selection and first.source == other.source:
        return True
    if first.files and other.files:
        return set(first.files).isdisjoint(other.files)
    if min(len(first.ids), len(other.ids)) < 3 or not set(first.ids).isdisjoint(other.ids):
        return False
    # Random labels or tokens may be disjoint by chance, but then they are few for their range, and in no order.
    count, span = len(first.ids + other.ids), max(first.ids + other.ids) - min(first.ids + other.ids) + 1
    ascending = all(low < high for ids in (first.ids, other.ids) for low, high in pairwise(ids))
    return span == count or count**2 > 20 * span or (ascending and count >= 10)


def _compare_items(loader: DataLoader[Any], collectives: Collectives) -> tuple[str, int] | None:
    """Names an item that differs on some rank, and that rank. A field that changes between two reads is random."""
    ranks = collectives.all_gather_object(_read_twice(loader))
    pairs = [pair for reads in ranks for pair in reads.values()]
    random_fields = {name for once, again in pairs for name in once if once[name] != again.get(name)}
    for rank, reads in enumerate(ranks):
        for key in sorted(reads.keys() & ranks[0].keys()):
            first, theirs = ranks[0][key][0], reads[key][0]
            if any(first[name] != theirs[name] for name in (first.keys() & theirs.keys()) - random_fields):
                return f"`dataset[{key}]`", rank
    return None


def _read_twice(loader: DataLoader[Any]) -> dict[int, tuple[dict[str, int], ...]]:
    """A few items' digests. They are read with the same seeds on all ranks."""
    length = data_length(loader) or 0
    keys = sorted({length * number // _ITEMS_READ for number in range(_ITEMS_READ) if length})
    reads = read_items(loader, keys * 2, _field_digests)
    return {key: (reads[number], reads[number + len(keys)]) for number, key in enumerate(keys) if reads}


def read_items(loader: DataLoader[Any], keys: list[int], describe: Callable[[Any], T]) -> list[T]:
    """Collates each item alone with `describe`, in a worker if the loader has any. No generator is advanced."""
    reader = DataLoader(
        loader.dataset,
        num_workers=min(1, loader.num_workers),
        collate_fn=describe,
        timeout=loader.timeout,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )
    fetcher = BatchFetcher(reader, shard=0, shared_shard=True, counts_samples=False)
    try:
        with preserving_generators(loader.dataset):
            return list(fetcher.fetch([(key, [key]) for key in keys], len(keys), seed=0))
    except Exception:
        return []  # Its keys may not be these integers. A real fault shows as soon as the epoch reads it.
    finally:
        fetcher.workers.stop()


def _field_digests(items: Any) -> dict[str, int]:
    item = items[0] if isinstance(items, list) and len(items) == 1 else items
    fields = dict(enumerate(item)) if isinstance(item, tuple) else item
    return {path: summary.digest for path, summary in Contents(fields, "item").summaries.items()}
