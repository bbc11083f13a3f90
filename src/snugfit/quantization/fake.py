"""Fake quantization: a weight that lies on its grid, and that gradients pass straight through."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snugfit.model.layers import Matrix, frozen
from snugfit.ops.formats.grouped import Grouped, Unpacked, from_levels, pack, unpack
from snugfit.quantization.rounding import grid_of, storable

# The default learning rate, as a share of the typical distance between two levels of a 4-bit grid.
_RATE = 0.02


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Any) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


class FakeQuantized(nn.Module):
    """Trains which level each weight takes, and each group's scale.

    The levels follow an fp32 matrix or, with `rank`, the packed start plus a low-rank change.
    """

    def __init__(self, start: Grouped, weight: Tensor | None, rank: int | None) -> None:
        """`weight` is where the matrix begins; without it, in the middle of each level."""
        super().__init__()
        self.scheme, self.shape, (rows, width) = start.scheme, start.shape, start.shape
        self.transposed = False
        # Buffers, so that a checkpoint holds them.
        for name in start.PARTS:
            self.register_buffer(name, start.parts.get(name))
        plain = unpack(start)
        # Parameters count for less on a finer grid, so one rate suits every layer of a mixture.
        self.gain = 2.0 ** min(0, 4 - self.scheme.bits)
        self.growth = nn.Parameter(torch.zeros_like(plain.scales))  # of a group's lowest level
        if rank:
            self.down = nn.Parameter(torch.randn(rank, width).to(plain.scales) / rank**0.5)
            self.up = nn.Parameter(plain.scales.new_zeros(rows, rank))
        else:
            values = plain.values() if weight is None else weight.float()
            self.latent = nn.Parameter(values / self.gain)
        self.rank = rank

    def forward(self, original: Tensor) -> Tensor:
        units, scales, offsets = self._parts()
        levels = _StraightThrough.apply(units, grid_of(self.scheme, units.device).nearest)
        weight = from_levels(levels, scales, offsets, self.scheme).flatten(1).to(original.dtype)
        return weight.T if self.transposed else weight

    @torch.no_grad()
    def packed(self) -> Grouped:
        units, scales, offsets = self._parts()
        codes = grid_of(self.scheme, units.device).codes(units).flatten(1)
        return pack(Unpacked(codes, scales, offsets, self.scheme))

    def usual_rate(self) -> float:
        grid = grid_of(self.scheme, self.growth.device)
        distance = self._start().scales.abs().median() * (grid.high - grid.low) / 15
        return float(distance) * _RATE

    def _start(self) -> Unpacked:
        own: Any = self
        codes = own.codes if self.rank else own.codes[:, :0]  # unpacking them takes time
        return unpack(Grouped(codes, own.scales, own.offsets, self.shape, self.scheme))

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """Each weight in units of its first scale, so that a scale can grow without moving it."""
        start, grid = self._start(), grid_of(self.scheme, self.growth.device)
        with torch.autocast(self.growth.device.type, enabled=False):
            if self.rank:
                latent = start.values().addmm(self.up, self.down, alpha=self.gain)
            else:
                latent = self.latent if self.gain == 1 else self.latent * self.gain
        groups = latent.unflatten(1, (start.scales.shape[1], -1))
        scales = start.scales + self.growth * (2 * self.gain / (grid.high - grid.low))
        units = grid.units(groups, start.scales, start.offsets)
        return units, _StraightThrough.apply(scales, storable), start.offsets


def fake_quantize(layer: nn.Module, fake: FakeQuantized, dtype: torch.dtype) -> None:
    """Make `layer.weight` come from `fake`, as `dtype`. The weight that it had is dropped."""
    fake.transposed = not isinstance(layer, nn.Linear | Matrix)
    layer.weight = frozen(fake.growth.new_empty(0, dtype=dtype))
    parametrize.register_parametrization(layer, "weight", fake, unsafe=True)


def fakes_in(model: nn.Module) -> dict[str, FakeQuantized]:
    """By the name of the layer."""
    return {
        name.removesuffix("parametrizations.weight.0").removesuffix("."): module
        for name, module in model.named_modules()
        if isinstance(module, FakeQuantized)
    }
