"""Safetensors files, read one tensor at a time.

The `safetensors` reader maps a whole file, and every page that was touched stays resident until
the file is closed. Here each tensor has a mapping of its own, which goes when the tensor does.
"""

import json
import math
import mmap
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from snugfit.errors import SnugfitError, unreadable

_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_CHECK_VALUES = 1 << 24
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16}
_INTEGERS = {"U8": torch.uint8, "I8": torch.int8, "I32": torch.int32, "I64": torch.int64}
_FLOAT8 = {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_OTHERS = {"F64": torch.float64, "I16": torch.int16, "BOOL": torch.bool}
ALL_DTYPES = _DTYPES | _INTEGERS | _FLOAT8 | _OTHERS  # what can be copied, if not computed with

# Makes a tensor whole for writing, where processes hold a slice each.
Whole = Callable[[Tensor], Tensor]


class Entry(NamedTuple):
    path: Path
    dtype: str  # as the file spells it
    shape: tuple[int, ...]
    start: int
    end: int


class Weights:
    """The tensors of a checkpoint's files. Opening reads and checks only the headers."""

    def __init__(self, paths: Iterable[Path], integers: bool = False) -> None:
        self.entries: dict[str, Entry] = {}
        self._dtypes = _DTYPES | _INTEGERS if integers else _DTYPES
        for path in paths:
            for name, entry in _read_header(path).items():
                if (first := self.entries.setdefault(name, entry)) is not entry:
                    raise SnugfitError(f"Tensor {name!r} is in both {first.path} and {path}.")

    def dtype(self, name: str) -> torch.dtype:
        entry = self.entries[name]
        if entry.dtype not in self._dtypes:
            raise SnugfitError(
                f"{entry.path}: tensor {name!r} has type {entry.dtype}; weights must be fp32, "
                "bf16 or fp16, so use the unquantized model."
            )
        dtype = self._dtypes[entry.dtype]
        if math.prod(entry.shape) * dtype.itemsize != entry.end - entry.start:
            raise SnugfitError(f"{entry.path} is damaged: {name!r} is not the size of its shape.")
        return dtype

    def map(self, name: str) -> Tensor:
        """The tensor, unchecked and backed by the file: only pages that are used take memory."""
        return self.map_releasably(name)[0]

    def map_releasably(self, name: str) -> tuple[Tensor, Callable[[], None]]:
        """Also a function that gives the used pages back, and with them any change to them."""
        entry, dtype = self.entries[name], self.dtype(name)
        if entry.start == entry.end or entry.start % dtype.itemsize:
            return self._copy(name), lambda: None
        lead = entry.start % mmap.ALLOCATIONGRANULARITY
        first = entry.start - lead
        with entry.path.open("rb") as file:
            pages = mmap.mmap(
                file.fileno(), entry.end - first, access=mmap.ACCESS_COPY, offset=first
            )

        def release() -> None:
            if hasattr(mmap, "MADV_DONTNEED"):
                pages.madvise(mmap.MADV_DONTNEED)

        return torch.frombuffer(pages, dtype=dtype, offset=lead).view(entry.shape), release

    def read(self, name: str) -> Tensor:
        """The tensor in memory of its own, checked to be finite."""
        tensor = self._copy(name)
        check_finite(tensor, name)
        return tensor

    def check(self, name: str) -> None:
        """Check that a tensor is finite without ever holding more than a piece of it."""
        for start in range(0, math.prod(self.entries[name].shape), _CHECK_VALUES):
            check_finite(self.map(name).view(-1)[start : start + _CHECK_VALUES], name)

    def _copy(self, name: str) -> Tensor:
        entry = self.entries[name]
        tensor = torch.empty(entry.shape, dtype=self.dtype(name))
        with entry.path.open("rb") as file:
            file.seek(entry.start)
            if file.readinto(tensor.view(-1).view(torch.uint8).numpy().data) != tensor.nbytes:
                raise SnugfitError(f"{entry.path} changed while it was being read.")
        return tensor


def check_finite(tensor: Tensor, name: str) -> None:
    # The extremes carry any NaN or Inf, and need no mask the size of the tensor.
    if tensor.numel() and not all(map(math.isfinite, torch.aminmax(tensor.detach()))):
        raise SnugfitError(f"Tensor {name!r} holds NaN or Inf values: the weights are damaged.")


def refuse_mismatch(where: object, missing: Collection[str], unused: Collection[str]) -> None:
    """Weights load whole or not at all: a tensor left out on either side would spoil the model."""
    faults = [
        f"{fault} {min(names)!r}" + (f" and {len(names) - 1} more" if len(names) > 1 else "")
        for fault, names in {"it lacks": missing, "nothing uses": unused}.items()
        if names
    ]
    if faults:
        raise SnugfitError(f"{where} does not match the model's config: {'; '.join(faults)}.")


def write_safetensors(
    path: Path, tensors: Mapping[str, Tensor], whole: Whole = Tensor.detach
) -> None:
    """`whole` gives a tensor's values, if other processes hold some of them."""
    with safetensors_writer(path, tensors) as write:
        for name, tensor in tensors.items():
            write(name, whole(tensor))


def safetensors_header(layout: Mapping[str, Any]) -> tuple[bytes, dict[str, int]]:
    """For values with a tensor's `shape`, `dtype` and `nbytes`; and where each starts after it."""
    spellings = {dtype: spelling for spelling, dtype in ALL_DTYPES.items()}
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, like in sorted(layout.items(), key=lambda pair: -pair[1].dtype.itemsize):  # aligned
        if like.dtype not in spellings:
            raise SnugfitError(f"{name!r} has the type {like.dtype}, which cannot be written.")
        starts[name], end = end, end + like.nbytes
        header[name] = {
            "dtype": spellings[like.dtype],
            "shape": like.shape,
            "data_offsets": (starts[name], end),
        }
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text, starts


@contextmanager
def safetensors_writer(
    path: Path, layout: Mapping[str, Tensor]
) -> Iterator[Callable[[str, Tensor], None]]:
    """Yield a function that takes each tensor of `layout` once, in any order.

    `layout` gives only shapes and types, so meta tensors do. A full disk raises `OSError`.
    """
    header, starts = safetensors_header(dict(sorted(layout.items())))

    def write(name: str, tensor: Tensor) -> None:
        if (tensor.shape, tensor.dtype) != (layout[name].shape, layout[name].dtype):
            raise ValueError(f"{name} is not of the shape and type that were announced")
        file.seek(len(header) + starts.pop(name))
        file.write(tensor.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)

    with path.open("wb") as file:
        file.write(header)
        yield write
    if starts:
        raise ValueError(f"{min(starts)} was never written")


def _read_header(path: Path) -> dict[str, Entry]:
    try:
        size = path.stat().st_size
        with path.open("rb") as file:
            prefix = file.read(8)
            length = int.from_bytes(prefix, "little")
            if prefix == b"version ":
                raise SnugfitError(
                    f"{path} is a Git LFS pointer; run `git lfs pull` in its folder."
                )
            if length > min(_MAX_HEADER_BYTES, size - 8):
                raise SnugfitError(f"{path} is truncated or not safetensors; download it again.")
            header = json.loads(file.read(length))
        entries = {}
        for name, fields in header.items():
            if name != "__metadata__":
                start, end = (8 + length + int(offset) for offset in fields["data_offsets"])
                shape = tuple(map(int, fields["shape"]))
                if not 8 + length <= start <= end or any(side < 0 for side in shape):
                    raise ValueError(name)
                entries[name] = Entry(path, str(fields["dtype"]), shape, start, end)
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise SnugfitError(
            f"{path} has a damaged safetensors header; download it again."
        ) from error
    needed = max((entry.end for entry in entries.values()), default=0)
    if needed > size:
        raise SnugfitError(
            f"{path} is truncated ({size:,} of {needed:,} bytes); download it again."
        )
    return entries
