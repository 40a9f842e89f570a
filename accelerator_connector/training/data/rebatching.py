"""The arithmetic of reading a loader's samples in other batches, or on other data shards, than the user set up."""

from typing import NamedTuple


class Rebatching(NamedTuple):
    """An epoch keeps its samples and their order: `drop_last` and limits still go by the original rounds."""

    batch_size: int
    #: The samples that all data shards take in a round, now and as the user set it up.
    round_samples: int
    original_round_samples: int

    def rounds_for(self, original_rounds: int) -> int:
        """The rounds that hold the samples of so many original ones."""
        return -(-original_rounds * self.original_round_samples // self.round_samples)


def batch_sizes(samples: int, batch_size: int) -> list[int]:
    full, ragged = divmod(samples, batch_size)
    return [batch_size] * full + [ragged] * bool(ragged)
