"""`diff`: two checkpoints, bit by bit, whatever their formats and layouts."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from snugfit.checkpoints.streaming.lazy import LazyTensor
from snugfit.checkpoints.streaming.safetensors_files import read_safetensors
from snugfit.commands.cli.tables import table
from snugfit.conversion.checkpoint import Checkpoint, Tensors
from snugfit.conversion.hugging_face import open_hugging_face
from snugfit.conversion.megatron.folder import find_iteration
from snugfit.conversion.megatron.opening import open_megatron, own_folder
from snugfit.conversion.megatron.tensors.family import matches
from snugfit.errors import SnugfitError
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


@dataclass(frozen=True)
class DiffResult:
    identical: bool
    tensors: int  # in either checkpoint
    differences: list[Difference]

    @property
    def exit_status(self) -> int:
        return 0 if self.identical else 1


def diff(options: DiffOptions) -> DiffResult:
    first, second = _comparable(*_open(options))
    shared = [name for name in first if name in second and first[name].shape == second[name].shape]
    differences = []
    with progress("Comparing", sum(first[name].nbytes for name in shared), "B") as advance:
        for name in first | second:
            differences.append(_compare(name, first.get(name), second.get(name), advance))
    found = list(filter(None, differences))
    return DiffResult(not found, len(differences), found)


def _open(options: DiffOptions) -> list[Checkpoint]:
    """A Megatron checkpoint with no config of its own takes the other side's."""
    names = str(options.a), str(options.b)
    iterations = [find_iteration(Path(name)) for name in names]
    if options.hf_config and not any(iterations):
        raise SnugfitError("--hf-config is for a Megatron checkpoint, and neither of these is one.")
    bare = [each is not None and own_folder(each) is None for each in iterations]
    opened: dict[int, Checkpoint] = {}
    for side in sorted(range(2), key=bare.__getitem__):
        path, other = Path(names[side]), opened.get(1 - side)
        if iteration := iterations[side]:
            given = str(options.hf_config) if options.hf_config and bare[side] else None
            model = other.model if other else None
            opened[side] = open_megatron(iteration, given, model, complete=False)
        elif path.is_file() and path.suffix == ".safetensors":
            tensors = read_safetensors([path])
            opened[side] = Checkpoint([path], tensors, tensors, lambda _: None)
        else:
            opened[side] = open_hugging_face(names[side], strict=False)
    return [opened[0], opened[1]]


def _comparable(a: Checkpoint, b: Checkpoint) -> tuple[Tensors, Tensors]:
    if a.layout and b.layout:
        first, second = a.tensors, b.tensors
        if not (a.unconverted and b.unconverted):  # Megatron never held those
            return first, second
    elif not (a.family and b.family) and not (a.layout or b.layout):
        return a.stored, b.stored
    else:
        first, second = a.as_hugging_face(), b.as_hugging_face()
    first, second = first | a.unconverted, second | b.unconverted
    derived = [pattern for each in (a, b) if each.family for pattern in each.family.derived]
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


_MOST_ROWS = 40


def summary(result: DiffResult) -> Iterator[str]:
    if result.identical:
        yield f"Identical: all {result.tensors:,} tensors agree bit for bit."
        return
    yield from table((each.name, _explained(each)) for each in result.differences[:_MOST_ROWS])
    more = "; --json lists them all" if len(result.differences) > _MOST_ROWS else ""
    yield f"{len(result.differences):,} of {result.tensors:,} tensors differ{more}."


def _explained(difference: Difference) -> str:
    if difference.a is None or difference.b is None:
        return "only in A" if difference.a else "only in B"
    parts = [] if difference.kind == "values" else [f"{difference.a} in A, {difference.b} in B"]
    if count := difference.differing_values:
        gap = difference.max_abs_difference
        size = "with NaN or Inf" if gap is None else f"by up to {gap:.3g}"
        parts.append(f"{count:,} {'value differs' if count == 1 else 'values differ'} {size}")
    return "; ".join(parts)
