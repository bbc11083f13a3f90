"""Timing the collectives of the process group."""

import time
from collections.abc import Callable
from statistics import quantiles
from typing import Any

import torch
import torch.distributed as dist

from snugfit.checkpoints.profile import Collective, Operation

_SIZES = (1 << 12, 1 << 16, 1 << 20, 1 << 22, 1 << 24, 1 << 26)
_ACCELERATOR_SIZES = (*_SIZES, 1 << 28)
_BYTES_IN_A_SAMPLE, _MOST_CALLS = 1 << 24, 16


def measure_collectives(device: torch.device, repeats: int) -> list[Collective]:
    """Every rank must call this. Each operation runs over all of them."""
    found, processes = [], dist.get_world_size()
    for size in _SIZES if device.type == "cpu" else _ACCELERATOR_SIZES:
        whole = torch.zeros(-(-size // 4 // processes) * processes, device=device)
        calls = min(max(_BYTES_IN_A_SAMPLE // size, 1), _MOST_CALLS)
        for operation, run in _operations(whole).items():
            _, *samples = (_seconds(run, calls, device) for _ in range(repeats + 1))
            low, typical, high = quantiles(samples, n=4, method="inclusive")
            spread = (high - low) / typical
            found.append(Collective(operation, processes, whole.nbytes, typical, spread))
    return found


def _operations(whole: torch.Tensor) -> dict[Operation, Callable[[], Any]]:
    rank, processes = dist.get_rank(), dist.get_world_size()
    other, shard = torch.zeros_like(whole), whole[: len(whole) // processes].clone()

    def send() -> None:  # from each rank of the first half to one of the second
        half = processes // 2
        if rank < half:
            dist.send(whole, rank + half)
        elif rank < 2 * half:
            dist.recv(other, rank - half)

    return {
        "all_reduce": lambda: dist.all_reduce(whole),
        "all_gather": lambda: dist.all_gather_into_tensor(other, shard),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(shard, whole),
        "all_to_all": lambda: dist.all_to_all_single(other, whole),
        "send": send,
    }


def _seconds(run: Callable[[], Any], calls: int, device: torch.device) -> float:
    """For one call, on the slowest rank."""
    synchronize = torch.get_device_module(device).synchronize
    dist.barrier()
    synchronize()
    started = time.perf_counter()
    for _ in range(calls):
        run()
    synchronize()
    seconds = torch.tensor((time.perf_counter() - started) / calls, device=device)
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return seconds.item()
