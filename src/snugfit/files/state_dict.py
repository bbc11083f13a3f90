"""A state dict in the format of `torch.save`, written one tensor at a time.

That format is an uncompressed zip of a pickle, which describes the tensors, and their bytes.
"""

import io
import pickle
import struct
import sys
import zipfile
from collections import OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

_STORAGES = {
    torch.float32: "FloatStorage",
    torch.bfloat16: "BFloat16Storage",
    torch.float16: "HalfStorage",
    torch.uint8: "ByteStorage",
    torch.int8: "CharStorage",
    torch.int32: "IntStorage",
    torch.int64: "LongStorage",
}
_REMAP_BYTES = 256 << 20
_ALIGNMENT = 64  # so that the file can be mapped
_HEADER_BYTES = 30 + 20 + 4  # a member's header, its zip64 sizes, and the start of our padding


@dataclass(frozen=True)
class _Storage:
    key: str
    like: Tensor


@dataclass(frozen=True)
class _Described:
    storage: _Storage

    def __reduce__(self) -> tuple[Any, ...]:
        like = self.storage.like
        hooks: OrderedDict[str, Any] = OrderedDict()
        arguments = self.storage, 0, tuple(like.shape), like.stride(), False, hooks
        return torch._utils._rebuild_tensor_v2, arguments


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, _Storage):
            return None
        kind = getattr(torch, _STORAGES[value.like.dtype])
        return "storage", kind, value.key, "cpu", value.like.numel()


def write_state_dict(
    path: Path,
    layout: Mapping[str, Tensor],
    read: Callable[[str], Tensor],
    aliases: Mapping[str, str],
) -> None:
    """`layout` gives shapes and types. An alias shares the memory of the tensor that it names."""
    storages = {name: _Storage(str(key), like) for key, (name, like) in enumerate(layout.items())}
    named = storages | {alias: storages[name] for alias, name in aliases.items()}
    description = io.BytesIO()
    _Pickler(description, protocol=2).dump({name: _Described(named[name]) for name in named})

    with path.open("wb") as file, zipfile.ZipFile(file, "w") as archive:

        def add(name: str, content: Any) -> None:
            member = zipfile.ZipInfo(f"archive/{name}")
            padding = -(file.tell() + _HEADER_BYTES + len(member.filename)) % _ALIGNMENT
            member.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
            with archive.open(member, "w", force_zip64=True) as stream:
                stream.write(content)

        add("data.pkl", description.getvalue())
        add("byteorder", sys.byteorder.encode())
        add("version", b"3\n")
        for name, storage in storages.items():
            add(f"data/{storage.key}", read(name).view(-1).view(torch.uint8).numpy().data)


def map_state_dict(path: Path) -> dict[str, Tensor]:
    """Pages that were used stay in memory until the last of the tensors goes."""
    return torch.load(path, weights_only=True, mmap=True)


def state_dict_reader(path: Path) -> Callable[[str], Tensor]:
    """Maps the file anew now and then, which lets go of the pages that were read."""
    tensors, given = map_state_dict(path), 0

    def read(name: str) -> Tensor:
        nonlocal tensors, given
        if given > _REMAP_BYTES:
            tensors, given = map_state_dict(path), 0
        given += tensors[name].nbytes
        return tensors[name]

    return read
