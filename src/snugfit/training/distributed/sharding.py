"""FSDP2: each process keeps a slice of every weight, and a block is whole only while it runs.

Importing this takes a second or two, so it is left until a run is sharded.
"""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from snugfit.training.distributed.process_group import ProcessGroup


class Sharder:
    def __init__(self, group: ProcessGroup, device: torch.device) -> None:
        self._mesh = init_device_mesh(device.type, (group.size,))

    def __call__(self, module: nn.Module, unsharded: Collection[nn.Parameter] = ()) -> None:
        """Shard what `module` holds that is still whole. Gradients are summed, not averaged."""
        with _parameters_start_frozen():
            sharded: Any = fully_shard(module, mesh=self._mesh, ignored_params=set(unsharded))
        sharded.set_gradient_divide_factor(1.0)
        sharded.set_force_sum_reduction_for_comms(True)  # gloo has no sum that scales


@contextmanager
def _parameters_start_frozen() -> Iterator[None]:
    """PyTorch 2.11 makes each slice trainable and then freezes it, which fails for bytes."""
    new = nn.Parameter.__new__
    defaults, new.__defaults__ = new.__defaults__, (None, False)  # data, requires_grad
    try:
        yield
    finally:
        new.__defaults__ = defaults


def as_shards(tensors: Mapping[str, Tensor], parameters: Mapping[str, Any]) -> dict[str, Tensor]:
    """The local weights and moments among `tensors`, as DTensors laid out like their parameter."""
    return {
        name: DTensor.from_local(
            local, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
        )
        for name, local in tensors.items()
        if local.ndim and (like := parameters.get(name.partition("/")[2])) is not None
    }


def scatter(whole: Tensor, sharded: Any) -> None:
    """Fill `sharded` from rank 0's `whole`. On other ranks, `whole` only gives the shape."""
    scattered = distribute_tensor(whole, sharded.device_mesh, sharded.placements)
    sharded.to_local().copy_(scattered.to_local())
