"""The safetensors format and Hugging Face's shards of it, as lazy tensors.

The `safetensors` library maps a whole file, and every page that was touched stays resident until
the file is closed. To write, it needs all tensors in memory at once.
"""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import huggingface_hub as hf
import torch

from snugfit.checkpoints.hub import WEIGHTS_INDEX
from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.lazy import InFile, LazyTensor
from snugfit.errors import SnugfitError, unreadable

SHARD_BYTES = 5 * 10**9
_MAX_HEADER_BYTES = 100_000_000  # the format's own limit
_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64}
_DTYPES |= {"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64}
_DTYPES |= {"U8": torch.uint8, "U16": torch.uint16, "U32": torch.uint32, "U64": torch.uint64}
_DTYPES |= {"F8_E4M3": torch.float8_e4m3fn, "F8_E5M2": torch.float8_e5m2}
_DTYPES |= {"BOOL": torch.bool, "C64": torch.complex64}
DTYPE_NAMES = {dtype: name for name, dtype in _DTYPES.items()}


def read_safetensors(paths: Iterable[Path]) -> dict[str, LazyTensor]:
    """Reads and checks only the headers."""
    tensors, files = {}, dict[str, Path]()
    for path in paths:
        try:
            found = _read_file(path)
        except OSError as error:
            raise unreadable(path, error) from error
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
            raise SnugfitError(
                f"{path} has a damaged safetensors header; download it again."
            ) from error
        for name, tensor in found.items():
            if name in tensors:
                raise SnugfitError(f"Tensor {name!r} is in both {files[name]} and {path}.")
            tensors[name], files[name] = tensor, path
    return tensors


def _read_file(path: Path) -> dict[str, LazyTensor]:
    size, origin = path.stat().st_size, InFile.at(path, 0)
    with path.open("rb") as file:
        prefix = file.read(8)
        length = int.from_bytes(prefix, "little")
        if prefix == b"version ":
            raise SnugfitError(f"{path} is a Git LFS pointer; run `git lfs pull` in its folder.")
        if length > min(_MAX_HEADER_BYTES, size - 8):
            raise SnugfitError(f"{path} is truncated or not safetensors; download it again.")
        header = json.loads(file.read(length))
    header.pop("__metadata__", None)
    tensors, needed = {}, 0
    for name, fields in header.items():
        start, end = (8 + length + int(offset) for offset in fields["data_offsets"])
        shape, dtype = tuple(map(int, fields["shape"])), str(fields["dtype"])
        if not 8 + length <= start <= end or any(side < 0 for side in shape):
            raise ValueError(name)
        if dtype not in _DTYPES:
            raise SnugfitError(f"{path}: {name!r} has the unknown type {dtype!r:.20}.")
        tensors[name] = LazyTensor.stored(origin._replace(position=start), shape, _DTYPES[dtype])
        if tensors[name].nbytes != end - start:
            raise SnugfitError(f"{path} is damaged: {name!r} is not the size of its shape.")
        needed = max(needed, end)
    if needed > size:
        raise SnugfitError(
            f"{path} is truncated ({size:,} of {needed:,} bytes); download it again."
        )
    return tensors


def plan_safetensors(tensors: Mapping[str, LazyTensor]) -> FilePlan:
    # The widest types go first, so that every tensor is aligned.
    ordered = sorted(tensors.items(), key=lambda pair: -pair[1].dtype.itemsize)
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name, tensor in ordered:
        if tensor.dtype not in DTYPE_NAMES or tensor.dtype.is_complex:  # few readers know C64
            raise SnugfitError(f"{name!r} has the type {tensor.dtype}, which cannot be written.")
        start, end = end, end + tensor.nbytes
        dtype = DTYPE_NAMES[tensor.dtype]
        header[name] = {"dtype": dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    plan = FilePlan.holding(len(text).to_bytes(8, "little") + text)
    for name, tensor in ordered:
        plan.add_tensor(tensor, name)
    return plan


def plan_shards(tensors: Mapping[str, LazyTensor]) -> dict[str, FilePlan]:
    """One file, or several and their index."""
    shards, index = split_shards([{name: each} for name, each in tensors.items()], SHARD_BYTES)
    files = {file: plan_safetensors(shard) for file, shard in shards.items()}
    if index:
        files[WEIGHTS_INDEX] = FilePlan.holding(json.dumps(index, indent=2).encode())
    return files


def split_shards(
    groups: Iterable[Mapping[str, Any]], most_bytes: int
) -> tuple[dict[str, dict[str, Any]], dict[str, Any] | None]:
    """Each file's tensors as Transformers would split them, and the index if there are several.

    The tensors of a group, such as a weight's codes and scales, stay in one file.
    """
    named = {min(group): group for group in groups}
    split = hf.split_state_dict_into_shards_factory(
        named,
        get_storage_size=lambda group: sum(tensor.nbytes for tensor in group.values()),
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=most_bytes,
    )
    shards = {
        file: {name: tensor for key in keys for name, tensor in named[key].items()}
        for file, keys in split.filename_to_tensors.items()
    }
    weight_map = {name: file for file, shard in shards.items() for name in shard}
    index = {"metadata": split.metadata, "weight_map": weight_map}
    return shards, index if split.is_sharded else None
