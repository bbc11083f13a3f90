"""The bytes of tensors that are alive, on any device."""

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class LiveBytes(TorchDispatchMode):
    """Counts what operations return while it is on. A kernel's own scratch memory is not seen.

    Past `limit` it raises MemoryError, where the system would have killed the process.
    """

    def __init__(self, existing: Iterable[Tensor], limit: float) -> None:
        super().__init__()
        self.now = self.peak = 0
        self._limit = limit
        self._seen = weakref.WeakSet(tensor.untyped_storage() for tensor in existing)

    def __torch_dispatch__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        result = function(*arguments, **keywords or {})
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor) and (storage := leaf.untyped_storage()) not in self._seen:
                self._seen.add(storage)
                self.now += storage.nbytes()
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.now)
        if self.now > self._limit:
            raise MemoryError
        return result

    def _free(self, size: int) -> None:
        self.now -= size
