"""The operations on Triton's kernels, cuBLAS and PyTorch's flash attention.

Nothing here reads a value back from the device, so the host runs ahead of it.
"""

from collections.abc import Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from snugfit.ops.backends import reference
from snugfit.ops.backends.reference import learns, quantize_blocks, round_in_turn
from snugfit.ops.backends.triton import loss, rows, weights
from snugfit.ops.backends.triton.attention import attend_to_cache, rotate
from snugfit.ops.specs import (
    ACTIVATION_DTYPES,
    Gate,
    Heads,
    Norm,
    Packed,
    Precision,
    Projection,
    Rotation,
    Span,
)
from snugfit.ops.transfer import send

__all__ = [
    "attention",
    "dequantize",
    "project",
    "quantize_blocks",
    "rms_norm",
    "round_in_turn",
    "token_losses",
]

_PANEL = 1 << 26  # weights that are unpacked at once
_LOGITS = 1 << 27  # in a chunk of the loss
_FEW_ROWS = 4  # up to here, reading packed weights for each row moves less than unpacking them


def dequantize(weight: Packed, first_row: int, last_row: int, dtype: torch.dtype) -> Tensor:
    unpack = weights.unpack if weights.can_read(weight) else reference.dequantize
    return unpack(weight, first_row, last_row, dtype)


def _panels(weight: Tensor | Packed, dtype: torch.dtype) -> Iterator[tuple[slice, Tensor]]:
    """Some of the weight's rows, and their values."""
    count, width = weight.shape
    is_ready = isinstance(weight, Tensor) and weight.dtype == dtype
    step = count if is_ready else max(_PANEL // width // 128, 1) * 128
    for first in range(0, count, step):
        last = min(first + step, count)
        if isinstance(weight, Tensor):
            yield slice(first, last), weight[first:last].to(dtype)
        else:
            yield slice(first, last), dequantize(weight, first, last, dtype)


def _multiply(x: Tensor, weight: Tensor | Packed, out: Tensor) -> None:
    """`out[:] = x @ weight.T`. cuBLAS writes to some columns of a matrix as fast as to all."""
    if isinstance(weight, Packed) and len(x) <= _FEW_ROWS and weights.can_read(weight):
        weights.multiply(x, weight, out)
        return
    for part, panel in _panels(weight, x.dtype):
        torch.mm(x, panel.T, out=out[:, part])


def _multiply_back(dy: Tensor, weight: Tensor | Packed, total: Tensor | None) -> Tensor:
    """`total + dy @ weight`, in place."""
    for part, panel in _panels(weight, dy.dtype):
        total = dy[:, part] @ panel if total is None else total.addmm_(dy[:, part], panel)
    assert total is not None
    return total


def _prepared(x: Tensor, before: Norm | Gate | None, dtype: torch.dtype) -> Tensor:
    return x.to(dtype) if before is None else rows.prepare(x, before, dtype)


def _project(
    x: Tensor,
    residual: Tensor | None,
    layers: Sequence[Projection],
    precision: Precision,
    before: Norm | Gate | None,
) -> tuple[Tensor, Tensor | None]:
    """The result, and LoRA's low-rank activations."""
    x = _prepared(x, before, ACTIVATION_DTYPES[precision])
    widths = [layer.weight.shape[0] for layer in layers]
    y = x.new_empty((len(x), sum(widths)))
    downs = [layer.lora.a for layer in layers if layer.lora]
    low_rank = x @ torch.cat(downs).to(x.dtype).T if downs else None
    lows = iter(() if low_rank is None else low_rank.split([len(a) for a in downs], dim=1))
    for (weight, bias, lora), out in zip(layers, y.split(widths, dim=1), strict=True):
        _multiply(x, weight, out)
        if bias is not None:
            out.add_(bias)
        if lora:
            out.addmm_(next(lows), lora.b.to(x.dtype).T, alpha=lora.scale)
    return y if residual is None else (residual + y).to(residual.dtype), low_rank


class _Project(torch.autograd.Function):
    """Keeps only its input: the backward prepares that, and unpacks the weights, once more."""

    @staticmethod
    def forward(
        ctx: Any, spec: tuple[Any, ...], x: Tensor, residual: Tensor | None, *factors: Tensor
    ) -> Tensor:
        y, low_rank = _project(x, residual, *spec)
        ctx.spec, ctx.dtype = spec, x.dtype
        # The backward needs the residual stream no more exactly than the other activations.
        ctx.save_for_backward(x.bfloat16() if spec[1] == "bf16" else x, low_rank, *factors)
        return y

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dtotal: Tensor) -> tuple[Tensor | None, ...]:
        layers, precision, before = ctx.spec
        x, low_rank, *factors = ctx.saved_tensors
        dtype = ACTIVATION_DTYPES[precision]
        dys = dtotal.to(dtype).split([layer.weight.shape[0] for layer in layers], dim=1)
        dx, gradients = None, []
        if ctx.needs_input_grad[1]:
            for layer, dy in zip(layers, dys, strict=True):
                dx = _multiply_back(dy, layer.weight, dx)
        if factors:
            adapted = [
                (layer.lora, dy) for layer, dy in zip(layers, dys, strict=True) if layer.lora
            ]
            ranks = [len(lora.a) for lora, _ in adapted]
            dlow = torch.cat([dy @ (lora.scale * lora.b).to(dtype) for lora, dy in adapted], dim=1)
            das = (dlow.T @ _prepared(x, before, dtype)).split(ranks)
            for (lora, dy), da, low in zip(adapted, das, low_rank.split(ranks, dim=1), strict=True):
                gradients += [da.float(), (dy.T @ low).float().mul_(lora.scale)]
            if dx is not None:
                dx.addmm_(dlow, torch.cat(factors[0::2]).to(dtype))
        if dx is not None and before is not None:
            dx = rows.prepare_backward(x, before, dx, ctx.dtype)
        return None, dx, dtotal if ctx.needs_input_grad[2] else None, *gradients


