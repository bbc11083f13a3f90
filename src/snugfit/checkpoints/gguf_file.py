"""GGUF files, written and read one tensor at a time."""

import math
import struct
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from gguf import GGUFValueType
from torch import Tensor

FLOATS = {Type.F32: torch.float32, Type.F16: torch.float16, Type.BF16: torch.bfloat16}
_SCALARS = dict(enumerate("BbHhIif?")) | {10: "Q", 11: "q", 12: "d"}  # by GGUFValueType
_PANEL = 1 << 22

Value = bool | int | float | str | list[Any]


class Entry(NamedTuple):
    type: Type
    shape: tuple[int, ...]  # in PyTorch's order

    @property
    def nbytes(self) -> int:
        weights, size = gguf.GGML_QUANT_SIZES[self.type]
        return math.prod(self.shape) // weights * size


def write_gguf(
    path: Path,
    architecture: str,
    metadata: Mapping[str, Value],
    entries: Mapping[str, Entry],
    read: Callable[[str], Tensor],
) -> None:
    """`{arch}` in a key stands for the architecture. `read` gives a tensor's bytes, in any type."""
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        kind = GGUFValueType.UINT32 if type(value) is int else GGUFValueType.get_type(value)
        writer.add_key_value(key.format(arch=architecture), value, kind)
    for name, entry in entries.items():
        writer.add_tensor_info(name, entry.shape, np.dtype(np.float32), entry.nbytes, entry.type)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name in entries:
            writer.write_tensor_data(read(name).contiguous().view(-1).view(torch.uint8).numpy())
    finally:
        writer.close()


class GgufFile:
    """For files that we wrote. `gguf.GGUFReader` makes two arrays for every token and merge,
    which takes longer than the rest of an export.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.entries: dict[str, Entry] = {}
        self._offsets: dict[str, int] = {}
        with path.open("rb") as file:
            _, _, tensors, keys = _unpack(file, "4sIQQ")
            self.metadata = {_text(file): _value(file, *_unpack(file, "I")) for _ in range(keys)}
            for _ in range(tensors):
                name, (dimensions,) = _text(file), _unpack(file, "I")
                *shape, kind, self._offsets[name] = _unpack(file, f"{dimensions}QIQ")
                self.entries[name] = Entry(Type(kind), tuple(reversed(shape)))
            self._start = gguf.GGUFWriter.ggml_pad(file.tell(), gguf.GGUF_DEFAULT_ALIGNMENT)

    def read(self, name: str) -> Tensor:
        return torch.cat(list(self.panels(name)))

    def panels(self, name: str) -> Iterator[Tensor]:
        """A few rows at a time, as numbers. The `gguf` package decodes quantized types."""
        kind, (rows, *rest) = self.entries[name]
        step = max(1, _PANEL // math.prod(rest))
        with self.path.open("rb") as file:
            file.seek(self._start + self._offsets[name])
            for first in range(0, rows, step):
                panel = Entry(kind, (min(step, rows - first), *rest))
                stored = np.frombuffer(bytearray(file.read(panel.nbytes)), np.uint8)
                if kind in FLOATS:
                    yield torch.from_numpy(stored).view(FLOATS[kind]).view(panel.shape)
                else:
                    yield torch.from_numpy(gguf.dequantize(stored, kind)).view(panel.shape)


def _unpack(file: IO[bytes], layout: str) -> tuple[Any, ...]:
    return struct.unpack(f"<{layout}", file.read(struct.calcsize(f"<{layout}")))


def _text(file: IO[bytes]) -> str:
    return file.read(*_unpack(file, "Q")).decode()


def _value(file: IO[bytes], kind: int) -> Any:
    if kind == GGUFValueType.STRING:
        return _text(file)
    if kind == GGUFValueType.ARRAY:
        kind, count = _unpack(file, "IQ")
        return [_value(file, kind) for _ in range(count)]
    return _unpack(file, _SCALARS[kind])[0]
