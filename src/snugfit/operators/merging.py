"""Operators that join projections into one tensor. Each suits weights and biases alike."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass

from snugfit.errors import SnugfitError
from snugfit.operators.base import (
    Operator,
    ShapeError,
    Tensors,
    Value,
    cut,
    cut_evenly,
    divided,
    is_zero,
    joined,
    rewritten,
    size_of,
)
from snugfit.operators.patterns import require_same_gaps


@dataclass(frozen=True)
class Concatenate(Operator):
    """Stack the rows of `parts`, which have `rows` each, into one tensor."""

    parts: Sequence[str]
    into: str
    rows: Sequence[int]

    def __post_init__(self) -> None:
        require_same_gaps(self.into, *self.parts)
        object.__setattr__(self, "parts", tuple(self.parts))
        object.__setattr__(self, "rows", tuple(self.rows))
        if len(self.parts) != len(self.rows):
            raise SnugfitError("Concatenate needs the rows of each part.")

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, self.parts, [self.into], lambda *x: [_stacked(x, self.rows)])

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.into], self.parts, lambda whole: cut(whole, self.rows))


@dataclass(frozen=True)
class MergeGateUp(Operator):
    """All of the gate's rows, then all of up's."""

    gate: str
    up: str
    into: str

    def __post_init__(self) -> None:
        require_same_gaps(self.into, self.gate, self.up)

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        def merge(gate: Value, up: Value) -> list[Value]:
            return [_stacked([gate, up], [size_of(gate, 0)] * 2)]

        return rewritten(tensors, [self.gate, self.up], [self.into], merge)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return rewritten(tensors, [self.into], [self.gate, self.up], lambda x: cut_evenly(x, 2))


@dataclass(frozen=True)
class MergeQKV(Operator):
    """Interleaved, each key/value group has its query heads, its key, then its value.

    Otherwise all queries come first, then all keys. With no `key`, zeros stand in for it.
    """

    query: str
    key: str | None
    value: str
    into: str
    _: KW_ONLY
    heads: int
    groups: int
    interleaved: bool = True

    def __post_init__(self) -> None:
        require_same_gaps(self.into, *self._parts)
        _check_heads(self.heads, self.groups)

    @property
    def _parts(self) -> list[str]:
        return [name for name in (self.query, self.key, self.value) if name is not None]

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        def merge(query: Value, *rest: Value) -> list[Value]:
            key, value = rest if self.key else (rest[0].new_zeros(rest[0].shape), rest[0])
            head = divided(size_of(query, 0), self.heads)
            rows = [head * count for count in (self.heads, self.groups, self.groups)]
            whole = _stacked([query, key, value], rows)
            return [_interleaved(whole, self.heads, self.groups) if self.interleaved else whole]

        return rewritten(tensors, self._parts, [self.into], merge)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        def split(whole: Value) -> list[Value]:
            if self.interleaved:
                whole = _concatenated(whole, self.heads, self.groups)
            query, key, value = cut(whole, _rows(whole, self.heads, self.groups))
            if not self.key and not is_zero(key):
                raise ShapeError("the key's part is no longer zero, and has nowhere to go.")
            return [query, key, value] if self.key else [query, value]

        return rewritten(tensors, [self.into], self._parts, split)


@dataclass(frozen=True)
class InterleaveQKV(Operator):
    """Re-order a fused QKV from concatenated to interleaved (see `MergeQKV`)."""

    name: str
    _: KW_ONLY
    heads: int
    groups: int

    def __post_init__(self) -> None:
        _check_heads(self.heads, self.groups)

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        names, counts = [self.name], (self.heads, self.groups)
        return rewritten(tensors, names, names, lambda whole: [_interleaved(whole, *counts)])

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        names, counts = [self.name], (self.heads, self.groups)
        return rewritten(tensors, names, names, lambda whole: [_concatenated(whole, *counts)])


def _check_heads(heads: int, groups: int) -> None:
    if not 0 < groups <= heads or heads % groups:
        raise SnugfitError(f"{heads} heads cannot form {groups} key/value groups.")


def _stacked(parts: Sequence[Value], rows: Sequence[int]) -> Value:
    if (found := [size_of(part, 0) for part in parts]) != list(rows):
        raise ShapeError(f"the rows should number {list(rows)}, not {found}.")
    return joined(parts)


def _rows(whole: Value, heads: int, groups: int) -> list[int]:
    head = divided(size_of(whole, 0), heads + 2 * groups)
    return [heads * head, groups * head, groups * head]


def _interleaved(whole: Value, heads: int, groups: int) -> Value:
    kinds = [cut_evenly(kind, groups) for kind in cut(whole, _rows(whole, heads, groups))]
    return joined([part for group in zip(*kinds, strict=True) for part in group])


def _concatenated(whole: Value, heads: int, groups: int) -> Value:
    rows = [each // groups for each in _rows(whole, heads, groups)]
    by_group = [cut(group, rows) for group in cut_evenly(whole, groups)]
    return joined([part for kind in zip(*by_group, strict=True) for part in kind])
