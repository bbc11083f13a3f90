"""What the operations take. Activations are `[tokens, width]`: sequences end to end, unpadded."""

from typing import Literal, NamedTuple, Protocol

import torch
from torch import Tensor

from snugfit.ops.formats.packed import Packed as Packed

Precision = Literal["fp32", "bf16", "fp16", "int8"]

# How values between operations are stored. The residual stream is always fp32.
ACTIVATION_DTYPES: dict[Precision, torch.dtype] = {
    "fp32": torch.float32,
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "int8": torch.bfloat16,
}


class Lora(NamedTuple):
    """Adds `scale * dropout(x) @ a.T @ b.T`."""

    a: Tensor  # [rank, inputs], fp32
    b: Tensor  # [outputs, rank], fp32
    scale: float
    dropout: float = 0.0  # zero outside training


class Projection(NamedTuple):
    weight: Tensor | Packed  # [outputs, inputs]
    bias: Tensor | None = None
    lora: Lora | None = None


class Norm(NamedTuple):
    """RMSNorm: `x / rms(x) * (offset + weight)`."""

    weight: Tensor
    eps: float
    offset: float = 0.0


# Halves a `[gate | up]` row: `activation(gate) * up`.
Gate = Literal["silu", "gelu_tanh"]


class Projector(Protocol):
    """`project` with its layers, precision and prologue filled in."""

    def __call__(self, x: Tensor, *, residual: Tensor | None = None) -> Tensor: ...


class Heads(NamedTuple):
    """The shape of attention. A row of `qkv` is `[query heads | key heads | value heads]`."""

    query: int
    key_value: int
    size: int
    scale: float
    window: int = 0  # a token sees this many tokens, itself included; 0 is all before it
    softcap: float = 0.0  # scores become `softcap * tanh(score / softcap)`; 0 is off


class Rotation(NamedTuple):
    """RoPE angles, fp32 `[tokens, pairs]`. Channel `i < pairs` turns with channel `i + pairs`."""

    cos: Tensor
    sin: Tensor


class Span(NamedTuple):
    """One sequence of a batch: its next `length` rows."""

    length: int
    past: int = 0  # tokens of this sequence that the cache already holds
    slot: int = 0  # the cache row of its first token
