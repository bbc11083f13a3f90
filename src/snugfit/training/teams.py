"""The trainer over several processes. Its steps and checkpoints are those of a single one."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from snugfit.training import checkpoint
from snugfit.training.distributed.process_group import ProcessGroup
from snugfit.training.trainer import Batch, Step, Trainer


class DistributedTrainer(Trainer[Batch]):
    """Each process holds the whole model, and is given its own part of a step, which may be none.

    Only rank 0 reads and writes checkpoints, so machines need not share a disk.
    """

    def __init__(
        self,
        group: ProcessGroup,
        seed: int,
        model: nn.Module,
        loss: Callable[[Batch], Tensor],
        **options: Any,
    ) -> None:
        super().__init__(model, loss, **options)
        self._group, self._seed = group, seed

    def step(self, micro_batches: Iterable[Batch]) -> Step:
        # Dropout differs between processes, yet a checkpoint needs no state of each.
        entropy = np.random.SeedSequence([self._seed, self.steps_done, self._group.rank])
        torch.manual_seed(int(entropy.generate_state(1)[0]))
        return super().step(micro_batches)

    def _pooled(
        self, total: Tensor, count: int, gradients: dict[str, Tensor]
    ) -> tuple[Tensor, int, dict[str, Tensor]]:
        counts, unused = zip(
            *self._group.all_gather((count, self._masters.keys() - gradients)), strict=True
        )
        idle = set.intersection(*unused)  # these get no update, as in one process
        gradients = {
            name: gradients[name] if name in gradients else torch.zeros_like(weight)
            for name, weight in self._masters.items()
            if name not in idle
        }
        self._group.all_reduce([total, *gradients.values()])
        return total, sum(counts), gradients

    def _sum(self, value: float) -> float:
        return sum(self._group.all_gather(value))

    def _write(self, folder: Path, tensors: dict[str, Tensor], state: Mapping[str, Any]) -> None:
        if self._group.is_rank_0:
            checkpoint.write(folder, tensors, state)
        self._group.broadcast()

    def _read(self, folder: Path) -> dict[str, Any]:
        state = self._group.broadcast(super()._read(folder) if self._group.is_rank_0 else None)
        for tensor in self._tensors().values():
            self._group.broadcast_tensor(tensor)
        return state
