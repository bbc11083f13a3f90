"""The operations on the native kernels, each with a hand-written backward."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.ops.backends import native, reference
from snugfit.ops.backends.buffers import empty
from snugfit.ops.backends.reference import learns
from snugfit.ops.formats import nf4
from snugfit.ops.specs import (
    ACTIVATION_DTYPES,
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

_AMX_ROWS = 64  # with fewer, unpacking the weight costs more than AMX saves


def _rows(x: Tensor) -> Tensor:
    """`x` with contiguous rows, which a gradient from `sum` or `transpose` lacks."""
    return x if x.stride(1) == 1 and x.stride(0) >= x.shape[1] else x.contiguous()


def _like(x: Tensor) -> Tensor:
    return empty(x.shape[0], x.shape[1], x.dtype)


def quantize_blocks(weight: Tensor) -> tuple[Tensor, Tensor]:
    blocks = -(-weight.numel() // nf4.BLOCK)
    codes = weight.new_empty((blocks, nf4.BLOCK // 2), dtype=torch.uint8)
    scales = weight.new_empty(blocks, dtype=torch.float32)
    native.kernels().quantize(weight.contiguous().view(-1), codes, scales)
    return codes, scales


def dequantize(weight: Packed, first_row: int, last_row: int, dtype: torch.dtype) -> Tensor:
    out = empty(last_row - first_row, weight.shape[1], dtype)
    native.kernels().dequantize(weight, first_row, out)
    return out


def round_in_turn(
    aims: Tensor, origins: Tensor, feedback: Tensor, levels: Tensor, uniform: bool
) -> Tensor:
    chosen = torch.empty(aims.shape, device=aims.device, dtype=torch.float32)
    native.kernels().round_in_turn(*map(_rows, (aims, origins, feedback)), levels, uniform, chosen)
    return chosen


def _project(
    x: Tensor,
    residual: Tensor | None,
    layers: Sequence[Projection],
    precision: Precision,
    before: Norm | Gate | None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and LoRA's low-rank activations."""
    rows, checked = x.shape[0], native.layers(layers)
    dtype = ACTIVATION_DTYPES[precision] if residual is None else residual.dtype
    y = empty(rows, checked.outputs, dtype)
    low_rank = empty(rows, checked.ranks, torch.float32) if checked.ranks else None
    native.kernels().project(x, before, checked, precision, low_rank, residual, y)
    return y, low_rank


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: tuple[Any, ...], x: Tensor, residual: Tensor | None, *factors: Tensor
    ) -> Tensor:
        y, low_rank = _project(x, residual, *spec)
        precision = spec[1]
        ctx.spec, ctx.dtype = spec, x.dtype
        if x.dtype == torch.float32 and ACTIVATION_DTYPES[precision] == torch.bfloat16:
            # The backward needs the residual stream no more exactly than the other activations.
            x = empty(x.shape[0], x.shape[1], torch.bfloat16).copy_(x)
        ctx.save_for_backward(x, low_rank, *factors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        layers, precision, before = ctx.spec
        x, low_rank, *factors = ctx.saved_tensors
        dx = empty(x.shape[0], x.shape[1], ctx.dtype) if ctx.needs_input_grad[1] else None
        gradients = [torch.empty_like(factor) for factor in factors]
        native.kernels().project_backward(
            x, before, native.layers(layers), precision, low_rank, _rows(dy), dx, gradients
        )
        return None, dx, dy if ctx.needs_input_grad[2] else None, *gradients


@cache
def _has_amx() -> bool:
    return torch.cpu._is_amx_tile_supported() and torch.cpu._init_amx()


def project(
    x: Tensor,
    layers: Sequence[Projection],
    precision: Precision,
    before: Norm | Gate | None,
    residual: Tensor | None,
) -> Tensor:
    rows = x.shape[0]
    unfused = partial(reference.project, x, layers, precision, before, residual)
    if precision == "bf16" and rows >= _AMX_ROWS and native.uncapped() and _has_amx():
        return unfused(partial(reference.product, unpack=dequantize))  # oneDNN multiplies
    if rows == 0:
        return unfused()
    if not reference.is_fusable(layers, before):
        return unfused(partial(reference.product_by, project, precision))
    x, residual = _rows(x), None if residual is None else _rows(residual)
    factors = reference.lora_factors(layers)
    if learns(x, residual, *factors):
        return _Project.apply((layers, precision, before), x, residual, *factors)
    return _project(x, residual, layers, precision, before)[0]


def decoding(
    layers: Sequence[Projection], precision: Precision, before: Norm | Gate | None
) -> Projector:
    kernels, checked = native.kernels(), native.layers(layers)
    outputs, ranks, dtype = checked.outputs, checked.ranks, ACTIVATION_DTYPES[precision]
    low_rank = empty(1, ranks, torch.float32)

    def run(x: Tensor, residual: Tensor | None = None) -> Tensor:
        rows = x.shape[0]
        if rows >= _AMX_ROWS:
            return project(x, layers, precision, before, residual)
        y = empty(rows, outputs, dtype if residual is None else residual.dtype)
        low = low_rank if rows == 1 else empty(rows, ranks, torch.float32)
        kernels.project(x, before, checked, precision, low, residual, y)
        return y

    return run


def _norm(x: Tensor, norm: Norm) -> Tensor:
    y = _like(x)
    native.kernels().norm(x, norm, y)
    return y


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return _norm(x, norm)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        dx = _like(x)
        native.kernels().norm_backward(x, ctx.norm, _rows(dy), dx)
        return dx, None


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    if learns(norm.weight):
        return reference.rms_norm(x, norm)
    rows = _rows(x.reshape(-1, x.shape[-1]))
    return (_Norm.apply if learns(x) else _norm)(rows, norm).view(x.shape)


def _attend(
    qkv: Tensor, heads: Heads, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None
) -> tuple[Tensor, Tensor]:
    out = empty(qkv.shape[0], heads.query * heads.size, qkv.dtype)
    log_sum = empty(qkv.shape[0], heads.query, torch.float32)
    rows = None if cache is None else cache.view(-1, heads.size)
    native.kernels().attend(qkv, heads, rotation, spans, rows, out, log_sum)
    return out, log_sum


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, *spec: Any) -> Tensor:
        heads, rotation, spans = ctx.spec = spec
        out, log_sum = _attend(qkv, heads, rotation, spans, None)
        ctx.save_for_backward(qkv, out, log_sum)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        qkv, out, log_sum = ctx.saved_tensors
        dqkv = _like(qkv)
        native.kernels().attend_backward(qkv, *ctx.spec, out, log_sum, _rows(dout), dqkv)
        return dqkv, None, None, None


