"""The trainer for a model that FSDP2 has sharded."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.training import checkpoint
from snugfit.training.distributed import sharding
from snugfit.training.teams import DistributedTrainer
from snugfit.training.trainer import Batch


class ShardedTrainer(DistributedTrainer[Batch]):
    """Each process updates its own slices. All must run the same number of passes."""

    _own = staticmethod(sharding.own_part)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        loss = super().evaluate(batches)
        model: Any = self._model
        model.reshard()  # the outermost weights stay whole for a backward pass
        return loss

    def _pooled(
        self, total: Tensor, count: int, gradients: dict[str, Tensor]
    ) -> tuple[Tensor, int, dict[str, Tensor]]:
        """FSDP has summed the gradients. It may also have moved the slices, to pad them."""
        self._masters |= {name: self._own(p.detach()) for name, p in self._parameters.items()}
        self._group.all_reduce([total])
        return total, int(self._sum(count)), gradients

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        square = super()._norm(gradients).square()
        self._group.all_reduce([square])
        return square.sqrt()

    def _write(self, folder: Path, tensors: dict[str, Tensor], state: Mapping[str, Any]) -> None:
        tensors = tensors | self._sharded(tensors)
        sharding.lend(
            self._group, tensors, lambda whole: checkpoint.write(folder, tensors, state, whole)
        )

    def _read(self, folder: Path) -> dict[str, Any]:
        group, tensors = self._group, self._tensors()
        state = group.broadcast(checkpoint.read_state(folder) if group.is_rank_0 else None)
        sharded = self._sharded(tensors)
        counts = {name: tensor for name, tensor in tensors.items() if name not in sharded}
        if group.is_rank_0:
            checkpoint.read_into(folder, counts)
        for count in counts.values():
            group.broadcast_tensor(count)
        for name, tensor in sharded.items():
            whole = torch.empty(tensor.shape, dtype=tensor.dtype, device=self._device)
            if group.is_rank_0:
                checkpoint.read_into(folder, {name: whole})
            sharding.scatter(whole, tensor)
        return state

    def _sharded(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """The weights and moments among `tensors`, as the slices that they are."""
        return {
            name: sharding.as_part_of(tensor, like)
            for name, tensor in tensors.items()
            if tensor.ndim and (like := self._parameters.get(name.partition("/")[2])) is not None
        }
