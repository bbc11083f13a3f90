"""The format of `torch.save`: an uncompressed zip of one pickle and each tensor's bytes."""

import io
import math
import struct
import zipfile
import zlib
from pathlib import Path
from typing import IO, Any

import torch
from torch import Tensor

from snugfit.checkpoints.streaming import pickles
from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.lazy import InFile, LazyTensor
from snugfit.checkpoints.streaming.pickles import Call, Inert, Named, Persistent
from snugfit.errors import SnugfitError, unreadable

_STORAGES = {
    "torch.DoubleStorage": torch.float64,
    "torch.FloatStorage": torch.float32,
    "torch.HalfStorage": torch.float16,
    "torch.BFloat16Storage": torch.bfloat16,
    "torch.LongStorage": torch.int64,
    "torch.IntStorage": torch.int32,
    "torch.ShortStorage": torch.int16,
    "torch.CharStorage": torch.int8,
    "torch.ByteStorage": torch.uint8,
    "torch.BoolStorage": torch.bool,
}
_TENSOR = "torch._utils._rebuild_tensor_v2"
_PARAMETERS = ("torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state")
_MOST_PICKLE_BYTES = 1 << 30
_ALIGNMENT = 64
_LOCAL = struct.Struct("<4s5H3I2H")
_CENTRAL = struct.Struct("<4s6H3I5H2I")
_IN_ZIP64 = 0xFFFFFFFF  # in place of a size or an offset
_ZIP64_VERSION = 45
_EARLIEST_DATE = 0x21
DAMAGE = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError, RecursionError)


def read_torch_file(path: Path, start: int = 0, length: int | None = None) -> Any:
    """What was saved, at `start` in the file. Tensors in its dicts are lazy; objects are inert."""
    try:
        with path.open("rb") as file:
            window = _Window(file, start, path.stat().st_size if length is None else length)
            return _Archive(path, window).content()
    except OSError as error:
        raise unreadable(path, error) from error
    except (*DAMAGE, zipfile.BadZipFile, struct.error, EOFError, RuntimeError):
        raise SnugfitError(
            f"{path} is truncated or damaged, or PyTorch 1.6 or later did not save it; "
            "copy it again."
        ) from None


class _Window(io.RawIOBase):
    """Part of a file, as a file."""

    def __init__(self, file: IO[bytes], start: int, length: int) -> None:
        self.file, self.start, self.length, self._at = file, start, length, 0

    def seek(self, offset: int, whence: int = 0) -> int:
        self._at = max(0, offset + (0, self._at, self.length)[whence])
        return self._at

    def readinto(self, buffer: Any) -> int:
        self.file.seek(self.start + self._at)
        content = self.file.read(max(0, min(len(buffer), self.length - self._at)))
        buffer[: len(content)] = content
        self._at += len(content)
        return len(content)


class _Archive:
    def __init__(self, path: Path, window: _Window) -> None:
        self._path, self._window, self._zip = path, window, zipfile.ZipFile(window)
        self._records = {each.filename.partition("/")[2]: each for each in self._zip.infolist()}
        self._dicts: dict[int, dict[Any, Any]] = {}

    def content(self) -> Any:
        if "byteorder" in self._records and self._small("byteorder") != b"little":
            raise SnugfitError(f"{self._path} was saved on a big-endian machine.")
        return self._resolved(pickles.loads(self._small("data.pkl")))

    def _record(self, name: str) -> zipfile.ZipInfo:
        if self._records[name].compress_type != zipfile.ZIP_STORED:
            raise SnugfitError(f"{self._path} is compressed; save it again with torch.save.")
        return self._records[name]

    def _small(self, name: str) -> bytes:
        record = self._record(name)
        if record.file_size > min(_MOST_PICKLE_BYTES, self._window.length):
            raise ValueError(name)
        position = self._position(record)
        self._window.seek(position)
        content = self._window.read(record.file_size) or b""
        if record.CRC not in (0, zlib.crc32(content)):  # PyTorch can be told to leave it out
            raise ValueError(name)
        return content

    def _position(self, record: zipfile.ZipInfo) -> int:
        self._window.seek(record.header_offset)
        signature, *_, name, extra = _LOCAL.unpack(self._window.read(_LOCAL.size) or b"")
        position = record.header_offset + _LOCAL.size + name + extra
        if signature != b"PK\3\4" or position + record.file_size > self._window.length:
            raise ValueError(record.filename)
        return position

    def _resolved(self, value: Any) -> Any:
        if isinstance(value, dict):
            if id(value) not in self._dicts:  # a pickle can name one dict many times
                self._dicts[id(value)] = {key: self._resolved(each) for key, each in value.items()}
            return self._dicts[id(value)]
        if isinstance(value, Inert) and value.path in _PARAMETERS:
            return self._resolved(value.arguments[0])
        if not isinstance(value, Inert) or value.path != _TENSOR:
            return value
        reference, start, shape, strides, *_ = value.arguments
        _, kind, key, *_ = reference.identity
        if kind.path not in _STORAGES:
            return value
        if not all(type(n) is int and n >= 0 for n in (start, *shape, *strides)):
            raise ValueError(key)
        record, dtype = self._record(f"data/{key}"), _STORAGES[kind.path]
        storage = InFile.at(self._path, self._window.start + self._position(record))
        tensor = LazyTensor.stored(storage, tuple(shape), dtype, start, tuple(strides))
        if any((start + p.span) * dtype.itemsize > record.file_size for p in tensor.pieces):
            raise ValueError(key)
        return tensor


