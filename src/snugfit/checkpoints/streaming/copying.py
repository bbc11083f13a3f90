"""Writing files whose every byte has a planned place, so that tensors may come in any order.

`write_files` copies lazy tensors in the order of their source. With `filling`, the caller hands
over each tensor as it is made.
"""

import os
import threading
import zlib
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path
from typing import IO

import numpy as np
import torch
from torch import Tensor

from snugfit.checkpoints.streaming.lazy import BLOCK_BYTES, InFile, LazyTensor
from snugfit.progress import progress

_THREADS = 4  # reading, checksums and writing all release the GIL

WriteTensor = Callable[[str, Tensor], None]


@dataclass
class Slot:
    position: int
    tensor: LazyTensor
    name: str
    checksums: list[int] = field(default_factory=list)  # where its CRC-32 goes


@dataclass
class FilePlan:
    size: int = 0
    texts: list[tuple[int, bytes]] = field(default_factory=list)
    slots: list[Slot] = field(default_factory=list)

    @classmethod
    def holding(cls, content: bytes) -> "FilePlan":
        return cls(len(content), [(0, content)])

    def add_bytes(self, content: bytes) -> None:
        self.texts.append((self.size, content))
        self.size += len(content)

    def add_tensor(self, tensor: LazyTensor, name: str = "") -> Slot:
        self.slots.append(Slot(self.size, tensor, name))
        self.size += tensor.nbytes
        return self.slots[-1]


@contextmanager
def filling(files: Mapping[Path, FilePlan]) -> Iterator[WriteTensor]:
    """Yield a function that takes the values of each named slot once."""
    _create(files)
    slots = {slot.name: (path, slot) for path, plan in files.items() for slot in plan.slots}

    @lru_cache(1)  # there may be more shards than file descriptors
    def opened(path: Path) -> IO[bytes]:
        stack.close()
        return stack.enter_context(path.open("r+b"))

    def write(name: str, tensor: Tensor) -> None:
        path, slot = slots.pop(name)
        if (tensor.shape, tensor.dtype) != (slot.tensor.shape, slot.tensor.dtype):
            raise ValueError(f"{name} is not of the shape and type that were announced")
        file = opened(path)
        file.seek(slot.position)
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    with ExitStack() as stack:
        yield write
    if slots:
        raise ValueError(f"{min(slots)} was never written")


def write_files(files: Mapping[Path, FilePlan], label: str = "Writing") -> None:
    _create(files)
    jobs = [(path, slot) for path, plan in files.items() for slot in plan.slots]
    # The ranks that share a tensor take their parts in turn, so the source is read only once.
    jobs.sort(key=lambda job: _source_order(job[1].tensor))
    threads = 1 if any(slot.tensor.is_computed for _, slot in jobs) else _THREADS
    lock, stopped = threading.Lock(), threading.Event()
    total = sum(slot.tensor.nbytes for _, slot in jobs)
    with progress(label, total, "B") as advance, ThreadPoolExecutor(threads) as pool:

        def report(done: int) -> None:
            if stopped.is_set():
                raise InterruptedError
            with lock:
                advance(done)

        try:
            for job in as_completed([pool.submit(_fill, *job, report) for job in jobs]):
                job.result()
        finally:
            stopped.set()
            pool.shutdown(cancel_futures=True)


def _create(files: Mapping[Path, FilePlan]) -> None:
    for path, plan in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for position, content in plan.texts:
                file.seek(position)
                file.write(content)


def _source_order(tensor: LazyTensor) -> tuple[str, int]:
    storages = (piece.storage for piece in tensor.pieces)
    places = ((str(s.path) if isinstance(s, InFile) else "", s.position) for s in storages)
    return min(places, default=("", 0))


def _fill(path: Path, slot: Slot, report: Callable[[int], None]) -> None:
    buffer, checksum = np.empty(min(BLOCK_BYTES, slot.tensor.nbytes), np.uint8), 0
    with path.open("r+b") as file:
        file.seek(slot.position)
        for block in slot.tensor.blocks():
            content = block.read_bytes(buffer).data
            if slot.checksums:
                checksum = zlib.crc32(content, checksum)
            file.write(content)
            report(len(content))
        for position in slot.checksums:
            file.seek(position)
            file.write(checksum.to_bytes(4, "little"))
        if slot.tensor.nbytes >= BLOCK_BYTES and hasattr(os, "posix_fadvise"):
            # Starts the disk on these pages now, which leaves little for the final flush.
            os.posix_fadvise(
                file.fileno(), slot.position, slot.tensor.nbytes, os.POSIX_FADV_DONTNEED
            )
