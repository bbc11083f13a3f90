"""Safetensors files and Hugging Face's shards of them, as lazy tensors."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

from snugfit.checkpoints.hub import WEIGHTS, WEIGHTS_INDEX
from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.lazy import InFile, LazyTensor
from snugfit.checkpoints.weights import ALL_DTYPES, Weights, safetensors_header
from snugfit.errors import SnugfitError

SHARD_BYTES = 5 * 10**9


def read_safetensors(paths: Iterable[Path]) -> dict[str, LazyTensor]:
    tensors = {}
    for name, entry in Weights(paths).entries.items():
        if entry.dtype not in ALL_DTYPES:
            raise SnugfitError(f"{entry.path}: {name!r} has the unknown type {entry.dtype!r:.20}.")
        storage = InFile.at(entry.path, entry.start)
        tensors[name] = LazyTensor.stored(storage, entry.shape, ALL_DTYPES[entry.dtype])
        if tensors[name].nbytes != entry.end - entry.start:
            raise SnugfitError(f"{entry.path} is damaged: {name!r} is not the size of its shape.")
    return tensors


def plan_safetensors(tensors: Mapping[str, LazyTensor]) -> FilePlan:
    header, starts = safetensors_header(tensors)
    plan = FilePlan.holding(header)
    for name in starts:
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
