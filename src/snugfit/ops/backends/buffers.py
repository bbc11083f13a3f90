"""Large CPU tensors that reuse their memory.

The C allocator gives such blocks back to the system, and the page faults of taking them again
cost a third of a step. Here a block returns to a pool when its last tensor is gone.
"""

import contextlib
import mmap
import threading
import weakref
from collections.abc import Iterator

import torch
from torch import Tensor

_CPU = torch.device("cpu")
_SMALLEST = 128 << 10  # below this the C allocator keeps its blocks too


class Pool:
    """Blocks are kept apart by row size. Batches vary in length, so a block is often larger than
    its tensor; but one that served a wider tensor would waste its resident pages in every batch.
    """

    def __init__(self) -> None:
        # Finalizers run at any moment, on any thread, so they only append and take no lock.
        self._idle: dict[int, list[mmap.mmap]] = {}
        self._lock = threading.Lock()

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        row_size = width * dtype.itemsize
        if rows * row_size < _SMALLEST:
            return torch.empty(rows, width, dtype=dtype, device=_CPU)
        with self._lock:
            idle = self._idle.setdefault(row_size, [])
            block = idle.pop() if idle else None  # the one most likely to be in cache still
        if block is None or len(block) < rows * row_size:
            block = _map(rows * row_size)
        lease = memoryview(block)  # the tensor's storage holds the only reference to this
        weakref.finalize(lease, idle.append, block).atexit = False
        # Not a view: autograd forbids changing in place a view that a custom function returned.
        return torch.frombuffer(lease, dtype=dtype, count=rows * width).resize_(rows, width)

    def release(self) -> None:
        """Give the memory back to the system: idle blocks now, the others when their tensors go."""
        with self._lock:
            for blocks in self._idle.values():
                blocks.clear()
            self._idle = {}


def _map(size: int) -> mmap.mmap:
    block = mmap.mmap(-1, size + size // 8, access=mmap.ACCESS_COPY)  # room for a longer batch
    # A matmul writes columns, which touches a new 4 KiB page with every row.
    with contextlib.suppress(AttributeError, OSError):
        block.madvise(mmap.MADV_HUGEPAGE, 0, size)
    return block


_pool = Pool()
empty = _pool.empty


@contextlib.contextmanager
def releasing_buffers() -> Iterator[None]:
    """Around a whole job, so that a long-lived process does not keep its activations' memory."""
    try:
        yield
    finally:
        _pool.release()
