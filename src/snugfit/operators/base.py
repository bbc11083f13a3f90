"""What operators share: their interface, and steps that suit real and lazy tensors alike."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch

from snugfit.checkpoints.streaming.lazy import LazyTensor, concatenated
from snugfit.errors import SnugfitError
from snugfit.operators.patterns import fill, fill_reversibly, matching, refuse_matching

Value = Any  # a `torch.Tensor` or a `LazyTensor`
Tensors = Mapping[str, Value]


class Operator(ABC):
    @abstractmethod
    def apply(self, tensors: Tensors) -> dict[str, Value]: ...

    @abstractmethod
    def revert(self, tensors: Tensors) -> dict[str, Value]:
        """Undo `apply` exactly."""


@dataclass(frozen=True, init=False)
class Chain(Operator):
    """Operators in turn, and reverted from last to first."""

    operators: tuple[Operator, ...]

    def __init__(self, *operators: Operator) -> None:
        object.__setattr__(self, "operators", operators)

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        for operator in self.operators:
            tensors = operator.apply(tensors)
        return dict(tensors)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        for operator in reversed(self.operators):
            tensors = operator.revert(tensors)
        return dict(tensors)


def rewritten(
    tensors: Tensors,
    sources: Sequence[str],
    targets: Sequence[str],
    change: Callable[..., Iterable[Value]],
) -> dict[str, Value]:
    """Replace each set of tensors that `sources` match by what `change` makes of it."""
    result = dict(tensors)
    made: dict[str, Value] = {}
    for source in sources:
        for name, gaps in matching(source, list(result)):
            names = [fill(each, gaps) for each in sources]
            if absent := [each for each in names if each not in result]:
                raise SnugfitError(f"{absent[0]!r} is missing, and {name!r} cannot do without it.")
            with naming(names):
                values = change(*map(result.pop, names))
            made.update(zip([fill_reversibly(each, gaps) for each in targets], values, strict=True))
    for target in targets:
        refuse_matching(target, result.keys() - made.keys())
    return added(result, made)


def added(tensors: dict[str, Value], new: Tensors) -> dict[str, Value]:
    if taken := new.keys() & tensors.keys():
        raise SnugfitError(f"Two tensors would both be named {min(taken)!r}.")
    tensors.update(new)
    return tensors


class ShapeError(SnugfitError):
    """Its message lacks the tensor's name, which `naming` adds."""


@contextmanager
def naming(names: Iterable[str]) -> Iterator[None]:
    try:
        yield
    except ShapeError as error:
        raise SnugfitError(f"{', '.join(map(repr, names))}: {error}") from None


def size_of(tensor: Value, dim: int) -> int:
    if len(tensor.shape) <= dim:
        raise ShapeError(f"the shape {tuple(tensor.shape)} has too few dimensions.")
    return tensor.shape[dim]


def divided(size: int, parts: int) -> int:
    if parts < 1 or size % parts:
        raise ShapeError(f"{size} cannot be divided into {parts} equal parts.")
    return size // parts


def cut(tensor: Value, sizes: Sequence[int], dim: int = 0) -> list[Value]:
    if sum(sizes) != size_of(tensor, dim):
        raise ShapeError(f"dimension {dim} of {tuple(tensor.shape)} should be {sum(sizes)}.")
    parts, start = [], 0
    for size in sizes:
        parts.append(tensor.narrow(dim, start, size))
        start += size
    return parts


def cut_evenly(tensor: Value, parts: int) -> list[Value]:
    return cut(tensor, [divided(size_of(tensor, 0), parts)] * parts)


def joined(parts: Sequence[Value], dim: int = 0) -> Value:
    """Unlike `torch.cat`, this never changes a type."""
    size_of(parts[0], dim)
    if len(dtypes := {str(part.dtype) for part in parts}) > 1:
        raise ShapeError(f"one tensor cannot hold both {' and '.join(sorted(dtypes))}.")
    if len({(len(x.shape), *x.shape[:dim], *x.shape[dim + 1 :]) for x in parts}) > 1:
        raise ShapeError(f"the shapes {sorted({tuple(x.shape) for x in parts})} do not fit.")
    if any(isinstance(part, LazyTensor) for part in parts):
        return concatenated([LazyTensor.of(part) for part in parts], dim)
    return torch.cat(list(parts), dim)


def is_zero(tensor: Value) -> bool:
    return not any(block.read().any() for block in LazyTensor.of(tensor).blocks())
