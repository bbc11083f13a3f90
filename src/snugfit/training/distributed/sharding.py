"""FSDP2: each process keeps a slice of every weight, and a block is whole only while it runs.

Importing this takes a second or two, so it is left until a run is sharded.
"""

from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, distribute_tensor

from snugfit.checkpoints.weights import Whole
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


def own_part(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def as_part_of(part: Tensor, like: Any) -> Tensor:
    """`part`, known to be this process's slice of a tensor that is sharded as `like` is."""
    return DTensor.from_local(
        part, like.device_mesh, like.placements, shape=like.shape, stride=like.stride()
    )


def scatter(whole: Tensor, sharded: Any) -> None:
    """Fill `sharded` from rank 0's `whole`. The others' only gives the shape."""
    own_part(sharded).copy_(
        own_part(distribute_tensor(whole, sharded.device_mesh, sharded.placements))
    )


def lend(group: ProcessGroup, tensors: Mapping[str, Tensor], job: Callable[[Whole], None]) -> None:
    """Rank 0 does `job`, which is given a function that makes any one of `tensors` whole."""

    def gathered(name: str) -> Tensor:
        tensor = tensors[name].detach()
        return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor

    if group.is_rank_0:
        names = {id(tensor): name for name, tensor in tensors.items()}
        job(lambda tensor: gathered(group.broadcast(names[id(tensor)])))
        group.broadcast(None)
    else:
        while (name := group.broadcast()) is not None:
            gathered(name)
