"""Files whose every byte has a known place, filled in the order that suits the source."""

import os
import threading
import zlib
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from snugfit.checkpoints.streaming.lazy import BLOCK_BYTES, InFile, LazyTensor
from snugfit.progress import progress

_THREADS = 4  # reading, checksums and writing all release the interpreter


@dataclass
class Slot:
    position: int
    tensor: LazyTensor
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

    def add_tensor(self, tensor: LazyTensor) -> Slot:
        self.slots.append(Slot(self.size, tensor))
        self.size += tensor.nbytes
        return self.slots[-1]


def write_files(files: Mapping[Path, FilePlan], label: str = "Writing") -> None:
    for path, plan in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            for position, content in plan.texts:
                file.seek(position)
                file.write(content)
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
