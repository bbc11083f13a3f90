"""Fake quantization: a rounded weight, with a straight-through estimator for its gradient."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from snugfit.model.layers import Matrix, frozen
from snugfit.ops.formats.grouped import Grouped, Unpacked, apply_scales, pack, unpack
from snugfit.quantization.rounding import codebook_of, storable

# The default learning rate, as a share of the typical step of a 4-bit type.
_RATE = 0.02


class _StraightThrough(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, rounding: Any) -> Tensor:
        return rounding(x)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None


class FakeQuantized(nn.Module):
    """Trains each weight's code, and each group's scale.

    The codes round a latent fp32 matrix or, with `rank`, `start` plus a low-rank change.
    """

    def __init__(self, start: Grouped, weight: Tensor | None, rank: int | None) -> None:
        """`weight` initializes the latent matrix. Without it, the dequantized `start` does."""
        super().__init__()
        self.scheme, self.shape, (rows, width) = start.scheme, start.shape, start.shape
        self.transposed = False
        # Buffers, so that a checkpoint holds them.
        for name in start.PARTS:
            self.register_buffer(name, getattr(start, name))
        plain = unpack(start)
        # Parameters count for less with more bits, so one rate suits every layer of a mixture.
        self.gain = 2.0 ** min(0, 4 - self.scheme.bits)
        self.growth = nn.Parameter(torch.zeros_like(plain.scales))  # of a group's lowest value
        if rank:
            self.down = nn.Parameter(torch.randn(rank, width).to(plain.scales) / rank**0.5)
            self.up = nn.Parameter(plain.scales.new_zeros(rows, rank))
        else:
            values = plain.values() if weight is None else weight.float()
            self.latent = nn.Parameter(values / self.gain)
        self.rank = rank

    def forward(self, original: Tensor) -> Tensor:
        units, scales, offsets = self._parts()
        values = _StraightThrough.apply(units, codebook_of(self.scheme, units.device).nearest)
        weight = apply_scales(values, scales, offsets, self.scheme).flatten(1).to(original.dtype)
        return weight.T if self.transposed else weight

    @torch.no_grad()
    def packed(self) -> Grouped:
        units, scales, offsets = self._parts()
        codes = codebook_of(self.scheme, units.device).codes(units).flatten(1)
        return pack(Unpacked(codes, scales, offsets, self.scheme))

    def usual_rate(self) -> float:
        codebook = codebook_of(self.scheme, self.growth.device)
        distance = self._start().scales.abs().median() * (codebook.high - codebook.low) / 15
        return float(distance) * _RATE

    def _start(self) -> Unpacked:
        own: Any = self
        codes = own.codes if self.rank else own.codes[:, :0]  # unpacking them takes time
        return unpack(Grouped(codes, own.scales, own.offsets, self.shape, self.scheme))

    def _parts(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The weights in units of their initial scales, so that a scale trains independently."""
        start, codebook = self._start(), codebook_of(self.scheme, self.growth.device)
        with torch.autocast(self.growth.device.type, enabled=False):
            if self.rank:
                latent = start.values().addmm(self.up, self.down, alpha=self.gain)
            else:
                latent = self.latent if self.gain == 1 else self.latent * self.gain
        groups = latent.unflatten(1, (start.scales.shape[1], -1))
        scales = start.scales + self.growth * (2 * self.gain / (codebook.high - codebook.low))
        units = codebook.units(groups, start.scales, start.offsets)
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
