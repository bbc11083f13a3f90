"""Round to nearest, with a search for the scale, and so the clipping, that loses least."""

from functools import cache

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.formats.grouped import Grouped, Unpacked, from_levels, levels, pack
from snugfit.formats.scheme import Scheme

_AT_ONCE = 1 << 17  # weights, so that a search stays in the cache
_TABLE_CELLS = 4064  # 16 for each integer of IQ4_NL, so its bounds fall between cells
_LARGEST_FP16, _SMALLEST_FP16 = 65504.0, 2.0**-24


class Grid:
    """A scheme's levels, and which of them is nearest to a value."""

    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        self.scheme, self.levels = scheme, levels(scheme).to(device)
        self.low, self.high = float(self.levels[0]), float(self.levels[-1])
        if not scheme.is_uniform:  # a look-up is several times as fast as a binary search
            self._cell = -2 * self.low / _TABLE_CELLS
            centres = self.low + self._cell * (torch.arange(_TABLE_CELLS, device=device) + 0.5)
            self._codes = torch.bucketize(centres, (self.levels[:-1] + self.levels[1:]) / 2)
            self._nearest = self.levels[self._codes]

    def nearest(self, units: Tensor) -> Tensor:
        """The level for each value, in units of its scale."""
        if self.scheme.is_uniform:
            return units.round().clamp_(self.low, self.high)
        return self._nearest.index_select(0, self._cells(units)).view(units.shape)

    def codes(self, units: Tensor) -> Tensor:
        if self.scheme.is_uniform:
            return (self.nearest(units) - self.low).to(torch.uint8)
        return self._codes.index_select(0, self._cells(units)).view(units.shape).to(torch.uint8)

    def units(self, groups: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
        """The reverse of `from_levels`."""
        if offsets is None:
            return groups / scales[..., None]
        if self.scheme.offset == "zero_point":
            return groups / scales[..., None] + offsets[..., None]
        return (groups - offsets[..., None]) / scales[..., None]

    def _cells(self, units: Tensor) -> Tensor:
        return (units - self.low).mul_(1 / self._cell).clamp_(0, _TABLE_CELLS - 1).int().flatten()


grid_of = cache(Grid)


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Grouped:
    """Quantize a finite matrix a few rows at a time, so that a mapped one takes little memory."""
    rows, width = weight.shape
    step = max(1, _AT_ONCE // width)
    shared = fit_scales(weight, scheme) if scheme.group == "tensor" else None
    parts = []
    for piece in weight.detach().split(step):
        piece = piece.float()
        parts.append(pack(rounded(piece, *(shared or fit_scales(piece, scheme)), scheme)))
    scaled = parts[:1] if shared else parts
    offsets = [part.offsets for part in scaled if part.offsets is not None]
    return Grouped(
        torch.cat([part.codes for part in parts]),
        torch.cat([part.scales for part in scaled]),
        torch.cat(offsets) if offsets else None,
        (rows, width),
        scheme,
    )


def rounded(weight: Tensor, scales: Tensor, offsets: Tensor | None, scheme: Scheme) -> Unpacked:
    grid = grid_of(scheme, weight.device)
    units = grid.units(weight.unflatten(1, (scales.shape[1], -1)), scales, offsets)
    return Unpacked(grid.codes(units).flatten(1), scales, offsets, scheme)


def fit_scales(
    weight: Tensor, scheme: Scheme, importance: Tensor | None = None
) -> tuple[Tensor, Tensor | None]:
    """Scales and offsets of least squared error. `importance` weighs each column's errors."""
    rows, count = scheme.scales_shape((len(weight), weight.shape[1]))
    if importance is not None:
        importance = importance.view(count, -1)
        if scheme.group == "tensor":
            importance = importance.repeat(1, len(weight))
    groups = weight.detach().reshape(rows, count, -1)
    grid = grid_of(scheme, weight.device)
    found = [
        _search(piece.float(), grid, importance)
        for piece in groups.split(max(1, _AT_ONCE // groups[0].numel()))
    ]
    offsets = [each for _, each in found if each is not None]
    return torch.cat([each for each, _ in found]), torch.cat(offsets) if offsets else None


def storable(scales: Tensor) -> Tensor:
    """The nearest that fp16 holds, other than zero."""
    sizes = scales.abs().clamp(_SMALLEST_FP16, _LARGEST_FP16).half().float()
    return sizes.copysign(scales)


def _search(groups: Tensor, grid: Grid, importance: Tensor | None) -> tuple[Tensor, Tensor | None]:
    scheme = grid.scheme
    least, most = groups.amin(2), groups.amax(2)
    extreme = torch.where(most > -least, most, least)
    if not float(extreme.abs().max()) <= _LARGEST_FP16:
        raise SnugfitError("a weight is NaN, Inf or too large for a 16-bit scale")
    if scheme.offset == "zero_point":  # the grid always holds zero
        least, most = least.clamp(max=0), most.clamp(min=0)

    def total(values: Tensor) -> Tensor:
        return (values if importance is None else values * importance).sum(2)

    def attempt(reach: float) -> tuple[Tensor, Tensor, Tensor | None]:
        """With the group's extremes at `reach` times the grid's end, and then a refitted scale."""
        offsets = None
        if scheme.offset == "none":
            scales = storable(extreme / (grid.low * reach))
        else:
            scales = storable((most - least) / (grid.high * reach))
            offsets = (
                (-least / (scales * reach)).round().clamp(0, grid.high)
                if scheme.offset == "zero_point"
                else ((most + least - grid.high * scales) / 2).half().float()
            )
        chosen = grid.nearest(grid.units(groups, scales, offsets))
        errors = groups - from_levels(chosen, scales, offsets, scheme)
        if scheme.offset == "zero_point":
            assert offsets is not None
            chosen -= offsets[..., None]
        elif scheme.offset == "minimum":
            chosen -= grid.high / 2  # stretch the grid about its middle
        pull, size = total(errors * chosen), total(chosen * chosen).clamp_(min=1e-30)
        refitted = storable(scales + pull / size)
        change = refitted - scales
        if scheme.offset == "minimum":
            assert offsets is not None
            offsets = (offsets - change * grid.high / 2).half().float()
        return total(errors.square_()) - change * (2 * pull - change * size), refitted, offsets

    first, *others = _reaches(scheme)
    loss, scales, offsets = attempt(first)
    for reach in others:
        other_loss, other_scales, other_offsets = attempt(reach)
        better = other_loss < loss
        loss, scales = torch.minimum(loss, other_loss), other_scales.where(better, scales)
        if offsets is not None and other_offsets is not None:
            offsets = other_offsets.where(better, offsets)
    return scales, offsets


def _reaches(scheme: Scheme) -> list[float]:
    """Past 1 the extremes are clipped; a negative one turns the grid round."""
    step = 2.0 ** (1 - scheme.bits) / 3
    if scheme.offset != "none":
        step /= 2
    near = [1 + step * i for i in (0, -3, -2, -1, 1, 2, 3)]
    if not scheme.is_uniform:
        near += [
            -reach * (0.89 if scheme.grid == "iq4_nl" else 1) for reach in near[:1] + near[2:6]
        ]
    if isinstance(scheme.group, int) and scheme.group <= 128 and scheme.bits > 3:
        return near
    doublings = 12 if scheme.group == "tensor" else 6  # the more share a scale, the more to clip
    return near + [(1 + 3 * step) * 1.15**i for i in range(1, doublings + 1)]
