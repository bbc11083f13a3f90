"""The files of a quantized model."""

import dataclasses
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from snugfit import ops
from snugfit.checkpoints import atomic
from snugfit.checkpoints.checkpoint import packed_layout, packed_parts
from snugfit.checkpoints.documents import read_json, without_paths, write_config
from snugfit.checkpoints.hub import CONFIG, SMALL_FILES, TOKENIZER_FILES, WEIGHTS
from snugfit.checkpoints.quantization_config import KEY, QuantizationConfig, read_quantization
from snugfit.checkpoints.weights import safetensors_writer
from snugfit.errors import SnugfitError
from snugfit.model.opening import StoredModel
from snugfit.ops.formats.grouped import Grouped
from snugfit.progress import progress
from snugfit.quantization.sources import Source

_VALUES_AT_ONCE = 1 << 20


def companions(stored: StoredModel, tokenizer: Path) -> dict[str, Path]:
    """The files that go with a model's weights. An adapter may bring a tokenizer of its own."""
    paths = [stored.base.folder / name for name in SMALL_FILES if name not in TOKENIZER_FILES]
    paths += [tokenizer / name for name in TOKENIZER_FILES]
    return {path.name: path for path in paths if path.is_file()} | stored.licences


def is_quantized_model(folder: Path) -> bool:
    """With nothing else in its folder, so that replacing it loses nothing of the user's."""
    if not (folder / CONFIG).is_file() or not (quantization := read_quantization(folder)):
        return False
    ours = {WEIGHTS, *SMALL_FILES, *TOKENIZER_FILES, *quantization.licences, ".DS_Store"}
    return all(path.name in ours for path in folder.iterdir())


def write_model(
    folder: Path,
    source: Source,
    copied: Mapping[str, Path],
    quantization: QuantizationConfig,
    packed: Iterable[tuple[str, Grouped]],
    narrowed: Mapping[str, torch.dtype],
) -> QuantizationConfig:
    """Write each tensor as `packed` makes it. Returns the description with their errors."""
    rest = {
        name: torch.empty(like.shape, dtype=narrowed.get(name, like.dtype), device="meta")
        for name, like in source.layout.items()
        if name not in quantization.tensors
    }
    layout, errors = dict(rest), {}
    for name, tensor in quantization.tensors.items():
        layout |= packed_layout(name, tensor)
    folder.mkdir()
    with safetensors_writer(folder / WEIGHTS, layout) as write:
        for name, like in rest.items():
            dense = source.read(name).to(like.dtype)
            if name in narrowed and not all(map(math.isfinite, torch.aminmax(dense))):
                raise SnugfitError(f"{name} has values too large for fp16; use a bf16 copy.")
            write(name, dense)
        with progress("Quantizing", len(quantization.tensors), "tensor") as advance:
            for name, weight in packed:
                errors[name] = _error(weight, source.matrix(name))
                for part, values in packed_parts(name, weight).items():
                    write(part, values)
                advance()
    for name, path in copied.items():
        shutil.copyfile(path, folder / name)
        if name == "tokenizer_config.json" and (
            kept := without_paths(read_json(path))
        ) != read_json(path):
            write_config(folder / name, kept)
    quantization = dataclasses.replace(quantization, errors=errors)
    write_quantization(folder, source, quantization)
    return quantization


def write_quantization(folder: Path, source: Source, quantization: QuantizationConfig) -> None:
    atomic.write_json(folder / CONFIG, source.config | {KEY: quantization.to_json()})


def _error(packed: Grouped, original: Tensor) -> float:
    rows, lost, size = max(1, _VALUES_AT_ONCE // original.shape[1]), 0.0, 0.0
    for ours, theirs in zip(ops.dequantize_panels(packed, rows), original.split(rows), strict=True):
        lost += float((ours.cpu() - theirs).square_().sum())
        size += float(theirs.float().square().sum())
    return round((lost / size) ** 0.5, 6) if size else 0.0
