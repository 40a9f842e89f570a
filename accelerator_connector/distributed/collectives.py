"""Collective operations between ranks. They are behind a class since Horovod and XLA have no torch process group."""

import pickle
from abc import ABC, abstractmethod
from typing import Literal, TypeVar

import torch
from torch import Tensor

T = TypeVar("T")
Reduction = Literal["sum", "min", "max"]


class Collectives(ABC):
    """The collectives of a job. All ranks make the same calls in the same order. A result keeps its input's device."""

    rank: int
    size: int
    #: The methods in which a rank waits for the others, so that a fit can tell that time from the rank's own work.
    waiting_methods: tuple[str, ...] = ("all_reduce", "all_gather", "broadcast")

    @abstractmethod
    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        """The reduction over all ranks. `tensor` is left as it was."""

    @abstractmethod
    def all_gather(self, tensor: Tensor) -> Tensor:
        """Every rank's tensor, all of one shape, stacked in rank order."""

    @abstractmethod
    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        """Overwrites `tensor` with that of rank `source`."""

    def barrier(self) -> None:
        self.all_reduce(torch.zeros(1)).item()

    def all_gather_object(self, value: T) -> list[T]:
        """Every rank's picklable value, in rank order."""
        payload = _to_bytes(value)
        lengths = self.all_gather(torch.tensor([len(payload)])).flatten().tolist()
        rows = self.all_gather(torch.nn.functional.pad(payload, (0, max(lengths) - len(payload))))
        return [pickle.loads(row[:length]) for row, length in zip(rows.numpy(), lengths, strict=True)]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        """The picklable value of rank `source`."""
        sending = self.rank == source
        payload = _to_bytes(value if sending else None)
        length = torch.tensor([len(payload)])
        self.broadcast(length, source)
        if not sending:
            payload = torch.empty(int(length), dtype=torch.uint8)
        self.broadcast(payload, source)
        return value if sending else pickle.loads(payload.numpy().data)

    def close(self) -> None:  # noqa: B027
        """Frees what only this call of the Trainer needed."""


class SingleProcessCollectives(Collectives):
    """The collectives of a job with one rank."""

    rank = 0
    size = 1

    def all_reduce(self, tensor: Tensor, reduction: Reduction = "sum") -> Tensor:
        return tensor.clone()

    def all_gather(self, tensor: Tensor) -> Tensor:
        return tensor.clone().unsqueeze(0)

    def broadcast(self, tensor: Tensor, source: int = 0) -> None:
        pass

    def all_gather_object(self, value: T) -> list[T]:
        return [value]

    def broadcast_object(self, value: T, source: int = 0) -> T:
        return value


def _to_bytes(value: object) -> Tensor:
    return torch.frombuffer(bytearray(pickle.dumps(value)), dtype=torch.uint8)
