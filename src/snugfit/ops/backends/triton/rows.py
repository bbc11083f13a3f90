"""The prologues of a fused linear, and their gradients: RMSNorm, and the gated activation.

All tensors are contiguous. The arithmetic is in fp32, whatever their types.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.ops.backends.triton.launching import launch
from snugfit.ops.specs import Gate, Norm

_TILE = 2048


def prologue(x: Tensor, before: Norm | Gate, dtype: torch.dtype) -> Tensor:
    width = x.shape[1] if isinstance(before, Norm) else x.shape[1] // 2
    out = x.new_empty((len(x), width), dtype=dtype)
    _run(out, x, before, None)
    return out


def prologue_backward(x: Tensor, before: Norm | Gate, dy: Tensor, dtype: torch.dtype) -> Tensor:
    dx = torch.empty_like(x, dtype=dtype)
    _run(dx, x, before, dy)
    return dx


def _run(out: Tensor, x: Tensor, before: Norm | Gate, dy: Tensor | None) -> None:
    rows, width = x.shape
    if isinstance(before, Norm):
        block = triton.next_power_of_2(width)
        together = max(_TILE // block, 1)
        norm = before.weight, float(before.eps), float(before.offset)
        grid, tile = (triton.cdiv(rows, together),), together * block
        launch(_norm, grid, tile, out, x, dy, *norm, rows, width, together, block)
    else:
        count = rows * (width // 2)
        grid = (triton.cdiv(count, _TILE),)
        launch(_gate, grid, _TILE, out, x, dy, count, width // 2, before, _TILE)


@triton.jit(do_not_specialize=["rows"])
def _norm(
    out, x, dy, weight, eps, offset, rows,
    WIDTH: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    column = tl.arange(0, BLOCK)[None, :]
    at, inside = row * WIDTH + column, (row < rows) & (column < WIDTH)
    values = tl.load(x + at, inside, other=0.0).to(tl.float32)
    gain = offset + tl.load(weight + column, column < WIDTH, other=0.0).to(tl.float32)
    inverse = 1.0 / tl.sqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    unit = values * inverse
    if dy is None:
        tl.store(out + at, unit * gain, inside)
    else:
        dunit = tl.load(dy + at, inside, other=0.0).to(tl.float32) * gain
        along = tl.sum(dunit * unit, 1)[:, None] / WIDTH
        tl.store(out + at, inverse * (dunit - unit * along), inside)


@triton.jit
def _gate(out, x, dy, count, WIDTH: tl.constexpr, KIND: tl.constexpr, TILE: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * TILE + tl.arange(0, TILE)
    at, inside = index // WIDTH * WIDTH + index, index < count
    gate = tl.load(x + at, inside, other=0.0).to(tl.float32)
    up = tl.load(x + at + WIDTH, inside, other=0.0).to(tl.float32)
    # Both activations are `gate * sigmoid(inner)`, as 1 + tanh(z) = 2 * sigmoid(2 * z).
    if KIND == "silu":
        inner, slope = gate, 1.0
    else:
        inner = 1.5957691216057308 * gate * (1.0 + 0.044715 * gate * gate)
        slope = 1.5957691216057308 * (1.0 + 3 * 0.044715 * gate * gate)
    sigmoid = tl.sigmoid(inner)
    if dy is None:
        tl.store(out + index, gate * sigmoid * up, inside)
    else:
        scaled = tl.load(dy + index, inside, other=0.0).to(tl.float32) * sigmoid
        tl.store(out + at, scaled * up * (1.0 + gate * (1.0 - sigmoid) * slope), inside)
        tl.store(out + at + WIDTH, scaled * gate, inside)
