"""Operators that rename, add, copy, resize, unstack or transpose tensors."""

from collections import defaultdict
from dataclasses import KW_ONLY, dataclass
from typing import Literal

import torch
from torch import Tensor

from snugfit.checkpoints.streaming.lazy import LazyTensor, same_bits
from snugfit.errors import SnugfitError
from snugfit.operators.base import (
    Operator,
    ShapeError,
    Tensors,
    Value,
    added,
    is_zero,
    joined,
    naming,
    rewritten,
    size_of,
)
from snugfit.operators.patterns import (
    fill,
    fill_reversibly,
    gaps_of,
    matching,
    refuse_matching,
    require_same_gaps,
)


@dataclass(frozen=True)
class Rename(Operator):
    old: str
    new: str

    def __post_init__(self) -> None:
        require_same_gaps(self.old, self.new)

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.old], [self.new], lambda tensor: [tensor])

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.new], [self.old], lambda tensor: [tensor])


@dataclass(frozen=True)
class Transpose(Operator):
    """Swap the last two dimensions."""

    name: str

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.name], [self.name], lambda tensor: [_transposed(tensor)])

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return self.apply(tensors)


@dataclass(frozen=True)
class AddZeros(Operator):
    """Zeros beside each tensor that `like` matches, in its type: by default, a bias for it."""

    name: str
    like: str
    shape: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        require_same_gaps(self.name, self.like)
        if self.shape is not None:
            object.__setattr__(self, "shape", tuple(self.shape))

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        zeros = {}
        for name, gaps in matching(self.like, tensors):
            shape = tensors[name].shape[:1] if self.shape is None else self.shape
            zeros[fill_reversibly(self.name, gaps)] = tensors[name].new_zeros(shape)
        return added(dict(tensors), zeros)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        result = dict(tensors)
        for name, gaps in matching(self.name, tensors):
            if fill(self.like, gaps) in tensors and not is_zero(result.pop(name)):
                raise SnugfitError(f"{name!r} is no longer zero, and has nowhere to go.")
        return result


@dataclass(frozen=True)
class Tie(Operator):
    """Give `source` the second name `copy`."""

    source: str
    copy: str

    def __post_init__(self) -> None:
        require_same_gaps(self.source, self.copy)

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        sources = matching(self.source, tensors)
        new = {fill_reversibly(self.copy, gaps): tensors[name] for name, gaps in sources}
        return added(dict(tensors), new)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        result = dict(tensors)
        for copy, gaps in matching(self.copy, tensors):
            if (source := fill(self.source, gaps)) not in tensors:
                continue
            if not same_bits(LazyTensor.of(result.pop(copy)), LazyTensor.of(tensors[source])):
                raise SnugfitError(f"{copy!r} differs from {source!r}, so they cannot be tied.")
        return result


@dataclass(frozen=True)
class ResizeVocabulary(Operator):
    """Grow from `rows` to `new_rows`: with zeros, or with draws from a normal distribution that
    has each column's mean and standard deviation. `revert` drops the added rows, trained or not."""

    name: str
    rows: int
    new_rows: int
    _: KW_ONLY
    fill: Literal["zeros", "normal"] = "zeros"
    seed: int = 0

    def __post_init__(self) -> None:
        if not 0 < self.rows <= self.new_rows:
            raise SnugfitError("A vocabulary can only grow; `revert` is what shrinks it.")
        if self.fill not in ("zeros", "normal"):
            raise SnugfitError(f"fill must be 'zeros' or 'normal', not {self.fill!r}.")

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.name], [self.name], self._grown)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.name], [self.name], self._restored)

    def _grown(self, tensor: Value) -> list[Value]:
        if size_of(tensor, 0) != self.rows:
            raise ShapeError(f"the rows should number {self.rows}, not {tensor.shape[0]}.")
        shape = (self.new_rows - self.rows, *tensor.shape[1:])
        if self.fill == "zeros":
            return [joined([tensor, tensor.new_zeros(shape)])]
        mean, deviation = _statistics(LazyTensor.of(tensor))
        draws = torch.randn(shape, generator=torch.Generator().manual_seed(self.seed))
        extra = (mean + deviation * draws).to(getattr(tensor, "device", "cpu"), tensor.dtype)
        return [joined([tensor, extra])]

    def _restored(self, tensor: Value) -> list[Value]:
        if size_of(tensor, 0) not in (self.rows, self.new_rows):
            raise ShapeError(f"the rows should number {self.new_rows}, not {tensor.shape[0]}.")
        return [tensor.narrow(0, 0, self.rows)]


@dataclass(frozen=True)
class SplitExperts(Operator):
    """One tensor for each index of the first dimension, which fills `{expert}` in `each`."""

    stacked: str
    each: str
    _: KW_ONLY
    transposed: bool = False  # the stack holds each matrix transposed

    def __post_init__(self) -> None:
        gaps = gaps_of(self.stacked)
        if "expert" in gaps or gaps_of(self.each) != gaps | {"expert"}:
            raise SnugfitError(f"{self.each!r} needs the gaps of {self.stacked!r} and {{expert}}.")

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        refuse_matching(self.each, tensors)
        result = dict(tensors)
        for name, gaps in matching(self.stacked, tensors):
            with naming([name]):
                stack = _transposed(result.pop(name)) if self.transposed else result.pop(name)
                for expert in range(size_of(stack, 0)):
                    each = fill_reversibly(self.each, {**gaps, "expert": str(expert)})
                    result[each] = stack.select(0, expert)
        return result

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        result, stacks = dict(tensors), {}
        found: defaultdict[str, dict[int, Value]] = defaultdict(dict)
        for name, gaps in matching(self.each, tensors):
            found[fill(self.stacked, gaps)][int(gaps["expert"])] = result.pop(name)
        for name, experts in found.items():
            with naming([name]):
                if absent := set(range(len(experts))) - experts.keys():
                    raise ShapeError(f"expert {min(absent)} is missing.")
                stack = joined([experts[index].unsqueeze(0) for index in range(len(experts))])
                stacks[name] = _transposed(stack) if self.transposed else stack
        return added(result, stacks)


def _transposed(tensor: Value) -> Value:
    size_of(tensor, 1)
    swapped = tensor.transpose(len(tensor.shape) - 2, len(tensor.shape) - 1)
    return swapped.contiguous() if isinstance(swapped, Tensor) else swapped


def _statistics(table: LazyTensor) -> tuple[Tensor, Tensor]:
    total = squares = torch.zeros(table.shape[1:], dtype=torch.float64)
    for block in table.blocks():
        values = block.read().double().view(-1, *table.shape[1:])
        total, squares = total + values.sum(0), squares + values.square().sum(0)
    mean = total / table.shape[0]
    return mean, (squares / table.shape[0] - mean.square()).clamp(min=0).sqrt()
