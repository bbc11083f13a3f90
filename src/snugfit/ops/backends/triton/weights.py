"""Packed weights: dequantizing them for cuBLAS, or a GEMV that reads them directly.

The unit is a run of 32 weights in a row, which in every format share one scale.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.ops.backends.triton.launching import launch
from snugfit.ops.formats import grouped, nf4
from snugfit.ops.formats.nf4 import NF4
from snugfit.ops.specs import Packed
from snugfit.options.scheme import Scheme

_RUN, _RUNS_AT_ONCE, _RUNS_OF_A_ROW = 32, 128, 32


def can_read(weight: Packed) -> bool:
    """NF4's blocks straddle rows, so at any other width a run could have two scales."""
    return weight.FORMAT == "grouped" or (weight.FORMAT == "nf4" and weight.shape[1] % _RUN == 0)


def dequantize(weight: Packed, first_row: int, last_row: int, dtype: torch.dtype) -> Tensor:
    width = weight.shape[1]
    out = weight.codes.new_empty((last_row - first_row, width), dtype=dtype)
    runs = len(out) * triton.cdiv(width, _RUN)
    grid, tile = (triton.cdiv(runs, _RUNS_AT_ONCE),), _RUN * _RUNS_AT_ONCE
    launch(_dequantize, grid, tile, out, first_row, runs, _RUNS_AT_ONCE, *_operands(weight))
    return out


def gemv(x: Tensor, weight: Packed, out: Tensor) -> None:
    """`out[:] = x @ weight.T`, reading the weight once for each row of `x`, which is contiguous."""
    rows, width = weight.shape
    runs = min(triton.next_power_of_2(triton.cdiv(width, _RUN)), _RUNS_OF_A_ROW)
    together = _RUNS_AT_ONCE // runs
    grid, tile = (triton.cdiv(rows, together), len(x)), _RUN * _RUNS_AT_ONCE
    launch(_gemv, grid, tile, out, out.stride(0), x, rows, together, runs, *_operands(weight))


def _operands(weight: Packed) -> tuple[Any, ...]:
    """What `_runs` takes after `wanted`. Storage moves under FSDP, so no view of it is kept."""
    codes, scheme, width = weight.codes, weight.scheme, weight.shape[1]
    table = _table(scheme, codes.device)
    if isinstance(weight, NF4):
        groups = weight.scale_groups.view(torch.float32)
        return codes, weight.scales, groups, table, width, 4, 0, "nested", True
    scales = weight.parts["scales"].view(torch.float16)
    offsets = weight.parts.get("offsets", scales)
    if scheme.offset == "minimum":
        offsets = offsets.view(torch.float16)
    group = {"channel": -1, "tensor": 0}.get(str(scheme.group), scheme.group)
    looks_up = not scheme.is_uniform
    return codes, scales, offsets, table, width, scheme.bits, group, scheme.offset, looks_up


@cache
def _table(scheme: Scheme, device: torch.device) -> Tensor:
    """The codebook, followed by the table that NF4 decodes its 8-bit scales with."""
    return torch.cat([grouped.code_values(scheme), nf4.SCALE_VALUES]).to(device)


@triton.jit
def _nibbles(codes, starts, wanted):
    pairs = tl.load(codes + starts[:, None] + tl.arange(0, 16)[None, :], wanted[:, None], other=0)
    pairs = pairs.to(tl.int32)
    return tl.interleave(pairs >> 4, pairs & 15)


