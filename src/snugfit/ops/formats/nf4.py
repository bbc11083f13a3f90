"""NF4, the 4-bit NormalFloat of the QLoRA paper (Dettmers et al., 2023), as bitsandbytes packs it.

The flattened weight is cut into blocks of 64, so a block may straddle rows. A weight is
`VALUES[code] * scale`, and a block's scale is `SCALE_VALUES[byte] * spread + mean`.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.ops.formats.packed import Packed
from snugfit.options.scheme import Scheme

BLOCK = 64  # weights that share a scale
GROUP = 256  # scales that share a spread

# Quantiles of the normal distribution: seven below zero, one exact zero, eight above.
VALUES = torch.tensor(
    [
        *(-1.0, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453),
        *(-0.28444138169288635, -0.18477343022823334, -0.09105003625154495, 0.0),
        *(0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224),
        *(0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1.0),
    ],
    dtype=torch.float32,
    device="cpu",
)


def midpoints(values: Tensor) -> Tensor:
    return (values[:-1] + values[1:]) / 2


def _scale_values() -> Tensor:
    """The 8-bit dynamic type: seven decades, each cut twice as finely as the one below."""
    decades = [
        midpoints(torch.linspace(0.1, 1, 2**i + 1, dtype=torch.float32, device="cpu"))
        * 10 ** (i - 6)
        for i in range(7)
    ]
    positive = torch.cat(decades)
    return torch.cat([-positive.flip(0), positive.new_zeros(1), positive, positive.new_ones(1)])


SCALE_VALUES = _scale_values()


@dataclass(frozen=True, eq=False)
class NF4(Packed):
    FORMAT, PARTS = "nf4", ("codes", "scales", "scale_groups")
    scheme = Scheme("nf4", BLOCK)

    codes: Tensor  # [blocks, 32], the first of two weights in the high half of a byte
    scales: Tensor  # [blocks]
    scale_groups: Tensor  # [groups, 8], the bytes of fp32 (spread, mean)
    shape: tuple[int, int]

    def dequantize_rows(self, rows: slice) -> Tensor:
        (first_row, last_row, _), width = rows.indices(self.shape[0]), self.shape[1]
        first, skipped = divmod(first_row * width, BLOCK)
        last = -(-last_row * width // BLOCK)
        codes = self.codes[first:last]
        indices = torch.stack([codes >> 4, codes & 15], dim=-1).flatten(1).int()
        groups = torch.arange(first, last, device=self.device) // GROUP
        spread, mean = self.scale_groups.view(torch.float32)[groups].unbind(1)
        scales = SCALE_VALUES.to(self.device)[self.scales[first:last].int()] * spread + mean
        values = VALUES.to(self.device)[indices] * scales[:, None]
        return values.flatten()[skipped:][: (last_row - first_row) * width].view(-1, width)


def normalized(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Each row divided by its largest magnitude, and that magnitude."""
    largest = rows.abs().amax(dim=1)
    return rows * (1 / largest.clamp(min=1e-38))[:, None], largest


def nearest(table: Tensor, values: Tensor) -> Tensor:
    bounds = midpoints(table).to(values.device)
    return torch.bucketize(values, bounds, out_int32=True).to(torch.uint8)


def in_rows(values: Tensor, width: int) -> Tensor:
    """`values` flattened and cut into rows, the last filled with zeros."""
    return torch.nn.functional.pad(values.flatten(), (0, -values.numel() % width)).view(-1, width)


def pack_scales(scales: Tensor) -> tuple[Tensor, Tensor]:
    """Double quantization: fp32 block scales as `NF4.scales` and `NF4.scale_groups`."""
    mean = scales.mean()
    unit, spread = normalized(in_rows(scales - mean, GROUP))
    # On a CPU bitsandbytes rounds to 16 bits first, which moves one scale in a thousand.
    unit = 2 * ((unit + 1) * 0.5 * 65535 + 0.5).floor() / 65535 - 1
    indices = nearest(SCALE_VALUES, unit)
    groups = torch.stack([spread, mean.expand_as(spread)], dim=1)
    return indices.flatten()[: len(scales)].clone(), groups.view(torch.uint8)