def add_torch_file(plan: FilePlan, value: Any) -> None:
    """Append what `torch.save(value)` would write. Tensors may lie in nested dicts."""
    tensors: list[LazyTensor] = []
    keys: dict[int, str] = {}  # a tensor under two names is stored once
    kinds = {dtype: name for name, dtype in _STORAGES.items()}

    def described(each: Any) -> Any:
        if isinstance(each, dict):
            return {key: described(inner) for key, inner in each.items()}
        if not isinstance(each, LazyTensor | Tensor):
            return each
        if each.dtype not in kinds:
            raise SnugfitError(f"A tensor of type {each.dtype} cannot be written in this format.")
        shape = tuple(each.shape)
        if id(each) not in keys:
            keys[id(each)] = str(len(tensors))
            tensors.append(LazyTensor.of(each))
        identity = ("storage", Named(kinds[each.dtype]), keys[id(each)], "cpu", math.prod(shape))
        strides = tuple(math.prod(shape[dim + 1 :]) for dim in range(len(shape)))
        hooks = Call("collections.OrderedDict")
        return Call(_TENSOR, (Persistent(identity), 0, shape, strides, False, hooks))

    records: dict[str, bytes | LazyTensor] = {"data.pkl": pickles.dumps(described(value))}
    records |= {"byteorder": b"little", "version": b"3\n"}
    _add_zip(plan, records | {f"data/{index}": each for index, each in enumerate(tensors)})


def _add_zip(plan: FilePlan, records: dict[str, bytes | LazyTensor]) -> None:
    """`zipfile` writes from front to back; here every tensor's place is fixed before any is read.

    Sizes always go in the 64-bit fields, so that small files test the code for large ones.
    """
    origin, directory = plan.size, []
    for short_name, content in records.items():
        name, offset = f"archive/{short_name}".encode(), plan.size - origin
        size = len(content) if isinstance(content, bytes) else content.nbytes
        checksum = zlib.crc32(content) if isinstance(content, bytes) else 0
        sizes = _IN_ZIP64, _IN_ZIP64, len(name)
        shared = _ZIP64_VERSION, 0, 0, 0, _EARLIEST_DATE, checksum, *sizes  # in both headers
        extra = struct.pack("<2H2Q", 1, 16, size, size)
        gap = -(offset + _LOCAL.size + len(name) + len(extra) + 4) % _ALIGNMENT
        extra += b"FB" + struct.pack("<H", gap) + bytes(gap)
        plan.add_bytes(_LOCAL.pack(b"PK\3\4", *shared, len(extra)) + name + extra)
        slot = None
        if isinstance(content, bytes):
            plan.add_bytes(content)
        else:
            slot = plan.add_tensor(content)
            slot.checksums.append(origin + offset + 14)
        extra = struct.pack("<2H3Q", 1, 24, size, size, offset)
        header = _CENTRAL.pack(
            b"PK\1\2", _ZIP64_VERSION, *shared, len(extra), 0, 0, 0, 0, _IN_ZIP64
        )
        directory.append((header + name + extra, slot))
    start = plan.size - origin
    for entry, slot in directory:
        if slot:
            slot.checksums.append(plan.size + 16)
        plan.add_bytes(entry)
    end, count = plan.size - origin, len(directory)
    versions, totals = (_ZIP64_VERSION, _ZIP64_VERSION), (count, count, end - start, start)
    plan.add_bytes(
        struct.pack("<4sQ2H2I4Q", b"PK\6\6", 44, *versions, 0, 0, *totals)
        + struct.pack("<4sIQI", b"PK\6\7", 0, end, 1)
        + struct.pack("<4s4H2IH", b"PK\5\6", 0, 0, 0xFFFF, 0xFFFF, _IN_ZIP64, _IN_ZIP64, 0)
    )
