"""Large CPU tensors that reuse their memory.

The C allocator gives such blocks back to the system, and the page faults of taking them again
cost a third of a step. Here a block returns to a pool when its last tensor is gone.
"""

import bisect
import contextlib
import mmap
import threading
import weakref

import torch
from torch import Tensor

_SMALLEST = 128 << 10  # below this the C allocator keeps its blocks too


class Pool:
    def __init__(self) -> None:
        self._idle: list[mmap.mmap] = []  # sorted by size
        # Finalizers run at any moment, on any thread, so they only append here and take no lock.
        self._returned: list[mmap.mmap] = []
        self._lock = threading.Lock()

    def empty(self, rows: int, width: int, dtype: torch.dtype) -> Tensor:
        size = rows * width * dtype.itemsize
        if size < _SMALLEST:
            return torch.empty((rows, width), dtype=dtype, device="cpu")
        with self._lock:
            block = self._take(size)
        lease = memoryview(block)  # the tensor's storage holds the only reference to this
        weakref.finalize(lease, self._returned.append, block).atexit = False
        storage = torch.frombuffer(lease, dtype=dtype, count=rows * width).untyped_storage()
        # Not a view: autograd forbids changing in place a view that a custom function returned.
        return torch.empty(0, dtype=dtype, device="cpu").set_(storage, 0, (rows, width), (width, 1))

    def _take(self, size: int) -> mmap.mmap:
        while self._returned:
            bisect.insort_left(self._idle, self._returned.pop(0), key=len)
        # The smallest that fits and, among equals, the one most likely to be in cache still.
        at = bisect.bisect_left(self._idle, size, key=len)
        if at < len(self._idle):
            return self._idle.pop(at)
        # Batches vary in length. Outgrown blocks make way, or every length would keep its own.
        freed = 0
        while self._idle and freed < size:
            freed += len(self._idle.pop())
        block = mmap.mmap(-1, size + size // 8, access=mmap.ACCESS_COPY)
        # Products write columns, which touches a new 4 KiB page with every row.
        with contextlib.suppress(AttributeError, OSError):
            block.madvise(mmap.MADV_HUGEPAGE)
        return block


empty = Pool().empty
