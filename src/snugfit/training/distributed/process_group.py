"""The processes that work on one job, and what they tell each other."""

import os
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from snugfit import hardware
from snugfit.checkpoints.weights import Whole
from snugfit.errors import SnugfitError
from snugfit.progress import silenced
from snugfit.training.distributed.place import RENDEZVOUS, place
from snugfit.training.distributed.rendezvous import rendezvous

Value = TypeVar("Value")

_BUCKET_BYTES = 64 << 20
_IDLE_BYTES = 100 << 20  # the least that a process with PyTorch takes, shared libraries apart
_HEAD_START_SECONDS = 5


class LostProcess(SnugfitError):
    """Not the cause of a failure, but how the other processes learn of it."""


@dataclass(frozen=True)
class ProcessGroup:
    """Every process calls the same methods in the same order. A group of one sends nothing."""

    rank: int = 0
    size: int = 1
    per_node: int = 1

    @property
    def is_rank_0(self) -> bool:
        """Rank 0 alone writes files and logs."""
        return self.rank == 0

    def all_gather(self, value: Value) -> list[Value]:
        """Each process's `value`, by rank."""
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Any = None) -> Any:
        """Rank 0's `value`. The others wait for it."""
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, 0)
        return box[0]

    def on_rank_0(self, job: Callable[[], Value]) -> Value:
        """Run `job` on rank 0. Every process gets its result, or raises its SnugfitError."""
        try:
            outcome = job() if self.is_rank_0 else None
        except SnugfitError as refusal:
            self.broadcast(refusal)
            raise
        if isinstance(shared := self.broadcast(outcome), SnugfitError):
            raise shared
        return shared

    def gathering(self, tensors: Mapping[str, Tensor], job: Callable[[Whole], None]) -> None:
        """Run `job` on rank 0, with a function that makes any one of `tensors` whole.

        The other processes wait, and join the all-gather of each sharded tensor that it names.
        """
        names = {id(tensor): name for name, tensor in tensors.items()}

        def all_gather(name: str) -> Tensor:
            return tensors[name].detach().full_tensor()  # type: ignore[attr-defined]

        def whole(tensor: Tensor) -> Tensor:
            if is_sharded(tensor):
                return all_gather(self.broadcast(names[id(tensor)]))
            return tensor.detach()

        if self.is_rank_0:
            job(whole)
            self.broadcast(None)
        else:
            while (name := self.broadcast()) is not None:
                all_gather(name)

    def broadcast_tensor(self, tensor: Tensor) -> None:
        if self.size > 1:
            dist.broadcast(tensor, 0)

    def all_reduce(self, tensors: Sequence[Tensor]) -> None:
        """Replace contiguous tensors of one type by their sums, in a few large messages."""
        for bucket in _buckets(tensors) if self.size > 1 else ():
            parts = [tensor.view(-1) for tensor in bucket]
            flat = torch.cat(parts) if len(parts) > 1 else parts[0]
            dist.all_reduce(flat)
            if len(parts) > 1:
                torch._foreach_copy_(parts, flat.split([len(part) for part in parts]))


def is_sharded(tensor: Tensor) -> bool:
    return hasattr(tensor, "to_local")  # it is a DTensor, a class that takes a second to import


def local_shard(tensor: Any) -> Tensor:
    """This process's slice of a sharded tensor, or all of any other."""
    return tensor.to_local() if is_sharded(tensor) else tensor


def _buckets(tensors: Sequence[Tensor]) -> Iterator[list[Tensor]]:
    bucket: list[Tensor] = []
    size = 0
    for tensor in tensors:
        if bucket and size + tensor.nbytes > _BUCKET_BYTES:
            yield bucket
            bucket, size = [], 0
        bucket.append(tensor)
        size += tensor.nbytes
    yield bucket


def expected_group(processes: int | None, device: torch.device) -> ProcessGroup:
    """The group that `processes` will form. Refuses one whose part this machine cannot run."""
    here = place()
    if (processes or 1) == 1:
        return ProcessGroup()
    if here.processes not in (1, processes):
        raise SnugfitError(
            f"--processes is {processes}, but torchrun started {here.processes}; leave it out."
        )
    assert processes
    group = ProcessGroup(
        here.rank, processes, here.processes_per_node if here.processes > 1 else processes
    )
    if device.type not in ("cpu", "cuda") or device.index is not None:
        raise SnugfitError(
            f"Several processes cannot share --device {device}; use cpu or cuda, and choose "
            "among GPUs with CUDA_VISIBLE_DEVICES."
        )
    if device.type == "cuda" and group.per_node > (gpus := torch.cuda.device_count()):
        raise SnugfitError(
            f"{group.per_node} processes need a GPU each, and this machine has {gpus}; start "
            "fewer, or use --device cpu."
        )
    if here.processes == 1 and processes * _IDLE_BYTES > (free := hardware.free_memory()):
        raise SnugfitError(
            f"{processes:,} processes cannot start in the {hardware.format_size(free)} of memory "
            "that is free; lower --processes."
        )
    return group


@contextmanager
def joined(group: ProcessGroup, device: torch.device, remedy: str) -> Iterator[None]:
    """Join the process group. Inside, `cuda` is this process's own GPU, and only rank 0 logs."""
    if group.size == 1:
        yield
        return
    own = place().local_rank
    device = torch.device("cuda", own) if device.type == "cuda" else device
    try:
        with silenced(not group.is_rank_0), rendezvous(device):
            try:
                yield
            except SnugfitError:
                # Most errors occur in all processes. The first reports, then torchrun ends all.
                if own and RENDEZVOUS not in os.environ:
                    time.sleep(_HEAD_START_SECONDS)
                raise
    except RuntimeError as error:
        if not isinstance(error, dist.DistError) and "gloo" not in str(error).lower():
            raise
        detail = str(error).strip().partition("\n")[0].rpartition("] ")[2].partition(". ")[0]
        raise LostProcess(
            f"Process {group.rank} lost touch with the others ({detail:.120}); {remedy}."
        ) from error
