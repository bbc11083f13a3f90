"""Comparing two checkpoints bit by bit, whatever their formats and layouts."""

import math
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snugfit.checkpoints.streaming.lazy import LazyTensor
from snugfit.checkpoints.streaming.safetensors_files import read_safetensors
from snugfit.conversion.hugging_face import open_hugging_face
from snugfit.conversion.megatron.folder import find_iteration
from snugfit.conversion.megatron.opening import open_megatron, own_folder
from snugfit.conversion.megatron.tensor_map import Tensors
from snugfit.conversion.opened import OpenedCheckpoint
from snugfit.errors import SnugfitError
from snugfit.operators.patterns import matches
from snugfit.options.diff import DiffOptions
from snugfit.progress import Advance, progress


@dataclass(frozen=True)
class Difference:
    name: str
    kind: str  # only_in_a, only_in_b, shape, dtype or values
    a: str | None  # its type and shape there
    b: str | None
    differing_values: int | None = None  # None unless the shapes agree
    max_abs_difference: float | None = None  # None too if it is not finite


def compare(options: DiffOptions) -> tuple[list[Difference], int]:
    """The differences, and the number of tensors in either checkpoint."""
    first, second = _comparable(*_open(options))
    shared = [name for name in first if name in second and first[name].shape == second[name].shape]
    differences = []
    with progress("Comparing", sum(first[name].nbytes for name in shared), "B") as advance:
        for name in first | second:
            differences.append(_compare(name, first.get(name), second.get(name), advance))
    return list(filter(None, differences)), len(differences)


def _open(options: DiffOptions) -> list[OpenedCheckpoint]:
    """A Megatron checkpoint with no config of its own takes the other side's."""
    names = str(options.a), str(options.b)
    iterations = [find_iteration(Path(name)) for name in names]
    if options.hf_config and not any(iterations):
        raise SnugfitError("--hf-config is for a Megatron checkpoint, and neither of these is one.")
    bare = [each is not None and own_folder(each) is None for each in iterations]
    opened: dict[int, OpenedCheckpoint] = {}
    for side in sorted(range(2), key=bare.__getitem__):
        path, other = Path(names[side]), opened.get(1 - side)
        if iteration := iterations[side]:
            given = str(options.hf_config) if options.hf_config and bare[side] else None
            model = other.tensor_map.model if other and other.tensor_map else None
            opened[side] = open_megatron(iteration, given, model, complete=False)
        elif path.is_file() and path.suffix == ".safetensors":
            tensors = read_safetensors([path])
            opened[side] = OpenedCheckpoint([path], tensors, tensors, lambda _: None)
        else:
            opened[side] = open_hugging_face(names[side], strict=False)
    return [opened[0], opened[1]]


def _comparable(a: OpenedCheckpoint, b: OpenedCheckpoint) -> tuple[Tensors, Tensors]:
    if a.layout and b.layout:
        first, second = a.tensors, b.tensors
        if not (a.unconverted and b.unconverted):  # Megatron never held those
            return first, second
    elif not (a.tensor_map and b.tensor_map) and not (a.layout or b.layout):
        return a.stored, b.stored
    else:
        first, second = a.as_hugging_face(), b.as_hugging_face()
    first, second = first | a.unconverted, second | b.unconverted
    derived = [x for side in (a, b) if side.tensor_map for x in side.tensor_map.form.derived]
    for name in first.keys() ^ second.keys():
        if matches(name, derived):
            (first if name in first else second).pop(name)
    return first, second


def _compare(
    name: str, a: LazyTensor | None, b: LazyTensor | None, advance: Advance
) -> Difference | None:
    described = _described(a), _described(b)
    if a is None or b is None or a.shape != b.shape:
        kind = "only_in_b" if a is None else "only_in_a" if b is None else "shape"
        return Difference(name, kind, *described)
    count, largest, same_type = 0, 0.0, a.dtype == b.dtype
    size = max(a.dtype.itemsize, b.dtype.itemsize)
    for left, right in zip(a.blocks(size), b.blocks(size), strict=True):
        advance(left.nbytes)
        if same_type:
            unequal = left.read_bytes().view(f"u{size}") != right.read_bytes().view(f"u{size}")
            if not unequal.any():
                continue
        x, y = (each.read().double().numpy().reshape(-1) for each in (left, right))
        if not same_type:
            unequal = (x != y) & ~(np.isnan(x) & np.isnan(y))
        count += int(unequal.sum())
        with np.errstate(invalid="ignore", over="ignore"):
            largest = float(np.abs(x[unequal] - y[unequal]).max(initial=largest))
    if same_type and not count:
        return None
    gap = largest if math.isfinite(largest) else None
    return Difference(name, "values" if same_type else "dtype", *described, count, gap)


def _described(tensor: LazyTensor | None) -> str | None:
    return f"{str(tensor.dtype).removeprefix('torch.')} {list(tensor.shape)}" if tensor else None