@triton.jit
def _grouped_codes(codes, row, run, wanted, WIDTH: tl.constexpr, BITS: tl.constexpr):
    """A block of 64 holds its low nibbles, if it has four bits, and then a plane for each other."""
    block = (row * ((WIDTH + 63) // 64) + run // 2) * (8 * BITS)
    half, member = run % 2, tl.arange(0, 32)[None, :]
    LOW: tl.constexpr = 4 if BITS >= 4 else 0
    if BITS == 8:
        code = tl.load(codes + (block + 32 * half)[:, None] + member, wanted[:, None], other=0)
        code = code.to(tl.int32)
    else:
        code = tl.zeros((run.shape[0], 32), tl.int32)
        if LOW == 4:
            code = _nibbles(codes, block + 16 * half, wanted)
        for bit in tl.static_range(LOW, BITS):
            at = (block + 8 * bit + 4 * half)[:, None] + member // 8
            plane = tl.load(codes + at, wanted[:, None], other=0).to(tl.int32)
            code = code | (((plane >> (member % 8)) & 1) << bit)
    return code


@triton.jit
def _runs(
    row, run, wanted, codes, scales, offsets, table,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, OFFSET: tl.constexpr,
    LOOKS_UP: tl.constexpr,
):  # fmt: skip
    """The fp32 `[runs, 32]` weights of these runs. A `GROUP` of -1 is a row, and 0 the tensor."""
    if OFFSET == "nested":
        flat = row * (WIDTH // 32) + run
        block = flat // 2
        byte = tl.load(scales + block, wanted, other=0).to(tl.int32)
        spread = tl.load(offsets + 2 * (block // 256), wanted, other=0.0)
        mean = tl.load(offsets + 2 * (block // 256) + 1, wanted, other=0.0)
        scale = tl.load(table + 16 + byte) * spread + mean
        values = tl.load(table + _nibbles(codes, 16 * flat, wanted)) * scale[:, None]
    else:
        code = _grouped_codes(codes, row, run, wanted, WIDTH, BITS)
        if GROUP > 0:
            group = row * (WIDTH // GROUP) + run // (GROUP // 32)
        else:
            group = row * (-GROUP) + run * 0
        if LOOKS_UP:
            value = tl.load(table + code)
        elif OFFSET == "none":
            value = (code - (1 << (BITS - 1))).to(tl.float32)
        else:
            value = code.to(tl.float32)
        if OFFSET == "zero_point":
            value -= tl.load(offsets + group, wanted, other=0).to(tl.float32)[:, None]
        values = value * tl.load(scales + group, wanted, other=0.0).to(tl.float32)[:, None]
        if OFFSET == "minimum":
            values += tl.load(offsets + group, wanted, other=0.0).to(tl.float32)[:, None]
    return values


@triton.jit(do_not_specialize=["first_row", "runs"])
def _dequantize(
    out, first_row, runs, RUNS: tl.constexpr, codes, scales, offsets, table,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, OFFSET: tl.constexpr,
    LOOKS_UP: tl.constexpr,
):  # fmt: skip
    IN_A_ROW: tl.constexpr = (WIDTH + 31) // 32
    index = tl.program_id(0) * RUNS + tl.arange(0, RUNS)
    row, run, wanted = (index // IN_A_ROW).to(tl.int64), index % IN_A_ROW, index < runs
    values = _runs(
        first_row + row, run, wanted, codes, scales, offsets, table,
        WIDTH, BITS, GROUP, OFFSET, LOOKS_UP,
    )  # fmt: skip
    column = 32 * run[:, None] + tl.arange(0, 32)[None, :]
    tl.store(out + row[:, None] * WIDTH + column, values, wanted[:, None] & (column < WIDTH))


@triton.jit
def _gemv(
    out, out_stride, x, rows, ROWS: tl.constexpr, RUNS: tl.constexpr, codes, scales, offsets, table,
    WIDTH: tl.constexpr, BITS: tl.constexpr, GROUP: tl.constexpr, OFFSET: tl.constexpr,
    LOOKS_UP: tl.constexpr,
):  # fmt: skip
    top, token = tl.program_id(0).to(tl.int64) * ROWS, tl.program_id(1)
    index = tl.arange(0, ROWS * RUNS)
    row, sums = top + index // RUNS, tl.zeros((ROWS * RUNS, 32), tl.float32)
    for first in range(0, (WIDTH + 31) // 32, RUNS):
        run = first + index % RUNS
        column = 32 * run[:, None] + tl.arange(0, 32)[None, :]
        inputs = tl.load(x + token * WIDTH + column, column < WIDTH, other=0.0).to(tl.float32)
        sums += inputs * _runs(
            row, run, (32 * run < WIDTH) & (row < rows), codes, scales, offsets, table,
            WIDTH, BITS, GROUP, OFFSET, LOOKS_UP,
        )  # fmt: skip
    own, totals = top + tl.arange(0, ROWS), tl.sum(tl.reshape(tl.sum(sums, 1), (ROWS, RUNS)), 1)
    tl.store(out + token * out_stride + own, totals, own < rows)
