"""A tensor that only knows where its values lie.

Cutting, joining and transposing rearrange a list of pieces and read nothing. A whole conversion
is thus worked out and checked first, and then copied in small blocks.
"""

import math
import mmap
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from io import FileIO
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.errors import SnugfitError, unreadable

BLOCK_BYTES = 4 << 20

Shape = tuple[int, ...]
Bits = NDArray[Any]  # values as unsigned integers of their width, which no copy can alter


class InFile(NamedTuple):
    path: Path
    position: int
    stamp: tuple[int, int]  # the size and mtime, to notice a file that was rewritten

    @classmethod
    def at(cls, path: Path, position: int) -> "InFile":
        return cls(path if path.is_absolute() else path.absolute(), position, _stamp(path.stat()))

    def copy(self, piece: "StridedBox", target: Bits) -> None:
        if not (piece.is_contiguous and target.flags.c_contiguous):
            target[...] = piece.within(*self.map(piece, target.itemsize, mmap.ACCESS_READ), target)
            return
        with self._opened() as file:
            file.seek(self.position + piece.start * target.itemsize)
            rest = target.reshape(-1).view(np.uint8).data
            while rest:
                if not (count := file.readinto(rest)):
                    raise ValueError
                rest = rest[count:]

    def map(self, piece: "StridedBox", itemsize: int, access: int) -> tuple[mmap.mmap, int]:
        """The pages that hold a piece, and where it starts in them."""
        start = self.position + piece.start * itemsize
        lead = start % mmap.ALLOCATIONGRANULARITY
        with self._opened() as file:
            size = lead + piece.span * itemsize
            return mmap.mmap(file.fileno(), size, access=access, offset=start - lead), lead

    @contextmanager
    def _opened(self) -> Iterator[FileIO]:
        try:
            with self.path.open("rb", buffering=0) as file:
                if _stamp(os.fstat(file.fileno())) != self.stamp:
                    raise ValueError
                yield file
        except OSError as error:
            raise unreadable(self.path, error) from error
        except ValueError:
            raise SnugfitError(f"{self.path} changed while it was being read.") from None


class Computed(NamedTuple):
    """Values that a function makes. It is called for every block, so it should cache."""

    make: Callable[[], Tensor]
    position: int  # computed tensors are asked for in this order

    def copy(self, piece: "StridedBox", target: Bits) -> None:
        values = self.make().detach().cpu().contiguous().view(-1).view(torch.uint8).numpy()
        target[...] = piece.within(values, piece.start * target.itemsize, target)


class StridedBox(NamedTuple):
    """A box of a tensor, and the strided values that fill it."""

    corner: Shape
    shape: Shape
    storage: InFile | Computed
    start: int  # in values, like the strides
    strides: Shape

    @property
    def span(self) -> int:
        return 1 + sum((n - 1) * step for n, step in zip(self.shape, self.strides, strict=True))

    @property
    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, _strides(self.shape), strict=True)
        return all(n == 1 or step == dense for n, step, dense in steps)

    def within(self, buffer: Any, offset: int, like: Bits) -> Bits:
        strides = [step * like.itemsize for step in self.strides]
        return np.ndarray(self.shape, like.dtype, buffer, offset, strides)


