"""Which path a fused linear or an RMSNorm takes, and their autograd functions.

The `cpu` and `gpu` backends supply the forward and backward kernels. What those do not cover
goes to the `reference` backend.
"""

from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.ops.backends import backend, cpu, reference
from snugfit.ops.specs import LinearOp, LinearWeights, Norm, Packed, Precision, needs_grad


class _FusedLinear(torch.autograd.Function):
    """Saves only its input. The backward runs the prologue and dequantizes the weights again."""

    @staticmethod
    def forward(
        ctx: Any, op: LinearOp, x: Tensor, residual: Tensor | None, *lora: Tensor
    ) -> Tensor:
        ctx.kernels, ctx.op, ctx.dtype = backend(x), op, x.dtype
        y, low_rank = ctx.kernels.linear_forward(x, op, residual)
        if x.dtype == torch.float32 and op.dtype == torch.bfloat16:
            # The backward needs the residual stream no more exactly than the other activations.
            x = ctx.kernels.empty_like(x, dtype=torch.bfloat16).copy_(x)
        ctx.save_for_backward(x, low_rank, *lora)  # `lora` so that autograd sees in-place changes
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x, low_rank, *_ = ctx.saved_tensors
        dx_dtype = ctx.dtype if ctx.needs_input_grad[1] else None
        dx, dlora = ctx.kernels.linear_backward(x, ctx.op, low_rank, dy, dx_dtype)
        return None, dx, dy if ctx.needs_input_grad[2] else None, *dlora


def linear(x: Tensor, op: LinearOp, residual: Tensor | None = None) -> Tensor:
    kernels = backend(x)
    if kernels is reference or len(x) == 0:
        return reference.linear(x, op, residual)
    if kernels is cpu and cpu.should_use_amx(len(x), op.precision):  # which oneDNN has kernels for
        return reference.linear(x, op, residual, partial(reference.matmul, unpack=cpu.dequantize))
    if not op.is_fusable:
        return reference.linear(x, op, residual, partial(_matmul, op.precision))
    x, lora = kernels.contiguous_rows(x), op.lora_factors
    residual = None if residual is None else kernels.contiguous_rows(residual)
    if needs_grad(x, residual, *lora):
        return _FusedLinear.apply(op, x, residual, *lora)
    return kernels.linear_forward(x, op, residual)[0]


def _matmul(precision: Precision, x: Tensor, weight: Tensor | Packed) -> Tensor:
    """Inside an unfused linear, a frozen weight still goes to the kernels."""
    if needs_grad(weight):
        return reference.matmul(x, weight)
    return linear(x, LinearOp([LinearWeights(weight)], precision))


class _RmsNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm, kernels: ModuleType) -> Tensor:
        ctx.norm, ctx.kernels = norm, kernels
        ctx.save_for_backward(x)
        return kernels.norm_forward(x, norm, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        (x,), dy = ctx.saved_tensors, ctx.kernels.contiguous_rows(dy)
        return ctx.kernels.norm_backward(x, ctx.norm, dy, x.dtype), None, None


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    """Normalize the last dimension, keeping the dtype."""
    kernels = backend(x)
    if kernels is reference or needs_grad(norm.weight):
        return reference.rms_norm(x, norm)
    rows = kernels.contiguous_rows(x.reshape(-1, x.shape[-1]))
    if needs_grad(x):
        return _RmsNorm.apply(rows, norm, kernels).view(x.shape)
    return kernels.norm_forward(rows, norm, x.dtype).view(x.shape)
