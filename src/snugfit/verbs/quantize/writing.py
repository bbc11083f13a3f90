"""The files of a quantized model."""

import dataclasses
import math
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.files import atomic
from snugfit.files.checkpoint import packed_layout, packed_parts
from snugfit.files.description import KEY, Description, read_description
from snugfit.files.hub import CONFIG, SMALL_FILES, TOKENIZER_FILES, WEIGHTS, licence_files
from snugfit.files.weights import safetensors_writer
from snugfit.formats.grouped import Grouped, split_rows
from snugfit.progress import progress
from snugfit.quantization.sources import Source

_VALUES_AT_ONCE = 1 << 20


def companions(base: Path, tokenizer: Path) -> list[Path]:
    """The files that go with a model's weights. An adapter may bring a tokenizer of its own."""
    paths = [base / name for name in SMALL_FILES if name not in TOKENIZER_FILES]
    paths += [tokenizer / name for name in TOKENIZER_FILES]
    return [path for path in paths if path.is_file()] + licence_files(base)


def is_quantized_model(folder: Path) -> bool:
    """With nothing else in its folder, so that replacing it loses nothing of the user's."""
    if not (folder / CONFIG).is_file():
        return False
    ours = {WEIGHTS, *SMALL_FILES, *TOKENIZER_FILES, ".DS_Store"}
    ours |= {path.name for path in licence_files(folder)}
    if any(path.name not in ours for path in folder.iterdir()):
        return False
    return read_description(folder) is not None


def write_model(
    folder: Path,
    source: Source,
    copied: Iterable[Path],
    description: Description,
    packed: Iterable[tuple[str, Grouped]],
    narrowed: Mapping[str, torch.dtype],
) -> Description:
    """Write each tensor as `packed` makes it. Returns the description with their errors."""
    rest = {
        name: torch.empty(like.shape, dtype=narrowed.get(name, like.dtype), device="meta")
        for name, like in source.layout.items()
        if name not in description.tensors
    }
    layout, errors = dict(rest), {}
    for name, tensor in description.tensors.items():
        layout |= packed_layout(name, tensor)
    folder.mkdir()
    with safetensors_writer(folder / WEIGHTS, layout) as write:
        for name, like in rest.items():
            dense = source.read(name).to(like.dtype)
            if name in narrowed and not all(map(math.isfinite, torch.aminmax(dense))):
                raise SnugfitError(f"{name} has values too large for fp16; use a bf16 copy.")
            write(name, dense)
        with progress("Quantizing", len(description.tensors), "tensor") as advance:
            for name, weight in packed:
                errors[name] = _error(weight, source.matrix(name))
                for part, values in packed_parts(name, weight).items():
                    write(part, values)
                advance()
    for path in copied:
        shutil.copyfile(path, folder / path.name)
    description = dataclasses.replace(description, errors=errors)
    atomic.write_json(folder / CONFIG, source.config | {KEY: description.to_json()})
    return description


def _error(packed: Grouped, original: Tensor) -> float:
    rows, lost, size = max(1, _VALUES_AT_ONCE // original.shape[1]), 0.0, 0.0
    for ours, theirs in zip(split_rows(packed, rows), original.split(rows), strict=True):
        lost += float((ops.dequantize(ours).cpu() - theirs).square_().sum())
        size += float(theirs.float().square().sum())
    return round((lost / size) ** 0.5, 6) if size else 0.0
