"""The operations that a model is made of. Each runs on the best backend for its device."""

from collections.abc import Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.ops.backends import (
    backend,
    choose_precision,
    cpu,
    describe_kernels,
    int8_drops_a_bit,
    kernels,
    reference,
    warn_of_missing_kernels,
)
from snugfit.ops.backends.buffers import releasing_buffers
from snugfit.ops.formats import int8, nf4
from snugfit.ops.formats.nf4 import NF4
from snugfit.ops.recompute import recompute
from snugfit.ops.specs import (
    Gate,
    Heads,
    Norm,
    Packed,
    Precision,
    Projection,
    Projector,
    Rotation,
    Span,
)
from snugfit.ops.transfer import send

__all__ = [
    "attention",
    "choose_precision",
    "dequantize",
    "dequantize_panels",
    "describe_kernels",
    "int8_drops_a_bit",
    "kernels",
    "project",
    "projector",
    "prologue",
    "quantize_base",
    "quantize_nf4",
    "recompute",
    "releasing_buffers",
    "rms_norm",
    "round_in_turn",
    "send",
    "token_losses",
    "warn_of_missing_kernels",
]


def quantize_base(weight: Tensor, bits: int, name: str) -> Packed:
    """Pack a frozen matrix in NF4 or in int8. `name` is for the error about a bad value."""
    if bits == 4:
        return quantize_nf4(weight, name)
    packed = int8.quantize(weight.detach())
    _check_scales(packed.scales.view(torch.float16), name)
    return packed


def quantize_nf4(weight: Tensor, name: str) -> NF4:
    rows, width = weight.shape
    codes, scales = backend(weight).quantize_blocks(weight.detach())
    _check_scales(scales, name)
    return NF4(codes, *nf4.pack_scales(scales), (rows, width))


def _check_scales(scales: Tensor, name: str) -> None:
    if not scales.isfinite().all():
        raise SnugfitError(
            f"The weight {name} holds NaN or Inf: get an undamaged copy of the model."
        )


def dequantize(weight: Tensor | Packed, dtype: torch.dtype = torch.float32) -> Tensor:
    """The weight as a dense matrix. One that is dense already is only cast, so it may be shared."""
    if isinstance(weight, Tensor):
        return weight.to(dtype)
    return backend(weight.codes).dequantize(weight, 0, weight.shape[0], dtype)


def dequantize_panels(weight: Packed, rows: int) -> Iterator[Tensor]:
    """The fp32 values, `rows` rows at a time."""
    total = weight.shape[0]
    for first in range(0, total, rows):
        last = min(first + rows, total)
        yield backend(weight.codes).dequantize(weight, first, last, torch.float32)


def round_in_turn(
    aims: Tensor, origins: Tensor, feedback: Tensor, levels: Tensor, uniform: bool
) -> Tensor:
    """Row `j` is the level nearest to `aims[j] + feedback[j, :j] @ (origins - result)[:j]`.

    All are fp32, of up to 128 rows. `uniform` says that the levels are consecutive integers.
    """
    return backend(aims).round_in_turn(aims, origins, feedback, levels, uniform)


def project(
    x: Tensor,
    layers: Sequence[Projection],
    precision: Precision,
    *,
    before: Norm | Gate | None = None,
    residual: Tensor | None = None,
) -> Tensor:
    """`residual + [layer(before(x)) for layer in layers]`, the outputs side by side.

    The result has the type of `residual`, or without one the precision's activation type.
    """
    return backend(x).project(x, layers, precision, before, residual)


def projector(
    layers: Sequence[Projection], precision: Precision, before: Norm | Gate | None, decoding: bool
) -> Projector:
    """`project`, waiting for its input.

    With `decoding` the layers are checked once rather than once a token, which would take as long
    as a small product. The result then computes no gradients, and the weights must not be moved.
    """
    weight = layers[0].weight
    if decoding and backend(weight.codes if isinstance(weight, Packed) else weight) is cpu:
        return cpu.decoding(layers, precision, before)
    return partial(project, layers=layers, precision=precision, before=before)


def prologue(x: Tensor, before: Norm | Gate | None) -> Tensor:
    """What `project` multiplies by its layers."""
    return rms_norm(x, before) if isinstance(before, Norm) else reference.prologue(x, before)


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalize the last dimension; the type stays."""
    return backend(x).rms_norm(x, norm)


def attention(
    qkv: Tensor,
    heads: Heads,
    rotation: Rotation,
    spans: Sequence[Span],
    cache: Tensor | None = None,
) -> Tensor:
    """RoPE, then causal attention within each span: `[tokens, query heads * size]`.

    `cache` is fp32 `[2, key/value heads, slots, size]`. It gains the new keys and values, and
    allows no gradient.
    """
    return backend(qkv).attention(qkv, heads, rotation, spans, cache)


def token_losses(
    hidden: Tensor,
    head: Tensor | Packed,
    targets: Tensor,
    precision: Precision,
    softcap: float = 0.0,
) -> Tensor:
    """Each row's fp32 cross-entropy of `hidden @ head.T`, without ever holding all the logits."""
    return backend(hidden).token_losses(hidden, head, targets, precision, softcap)
