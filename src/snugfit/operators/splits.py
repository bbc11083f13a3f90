"""Tensor parallelism: how one tensor is shared among ranks."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import ClassVar

from snugfit.checkpoints.streaming.lazy import LazyTensor, same_bits
from snugfit.errors import SnugfitError
from snugfit.operators.base import ShapeError, Tensors, Value, cut, divided, joined, naming, size_of
from snugfit.operators.patterns import match


@dataclass(frozen=True)
class Split:
    """Dimension `dim` has `sections` of equal size, and each rank takes its share of every one."""

    dim: ClassVar[int] = 0
    sections: ClassVar[int] = 1

    def _shares(self, section: int, ranks: int) -> list[int]:
        return [divided(section, ranks)] * ranks

    def spans(self, size: int, ranks: int) -> list[list[tuple[int, int]]]:
        """For each rank, the start and length of what it takes."""
        section = divided(size, self.sections)
        shares = self._shares(section, ranks)
        return [
            [(index * section + end - share, share) for index in range(self.sections)]
            for end, share in zip(itertools.accumulate(shares), shares, strict=True)
        ]

    def split(self, tensor: Value, ranks: int) -> list[Value]:
        return [
            joined([tensor.narrow(self.dim, *span) for span in spans], self.dim)
            for spans in self.spans(size_of(tensor, self.dim), ranks)
        ]

    def merge(self, parts: Sequence[Value]) -> Value:
        size = sum(size_of(part, self.dim) for part in parts)
        by_rank = [
            cut(part, [length for _, length in spans], self.dim)
            for part, spans in zip(parts, self.spans(size, len(parts)), strict=True)
        ]
        return joined(
            [each for section in zip(*by_rank, strict=True) for each in section], self.dim
        )


@dataclass(frozen=True)
class Rows(Split):
    """Equal parts of dimension 0, as Megatron's `ColumnParallelLinear` and embeddings hold."""


@dataclass(frozen=True)
class Columns(Split):
    """Equal parts of dimension 1, as Megatron's `RowParallelLinear` holds."""

    dim = 1


@dataclass(frozen=True)
class Gated(Split):
    """Each rank gets its rows of gate, then its rows of up."""

    sections = 2


@dataclass(frozen=True)
class UnevenRows(Split):
    """For an embedding of any size: the first ranks get one row more."""

    def _shares(self, section: int, ranks: int) -> list[int]:
        return _dealt(section, ranks)


@dataclass(frozen=True)
class _ByHead(Split):
    heads: int

    def _shares(self, section: int, ranks: int) -> list[int]:
        return [count * divided(section, self.heads) for count in _dealt(self.heads, ranks)]


@dataclass(frozen=True)
class UnevenQKV(_ByHead):
    """For a concatenated QKV: each rank gets whole heads of all three, the first ranks one more."""

    sections = 3


@dataclass(frozen=True)
class UnevenColumns(_ByHead):
    """The columns of the same heads, for the projection that follows `UnevenQKV`."""

    dim = 1


def _dealt(count: int, ranks: int) -> list[int]:
    if not 0 < ranks <= count:
        raise ShapeError(f"{count} is too few for {ranks} ranks.")
    each, extra = divmod(count, ranks)
    return [each + 1] * extra + [each] * (ranks - extra)


@dataclass(frozen=True, init=False)
class TensorParallel:
    """A dict for each rank. The first pattern that matches says how a tensor is split; what none
    matches is copied."""

    ranks: int
    splits: tuple[tuple[str, Split], ...]

    def __init__(self, ranks: int, splits: Mapping[str, Split]) -> None:
        if ranks < 1:
            raise SnugfitError(f"ranks must be at least 1, not {ranks}.")
        object.__setattr__(self, "ranks", ranks)
        object.__setattr__(self, "splits", tuple(splits.items()))

    def apply(self, tensors: Tensors) -> list[dict[str, Value]]:
        shards: list[dict[str, Value]] = [{} for _ in range(self.ranks)]
        for name, tensor in tensors.items():
            with naming([name]):
                split = split_for(name, self.splits)
                parts = split.split(tensor, self.ranks) if split else [tensor] * self.ranks
            for shard, part in zip(shards, parts, strict=True):
                shard[name] = part
        return shards

    def revert(self, shards: Sequence[Tensors]) -> dict[str, Value]:
        if len(shards) != self.ranks:
            raise SnugfitError(f"Expected the tensors of {self.ranks} ranks, not {len(shards)}.")
        merged = {}
        for name in dict.fromkeys(itertools.chain(*shards)):
            if lacking := [rank for rank, shard in enumerate(shards) if name not in shard]:
                raise SnugfitError(f"Rank {lacking[0]} lacks {name!r}.")
            parts, split = [shard[name] for shard in shards], split_for(name, self.splits)
            with naming([name]):
                merged[name] = split.merge(parts) if split else _common(parts)
        return merged


def split_for(name: str, splits: Iterable[tuple[str, Split]]) -> Split | None:
    return next((split for pattern, split in splits if match(pattern, name) is not None), None)


def _common(copies: Sequence[Value]) -> Value:
    if not all(same_bits(LazyTensor.of(copies[0]), LazyTensor.of(each)) for each in copies[1:]):
        raise ShapeError("no split is given for it, yet the ranks hold different values.")
    return copies[0]