def project(
    x: Tensor,
    layers: Sequence[Projection],
    precision: Precision,
    before: Norm | Gate | None,
    residual: Tensor | None,
) -> Tensor:
    if not reference.is_fusable(layers, before):
        multiply = partial(reference.product_by, project, precision)
        return reference.project(x, layers, precision, before, residual, multiply)
    factors = reference.lora_factors(layers)
    if learns(x, residual, *factors):
        return _Project.apply((layers, precision, before), x.contiguous(), residual, *factors)
    with torch.no_grad():
        return _project(x.contiguous(), residual, layers, precision, before)[0]


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, norm: Norm) -> Tensor:
        ctx.norm = norm
        ctx.save_for_backward(x)
        return rows.prepare(x, norm, x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        (x,) = ctx.saved_tensors
        return rows.prepare_backward(x, ctx.norm, dy.contiguous(), x.dtype), None


def rms_norm(x: Tensor, norm: Norm) -> Tensor:
    if learns(norm.weight):
        return reference.rms_norm(x, norm)
    return _Norm.apply(x.contiguous().view(-1, x.shape[-1]), norm).view(x.shape)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, qkv: Tensor, heads: Heads, rotation: Rotation) -> Tensor:
        ctx.spec = heads, Rotation(*(each.contiguous() for each in rotation))
        return rotate(qkv.contiguous(), *ctx.spec)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None, None]:
        heads, rotation = ctx.spec
        return rotate(dy.contiguous(), heads, rotation, sign=-1.0), None, None


@lru_cache(maxsize=8)
def _on_device(numbers: tuple[int, ...], device: torch.device) -> Tensor:
    """Every layer of a pass asks for the same ones."""
    with torch.inference_mode(False):  # a later pass may save them for its backward
        return send(torch.tensor(numbers, dtype=torch.int32), device)


