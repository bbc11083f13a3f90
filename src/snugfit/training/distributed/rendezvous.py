"""Starting `torch.distributed` among the processes of `torchrun` or `--processes`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from snugfit.training.distributed.place import RENDEZVOUS, place

# Machines download and read a large model at different speeds. A process that dies is noticed
# at once, by its closed connections.
_TIMEOUT = timedelta(hours=1)


@contextmanager
def rendezvous(device: torch.device) -> Iterator[None]:
    """Initialize the default process group, even for one process, unless it exists already."""
    on_gpu = device.type == "cuda"
    if on_gpu and device.index is not None:
        torch.cuda.set_device(device)
    if dist.is_initialized():
        yield
        return
    # Beside NCCL, gloo carries what the hosts tell each other without waiting for their GPUs.
    backend = "cpu:gloo,cuda:nccl" if on_gpu else "gloo"
    rank, size, *_ = place()
    store: Any = None  # torchrun's own
    if size == 1:
        store = dist.HashStore()  # type: ignore[attr-defined]
    elif RENDEZVOUS in os.environ:
        store = dist.FileStore(os.environ[RENDEZVOUS], size)  # type: ignore[attr-defined]
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=_TIMEOUT)
    try:
        yield
    except BaseException:
        # NCCL's orderly end waits for the others, which may be waiting for this one.
        (dist.distributed_c10d._abort_process_group if on_gpu else dist.destroy_process_group)()
        raise
    dist.destroy_process_group()
