"""What is known of a family, for one config."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

import torch

from snugfit.checkpoints.streaming.lazy import LazyTensor, Shape
from snugfit.operators import Chain, Operator
from snugfit.operators.base import Tensors, Value
from snugfit.operators.patterns import match

Shapes = dict[str, Shape]


@dataclass(frozen=True)
class Spelling:
    """Another way in which Hugging Face checkpoints store the family."""

    sign: str  # the pattern of a name that only such checkpoints have
    to_usual: Operator


@dataclass(frozen=True)
class Family:
    shapes: Shapes  # of every Hugging Face tensor, in the usual spelling
    operators: list[Operator]
    embedding: str
    head: str
    spellings: dict[str, Spelling] = field(default_factory=dict)
    # Patterns of what Megatron has no place for: values that Transformers computes anyway,
    derived: tuple[str, ...] = ("*.inv_freq",)
    # and weights of parts that it does not run.
    unconverted: tuple[str, ...] = ()

    @property
    def to_megatron(self) -> Chain:
        return Chain(*self.operators)

    def megatron_shapes(self) -> Shapes:
        empty = {name: LazyTensor(shape, torch.float32) for name, shape in self.shapes.items()}
        return {name: each.shape for name, each in self.to_megatron.apply(empty).items()}

    def spellings_of(self, names: Collection[str]) -> list[str]:
        signs = self.spellings.items()
        return [key for key, each in signs if any(matches(name, [each.sign]) for name in names)]

    def from_spelling(self, spellings: Collection[str]) -> Chain:
        return Chain(*(each.to_usual for key, each in self.spellings.items() if key in spellings))


@dataclass(frozen=True)
class Reversed(Operator):
    operator: Operator

    def apply(self, tensors: Tensors) -> dict[str, Value]:
        return self.operator.revert(tensors)

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return self.operator.apply(tensors)


def matches(name: str, patterns: Iterable[str]) -> bool:
    return any(match(pattern, name) is not None for pattern in patterns)


def module(name: str, *shape: int, bias: bool = False) -> Shapes:
    """A linear layer, a convolution or a norm."""
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {prefix + name: shape for name, shape in shapes.items()}


def repeated(prefix: str, count: int, shapes: Shapes) -> Shapes:
    return {f"{prefix}{n}.{name}": shape for n in range(count) for name, shape in shapes.items()}
