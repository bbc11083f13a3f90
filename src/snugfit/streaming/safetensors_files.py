"""Safetensors files and Hugging Face's shards of them, as lazy tensors."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch

from snugfit.errors import SnugfitError
from snugfit.files.hub import WEIGHTS, WEIGHTS_INDEX
from snugfit.files.weights import Weights
from snugfit.streaming.copying import FilePlan
from snugfit.streaming.lazy import InFile, LazyTensor

SHARD_BYTES = 5 * 10**9
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "U8": torch.uint8,
    "BOOL": torch.bool,
}


def read_safetensors(paths: Iterable[Path]) -> dict[str, LazyTensor]:
    tensors = {}
    for name, entry in Weights(paths).entries.items():
        if entry.dtype not in _DTYPES:
            raise SnugfitError(f"{entry.path}: {name!r} has the unknown type {entry.dtype!r:.20}.")
        storage = InFile.at(entry.path, entry.start)
        tensors[name] = LazyTensor.stored(storage, entry.shape, _DTYPES[entry.dtype])
        if tensors[name].nbytes != entry.end - entry.start:
            raise SnugfitError(f"{entry.path} is damaged: {name!r} is not the size of its shape.")
    return tensors


def plan_safetensors(tensors: Mapping[str, LazyTensor]) -> FilePlan:
    spellings = {dtype: spelling for spelling, dtype in _DTYPES.items()}
    names = sorted(tensors, key=lambda name: -tensors[name].dtype.itemsize)  # keeps them aligned
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    end = 0
    for name in names:
        tensor = tensors[name]
        if tensor.dtype not in spellings:
            raise SnugfitError(f"{name!r} has the type {tensor.dtype}, which cannot be written.")
        header[name] = {
            "dtype": spellings[tensor.dtype],
            "shape": tensor.shape,
            "data_offsets": (end, end + tensor.nbytes),
        }
        end += tensor.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    plan = FilePlan.holding(len(text).to_bytes(8, "little") + text)
    for name in names:
        plan.add_tensor(tensors[name])
    return plan


def plan_shards(tensors: Mapping[str, LazyTensor]) -> dict[str, FilePlan]:
    """One file, or several and their index, named as Transformers names them."""
    shards: list[dict[str, LazyTensor]] = [{}]
    size = 0
    for name, tensor in tensors.items():
        if size and size + tensor.nbytes > SHARD_BYTES:
            shards.append({})
            size = 0
        shards[-1][name] = tensor
        size += tensor.nbytes
    if len(shards) == 1:
        return {WEIGHTS: plan_safetensors(tensors)}
    named = {
        f"model-{number:05}-of-{len(shards):05}.safetensors": shard
        for number, shard in enumerate(shards, 1)
    }
    index = {
        "metadata": {"total_size": sum(tensor.nbytes for tensor in tensors.values())},
        "weight_map": {name: file for file, shard in named.items() for name in shard},
    }
    files = {file: plan_safetensors(shard) for file, shard in named.items()}
    return files | {WEIGHTS_INDEX: FilePlan.holding(json.dumps(index, indent=2).encode())}