def has_flash_attention(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


def attention(
    qkv: Tensor, heads: Heads, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None
) -> Tensor:
    qkv = _Rotate.apply(qkv, heads, rotation)
    longest = max(span.length for span in spans)
    if cache is not None and longest == 1:
        places = tuple(number for span in spans for number in span[1:])
        return attend_to_cache(qkv, heads, _on_device(places, qkv.device), cache)
    q, k, v = qkv.unflatten(1, (-1, heads.size)).split([heads.query, *[heads.key_value] * 2], dim=1)
    # Between 192 and 256 channels, consumer cards have no backward.
    suits = heads.size % 8 == 0 and (heads.size <= 192 or heads.size == 256) and not heads.softcap
    suits = suits and cache is None and longest > 1 and qkv.dtype != torch.float32
    if not (suits and has_flash_attention(qkv.device)):
        by_head = (each.transpose(0, 1) for each in (q, k, v))
        return reference.attend_spans(*by_head, heads=heads, spans=spans, cache=cache)
    starts = _on_device((0, *accumulate(span.length for span in spans)), qkv.device)
    # `torch.nn.attention.varlen` calls this too, but its own arguments differ in each release.
    out, *_ = torch.ops.aten._flash_attention_forward(
        *(q, k, v, starts, starts, longest, longest),
        dropout_p=0.0,
        is_causal=not heads.window,
        return_debug_mask=False,
        scale=heads.scale,
        window_size_left=heads.window - 1,
        window_size_right=0,
    )
    return out.flatten(1)


def _chunks(
    hidden: Tensor, head: Tensor | Packed, targets: Tensor, softcap: float, gradient: bool
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Some rows, their losses, and the gradient of their logits, which the next rows overwrite."""
    words = head.shape[0]
    step = max(_LOGITS // words // 128, 1) * 128
    room = hidden.new_empty((min(step, len(hidden)), words))
    for first in range(0, len(hidden), step):
        part = slice(first, first + step)
        logits = room[: len(hidden) - first]
        _multiply(hidden[part], head, logits)
        yield part, loss.cross_entropy(logits, targets[part], softcap, gradient), logits


class _Losses(torch.autograd.Function):
    """The forward's sweep over the vocabulary yields the rows' gradient too.

    A trained head takes a second sweep, as only the backward knows each row's weight.
    """

    @staticmethod
    def forward(
        ctx: Any, hidden: Tensor, head: Tensor | Packed, gradient: bool, *spec: Any
    ) -> Tensor:
        targets, dtype, softcap = spec
        hidden = hidden.to(dtype).contiguous()
        losses = hidden.new_empty(len(hidden), dtype=torch.float32)
        slopes = torch.empty_like(hidden) if gradient else None
        for part, found, dlogits in _chunks(hidden, head, targets, softcap, gradient):
            losses[part] = found
            if slopes is not None:
                slopes[part] = _multiply_back(dlogits, head, None)
        ctx.spec = head, targets, softcap
        ctx.save_for_backward(slopes, hidden if ctx.needs_input_grad[1] else None)
        return losses

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dlosses: Tensor) -> tuple[Tensor | None, ...]:
        (slopes, hidden), (head, targets, softcap) = ctx.saved_tensors, ctx.spec
        dhead = None
        if hidden is not None:
            dhead = torch.zeros_like(head)
            for part, _, dlogits in _chunks(hidden, head, targets, softcap, gradient=True):
                dhead += dlogits.T @ (hidden[part] * dlosses[part, None]).to(hidden.dtype)
        return None if slopes is None else slopes * dlosses[:, None], dhead, None, None, None, None


def token_losses(
    hidden: Tensor, head: Tensor | Packed, targets: Tensor, precision: Precision, softcap: float
) -> Tensor:
    spec = targets.long().contiguous(), ACTIVATION_DTYPES[precision], softcap
    return _Losses.apply(hidden, head, learns(hidden), *spec)
