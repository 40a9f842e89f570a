"""A made-up scheduler. It gives each task its number in GRID_TASK, and every task's host in GRID_HOSTS."""

from collections.abc import Mapping

from accelerator_connector import ConfigurationError
from accelerator_connector.environments import ClusterEnvironment, Topology


class GridEnvironment(ClusterEnvironment):
    name = "grid"

    def detect(self, variables: Mapping[str, str]) -> bool:
        return bool(variables.get("GRID_TASK"))

    def topology(self, variables: Mapping[str, str]) -> Topology:
        hosts = variables.get("GRID_HOSTS", "").split()
        nodes = list(dict.fromkeys(hosts))
        rank = _number(variables, "GRID_TASK", below=len(hosts))
        return Topology(
            global_rank=rank,
            local_rank=hosts[:rank].count(hosts[rank]),
            node_rank=nodes.index(hosts[rank]),
            world_size=len(hosts),
            local_world_size=hosts.count(hosts[rank]),
            num_nodes=len(nodes),
            main_address=hosts[0],
            main_port=_number(variables, "GRID_PORT", below=65536),
        )


def _number(variables: Mapping[str, str], name: str, below: int) -> int:
    value = variables.get(name, "").strip()
    if not (value.isdecimal() and int(value) < below):
        raise ConfigurationError(
            f"The variable {name}={value!r} is not a whole number below {below}.",
            "Start the job through the grid, which sets GRID_TASK, GRID_HOSTS and GRID_PORT.",
        )
    return int(value)