def attention(
    qkv: Tensor, heads: Heads, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None
) -> Tensor:
    if cache is None and learns(qkv):
        return _Attention.apply(_rows(qkv), heads, rotation, spans)
    return _attend(_rows(qkv), heads, rotation, spans, cache)[0]


class _Losses(torch.autograd.Function):
    """The forward's sweep over the vocabulary yields the gradient too."""

    @staticmethod
    def forward(ctx: Any, hidden: Tensor, is_learning: bool, *spec: Any) -> Tensor:
        rows, width = hidden.shape
        losses = hidden.new_empty(rows, dtype=torch.float32)
        gradient = empty(rows, width, torch.float32) if is_learning else None
        native.kernels().loss(hidden, *spec, losses, gradient)
        ctx.save_for_backward(gradient)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,) = ctx.saved_tensors
        dhidden = torch.mul(gradient, dlosses[:, None], out=_like(gradient))
        return dhidden, None, None, None, None, None


def token_losses(
    hidden: Tensor, head: Tensor | Packed, targets: Tensor, precision: Precision, softcap: float
) -> Tensor:
    if learns(head):
        return reference.token_losses(hidden, head, targets, precision, softcap)
    targets = targets.long().contiguous()
    return _Losses.apply(_rows(hidden), learns(hidden), head, targets, precision, softcap)
