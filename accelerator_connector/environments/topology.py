"""What a launcher's variables say about this process."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

# nothing: no launcher. A plain shell, an allocation without a step, or a node numbered by NODE_RANK alone.
# by_hand: ranks set in a shell, without RANK. The flags' counts win over WORLD_SIZE.
# tasks:   a scheduler started these processes. Where each node has one, it may start that node's ranks.
# ranks:   a launcher started every rank, and its counts are final.
Started = Literal["nothing", "by_hand", "tasks", "ranks"]


@dataclass(frozen=True, kw_only=True)
class Topology:
    """This process's place among those that its launcher started. None means that the variables do not say."""

    global_rank: int | None = None
    local_rank: int = 0
    node_rank: int | None = None
    world_size: int | None = None
    local_world_size: int | None = None
    num_nodes: int | None = None
    main_address: str | None = None
    main_port: int | None = None
    started: Started = "ranks"
    #: The scheduler asks each node's one task to start this many ranks.
    ranks_per_node: int | None = None
    #: Each process sees GPUs of its own, so its local rank is not a device index.
    devices_bound: bool = False
    #: How many processes each node has, in node order.
    processes_per_node: tuple[int, ...] | None = field(default=None, repr=False)
    #: In an allocation without a step: the line that would start one, with {nodes} and {devices} to fill in.
    launch_line: str | None = None
    #: The command that puts this job back in its scheduler's queue.
    requeue_command: tuple[str, ...] | None = None
    #: Field -> the variable that gave it.
    sources: Mapping[str, str] = field(default_factory=dict, compare=False, repr=False)
    warnings: tuple[str, ...] = field(default=(), compare=False, repr=False)
