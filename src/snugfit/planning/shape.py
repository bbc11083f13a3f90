"""A model as the planner sees it: the sizes of its matrices."""

import hashlib
from collections import Counter
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import Literal, NamedTuple


class Matrix(NamedTuple):
    """One product. Layers that share an input are computed side by side."""

    inputs: int
    layers: tuple[tuple[str, int], ...]  # each one's name and outputs
    cut: Literal["outputs", "inputs", "whole"]  # what tensor parallelism divides

    @property
    def outputs(self) -> int:
        return sum(outputs for _, outputs in self.layers)

    @property
    def size(self) -> int:
        return self.inputs * self.outputs


@dataclass(frozen=True)
class Attention:
    matrices: tuple[Matrix, ...]
    heads: int
    key_value_heads: int
    key_size: int
    value_size: int
    window: int = 0  # 0 sees every earlier token


@dataclass(frozen=True)
class Mlp:
    """With `experts`, each token goes through `active` copies of `routed`, and then `matrices`."""

    matrices: tuple[Matrix, ...]
    routed: tuple[Matrix, ...] = ()
    experts: int = 0
    active: int = 0


class Layer(NamedTuple):
    attention: Attention
    mlp: Mlp


Part = Attention | Mlp | Literal["embedding", "head"]


@dataclass(frozen=True, eq=False)
class Shape:
    """Biases are left out: they are under a thousandth of any real model."""

    architecture: str
    width: int
    vocabulary: int
    positions: int  # rows of a learned table of positions
    context_length: int | None
    tied: bool
    dropout: bool
    stored_bytes: int  # of one weight in the checkpoint
    layers: tuple[Layer, ...]

    @cached_property
    def kinds(self) -> Counter[Layer]:
        return Counter(self.layers)

    @cached_property
    def running_counts(self) -> list[list[int]]:
        """For each of `kinds`, how many of the first n layers are of it."""
        return [[0, *accumulate(int(each == kind) for each in self.layers)] for kind in self.kinds]

    @property
    def attention(self) -> Attention:
        return self.layers[0].attention

    @property
    def matrices(self) -> list[Matrix]:
        """Those that LoRA can adapt, in all layers."""
        return [matrix for layer in self.layers for part in layer for matrix in part.matrices]

    @property
    def linear_names(self) -> list[str]:
        return list(dict.fromkeys(name for matrix in self.matrices for name, _ in matrix.layers))

    @property
    def experts(self) -> int:
        return max(mlp.experts for _, mlp in self.kinds)

    @property
    def parameters(self) -> int:
        tables = (2 - self.tied) * self.vocabulary + self.positions
        return (tables + 1) * self.width + sum(
            count * (self._weights(layer, layer.mlp.experts) + 2 * self.width)
            for layer, count in self.kinds.items()
        )

    @property
    def fingerprint(self) -> str:
        """Of the blocks' sizes, so a profile of a few layers also serves the whole model."""
        sizes = [
            (
                [(matrix.inputs, matrix.outputs) for matrix in matrices],
                (attention.heads, attention.key_value_heads, attention.window, mlp.experts),
            )
            for attention, mlp in self.kinds
            for matrices in [(*attention.matrices, *mlp.matrices, *mlp.routed)]
        ]
        return hashlib.sha256(repr((self.vocabulary, sizes)).encode()).hexdigest()[:16]

    def operations(self, length: int, trains_base: bool) -> float:
        """Useful operations for one token: nothing masked, and nothing done twice."""
        weights, scores = self.vocabulary * self.width, 0.0
        for layer, count in self.kinds.items():
            attention = layer.attention
            weights += count * self._weights(layer, layer.mlp.active)
            channels = attention.heads * (attention.key_size + attention.value_size)
            scores += count * channels * keys_seen(length, attention.window)
        return (6 if trains_base else 4) * weights + 6 * scores

    def _weights(self, layer: Layer, experts: int) -> int:
        attention, mlp = layer
        dense = sum(matrix.size for matrix in (*attention.matrices, *mlp.matrices))
        router = mlp.experts * self.width
        return dense + router + experts * sum(matrix.size for matrix in mlp.routed)


def keys_seen(length: int, window: int) -> float:
    """By the average token of a causal sequence."""
    window = min(window or length, length)
    return window - window * (window - 1) / (2 * length)