@dataclass(frozen=True)
class LazyTensor:
    """Its methods are named like a tensor's. What no piece covers is zero."""

    shape: Shape
    dtype: torch.dtype
    pieces: tuple[StridedBox, ...] = ()

    @classmethod
    def stored(
        cls,
        storage: InFile | Computed,
        shape: Shape,
        dtype: torch.dtype,
        start: int = 0,
        strides: Shape | None = None,
    ) -> "LazyTensor":
        piece = StridedBox((0,) * len(shape), shape, storage, start, strides or _strides(shape))
        return cls(shape, dtype, (piece,) if math.prod(shape) else ())

    @classmethod
    def of(cls, tensor: "Tensor | LazyTensor") -> "LazyTensor":
        if isinstance(tensor, LazyTensor):
            return tensor
        dense = tensor.detach().cpu().contiguous()
        return cls.stored(Computed(lambda: dense, 0), tuple(dense.shape), dense.dtype)

    @classmethod
    def assembled(cls, shape: Shape, parts: Sequence[tuple[Shape, "LazyTensor"]]) -> "LazyTensor":
        """Each part at its corner."""
        pieces = [
            piece._replace(corner=tuple(map(sum, zip(corner, piece.corner, strict=True))))
            for corner, part in parts
            for piece in part.pieces
        ]
        return cls(shape, parts[0][1].dtype, tuple(pieces))

    def __repr__(self) -> str:
        return f"LazyTensor({self.shape}, {self.dtype})"

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_computed(self) -> bool:
        return any(isinstance(piece.storage, Computed) for piece in self.pieces)

    def new_zeros(self, shape: Sequence[int]) -> "LazyTensor":
        return LazyTensor(tuple(shape), self.dtype)

    def narrow(self, dim: int, start: int, length: int) -> "LazyTensor":
        dim = _axis(dim, len(self.shape))
        if not 0 <= start <= start + length <= self.shape[dim]:
            raise IndexError(f"{start}:{start + length} is outside {self.shape}")
        pieces = []
        for corner, shape, storage, first, strides in self.pieces:
            low, high = max(corner[dim], start), min(corner[dim] + shape[dim], start + length)
            if low < high:
                first += (low - corner[dim]) * strides[dim]
                box = _with(corner, dim, low - start), _with(shape, dim, high - low)
                pieces.append(StridedBox(*box, storage, first, strides))
        return LazyTensor(_with(self.shape, dim, length), self.dtype, tuple(pieces))

    def select(self, dim: int, index: int) -> "LazyTensor":
        dim = _axis(dim, len(self.shape))
        return self.narrow(dim, index, 1)._axes(lambda sizes, _: sizes[:dim] + sizes[dim + 1 :])

    def unsqueeze(self, dim: int) -> "LazyTensor":
        dim = _axis(dim, len(self.shape) + 1)
        return self._axes(lambda sizes, new: (*sizes[:dim], new, *sizes[dim:]))

    def transpose(self, first: int, second: int) -> "LazyTensor":
        first, second = _axis(first, len(self.shape)), _axis(second, len(self.shape))
        return self._axes(
            lambda sizes, _: _with(_with(sizes, first, sizes[second]), second, sizes[first])
        )

    def _axes(self, change: Callable[[Shape, int], Shape]) -> "LazyTensor":
        pieces = (
            StridedBox(change(corner, 0), change(shape, 1), storage, start, change(strides, 0))
            for corner, shape, storage, start, strides in self.pieces
        )
        return replace(self, shape=change(self.shape, 1), pieces=tuple(pieces))

    def blocks(self, itemsize: int | None = None) -> Iterator["LazyTensor"]:
        """Consecutive parts of at most `BLOCK_BYTES`, were each value to take `itemsize`."""
        size = math.prod(self.shape) * (itemsize or self.dtype.itemsize)
        if size <= BLOCK_BYTES:
            yield self
        elif rows := BLOCK_BYTES // (size // self.shape[0]):
            for start in range(0, self.shape[0], rows):
                yield self.narrow(0, start, min(rows, self.shape[0] - start))
        else:
            for row in range(self.shape[0]):
                yield from self.select(0, row).blocks(itemsize)

    def read_bytes(self, buffer: Bits | None = None) -> Bits:
        """The values in row-major order, at the start of `buffer` if one is given."""
        raw = np.empty(self.nbytes, np.uint8) if buffer is None else buffer[: self.nbytes]
        bits = raw.view(f"u{self.dtype.itemsize}").reshape(self.shape)
        if sum(math.prod(piece.shape) for piece in self.pieces) < bits.size:
            raw.fill(0)
        for piece in self.pieces:
            sides = zip(piece.corner, piece.shape, strict=True)
            box: Any = (*(slice(at, at + n) for at, n in sides), ...)
            piece.storage.copy(piece, bits[box])
        return raw

    def read(self) -> Tensor:
        """The values, in memory."""
        tensor = torch.empty(self.shape, dtype=self.dtype)
        if self.nbytes:
            self.read_bytes(tensor.view(-1).view(torch.uint8).numpy())
        return tensor

    def map(self) -> Tensor:
        """The values, backed by their file if they lie there in one run, and else in memory.

        Only pages that are used take memory, and they go when the result does.
        """
        return self.map_releasably()[0]

    def map_releasably(self) -> tuple[Tensor, Callable[[], None]]:
        """Also a function that gives the used pages back, and with them any change to them."""
        match self.pieces:
            case [StridedBox(shape=self.shape, storage=InFile() as file) as piece] if (
                piece.is_contiguous and file.position % self.dtype.itemsize == 0
            ):
                pages, lead = file.map(piece, self.dtype.itemsize, mmap.ACCESS_COPY)
            case _:
                return self.read(), lambda: None

        def release() -> None:
            if hasattr(mmap, "MADV_DONTNEED"):
                pages.madvise(mmap.MADV_DONTNEED)

        return torch.frombuffer(pages, dtype=self.dtype, offset=lead).view(self.shape), release


def concatenated(parts: Sequence[LazyTensor], dim: int) -> LazyTensor:
    origin, placed, size = (0,) * len(parts[0].shape), [], 0
    for part in parts:
        placed.append((_with(origin, dim, size), part))
        size += part.shape[dim]
    return LazyTensor.assembled(_with(parts[0].shape, dim, size), placed)


def same_bits(first: LazyTensor, second: LazyTensor) -> bool:
    if (first.shape, first.dtype) != (second.shape, second.dtype):
        return False
    pairs = zip(first.blocks(), second.blocks(), strict=True)
    return first == second or all(np.array_equal(a.read_bytes(), b.read_bytes()) for a, b in pairs)


def _stamp(status: os.stat_result) -> tuple[int, int]:
    return status.st_size, status.st_mtime_ns


def _axis(dim: int, dimensions: int) -> int:
    """Negative ones count from the end."""
    return range(dimensions)[dim]


def _strides(shape: Shape) -> Shape:
    return tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))


def _with(sizes: Shape, dim: int, size: int) -> Shape:
    return (*sizes[:dim], size, *sizes[dim + 1 :])


def computed(
    layout: Mapping[str, Tensor], read: Callable[[str], Tensor], remembered: int = 1
) -> dict[str, LazyTensor]:
    """Tensors of the shapes and types in `layout`, which `read` makes when their turn comes."""
    read = lru_cache(remembered)(read)
    return {
        name: LazyTensor.stored(Computed(partial(read, name), turn), tuple(like.shape), like.dtype)
        for turn, (name, like) in enumerate(layout.items())
    }
