"""The outcome of resolving: what runs, where, and why."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import ConfigurationError


@dataclass(frozen=True, kw_only=True)
class Plan:
    """One rank's view of a job. Before we start local ranks, it is that of the node's first rank."""

    strategy: str
    launcher: str
    accelerator: str
    device: str
    environment: str
    global_rank: int
    local_rank: int
    node_rank: int | None
    world_size: int
    num_nodes: int | None
    main_address: str | None
    main_port: int | None
    precision: str
    sync_batchnorm: bool = False
    timeout: float = 1800.0
    #: The ranks on this node, where known.
    local_world_size: int | None = 1
    #: This node's devices: one for each local rank, or all that one process drives (dp, ddp2, ipu).
    devices: tuple[str, ...] = ("cpu",)
    #: The strategy's keyword arguments that differ from its defaults.
    options: Mapping[str, Any] = field(default_factory=dict, hash=False)
    #: The flags that the user set, rather than left to their defaults.
    given: frozenset[str] = field(default=frozenset(), compare=False, repr=False)
    #: Ranks are known without it, but launching raises this.
    launch_refusal: ConfigurationError | None = field(default=None, compare=False, repr=False)
    #: The command that puts this job back in its scheduler's queue.
    requeue_command: tuple[str, ...] | None = field(default=None, compare=False, repr=False)

    def for_local_rank(self, local_rank: int) -> "Plan":
        """The plan of another rank that this node starts."""
        return replace(
            self,
            local_rank=local_rank,
            global_rank=self.global_rank - self.local_rank + local_rank,
            device=self.devices[local_rank],
        )
