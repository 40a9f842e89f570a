"""DistributedDataParallel whose buckets are the same in every step, so that a resumed run is bit-equal."""

from typing import Any

import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


class FixedBuckets(DistributedDataParallel):
    """torch lays its buckets out anew after its first step, and a gradient's place decides in which order the ranks'
    values are added. This one lays them out at once, last layer first, as backward usually fills them."""

    def __init__(self, module: nn.Module, **settings: Any) -> None:
        would_rebuild = settings.get("static_graph") or not settings.get("find_unused_parameters")
        self._lays_out_now = would_rebuild and dist.get_world_size() > 2  # The sum of two has only one order.
        super().__init__(module, **settings)
        if self._lays_out_now:
            self.reducer._push_all_rebuilt_params()
            self.reducer._rebuild_buckets()

    def _build_params_for_reducer(self) -> tuple[list[nn.Parameter], list[bool]]:
        parameters, sparse = super()._build_params_for_reducer()  # type: ignore[no-untyped-call]
        return (parameters[::-1], sparse[::-1]) if self._lays_out_now else (parameters, sparse)
