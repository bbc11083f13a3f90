"""Round to nearest (RTN), with a search for the scale, and thus the clipping, of least error."""

from functools import cache

import torch
from torch import Tensor

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.ops.formats.grouped import Grouped, Unpacked, apply_scales, code_values, pack
from snugfit.options.scheme import Scheme

_AT_ONCE = 1 << 17  # weights, so that a search stays in the cache
_CELLS = 64  # enough that no two values of a codebook share one
_LARGEST_FP16, _SMALLEST_FP16 = 65504.0, 2.0**-24


class Codebook:
    """The values that a scheme's codes stand for, and rounding to them.

    Its methods take weights in `units`: divided by their scale, and with the offset removed.
    """

    def __init__(self, scheme: Scheme, device: torch.device) -> None:
        self.scheme, self.values = scheme, code_values(scheme, device)
        self.low, self.high = float(self.values[0]), float(self.values[-1])
        self._no_feedback = self.values.new_zeros(1, 1)
        if not scheme.is_uniform:  # a look-up is ten times as fast as a binary search
            self._codes = torch.zeros(_CELLS + 1, dtype=torch.uint8, device=device)
            self._codes[self._cells(self.values)] = torch.arange(16).to(self._codes)

    def nearest(self, units: Tensor) -> Tensor:
        row = units.reshape(1, -1)
        return self.round_with_feedback(row, row, self._no_feedback).view(units.shape)

    def round_with_feedback(self, targets: Tensor, origins: Tensor, feedback: Tensor) -> Tensor:
        uniform = self.scheme.is_uniform
        return ops.round_with_feedback(targets, origins, feedback, self.values, uniform)

    def codes(self, units: Tensor) -> Tensor:
        chosen = self.nearest(units)
        if self.scheme.is_uniform:
            return chosen.sub_(self.low).to(torch.uint8)
        return self._codes.index_select(0, self._cells(chosen).flatten()).view(units.shape)

    def _cells(self, chosen: Tensor) -> Tensor:
        return ((chosen - self.low) * (_CELLS / (self.high - self.low))).int()

    def units(self, groups: Tensor, scales: Tensor, offsets: Tensor | None) -> Tensor:
        """The inverse of `apply_scales`."""
        if offsets is None:
            return groups / scales[..., None]
        if self.scheme.offset == "zero_point":
            return groups / scales[..., None] + offsets[..., None]
        return (groups - offsets[..., None]) / scales[..., None]


codebook_of = cache(Codebook)


def round_to_nearest(weight: Tensor, scheme: Scheme) -> Grouped:
    """Quantize a finite matrix a few rows at a time, so that a mapped one takes little memory."""
    rows, width = weight.shape
    shared = fit_scales(weight, scheme) if scheme.group == "tensor" else None
    pieces = []
    for piece in weight.detach().split(max(1, _AT_ONCE // width)):
        piece = piece.float()
        pieces.append(pack(rounded(piece, *(shared or fit_scales(piece, scheme)), scheme)))
    parts = pieces[0].parts
    for name in ["codes"] if shared else list(parts):
        parts[name] = torch.cat([each.parts[name] for each in pieces])
    return pieces[0].with_parts(parts, shape=(rows, width))


def rounded(weight: Tensor, scales: Tensor, offsets: Tensor | None, scheme: Scheme) -> Unpacked:
    codebook = codebook_of(scheme, weight.device)
    units = codebook.units(weight.unflatten(1, (scales.shape[1], -1)), scales, offsets)
    return Unpacked(codebook.codes(units).flatten(1), scales, offsets, scheme)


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
    codebook = codebook_of(scheme, weight.device)
    found = [
        _search(piece.float(), codebook, importance)
        for piece in groups.split(max(1, _AT_ONCE // groups[0].numel()))
    ]
    offsets = [each for _, each in found if each is not None]
    return torch.cat([each for each, _ in found]), torch.cat(offsets) if offsets else None


def storable(scales: Tensor) -> Tensor:
    """The nearest fp16 values other than zero."""
    sizes = scales.abs().clamp(_SMALLEST_FP16, _LARGEST_FP16).half().float()
    return sizes.copysign(scales)


def candidates(groups: Tensor, codebook: Codebook, reaches: Tensor) -> tuple[Tensor, Tensor | None]:
    """Scales and offsets for each reach and group, with a new first dimension.

    A reach of 1 puts a group's extremes at the codebook's ends. A larger one clips them, and a
    negative one mirrors the codebook.
    """
    least, most = groups.amin(-1), groups.amax(-1)
    reach = reaches.to(groups.device).view(-1, *[1] * least.ndim)
    if codebook.scheme.offset == "none":
        return storable(torch.where(most > -least, most, least) / (codebook.low * reach)), None
    if codebook.scheme.offset == "minimum":
        scales = storable((most - least) / (codebook.high * reach))
        return scales, ((most + least - codebook.high * scales) / 2).half().float()
    least, most = least.clamp(max=0), most.clamp(min=0)  # the codebook always holds zero
    scales = storable((most - least) / (codebook.high * reach))
    return scales, (-least / (scales * reach)).round().clamp(0, codebook.high)


@cache
def reaches(scheme: Scheme, count: int) -> Tensor:
    """The reaches worth trying for a small group: within about one quantization step of 1."""
    step = 2.0 ** (1 - max(scheme.bits, 3)) / (1 if scheme.offset == "none" else 2)
    near = torch.linspace(1 - step, 1 + 1.3 * step, count, device="cpu")
    if scheme.bits < 4:
        near += 0.4 * step * (4 - scheme.bits)
    if not scheme.is_uniform:
        table = code_values(scheme)
        near[1::2] *= table[-1] / table[0]
    return near


def has_small_groups(scheme: Scheme) -> bool:
    return isinstance(scheme.group, int) and scheme.group <= 128


def _search(
    groups: Tensor, codebook: Codebook, importance: Tensor | None
) -> tuple[Tensor, Tensor | None]:
    scheme = codebook.scheme
    if not float(groups.abs().max()) <= _LARGEST_FP16:
        raise SnugfitError("A weight is NaN, Inf or too large for a 16-bit scale.")

    def total(values: Tensor) -> Tensor:
        return (values if importance is None else values * importance).sum(2)

    def refitted(scales: Tensor, offsets: Tensor | None) -> tuple[Tensor, ...]:
        """The loss, scales and offsets after a least-squares fit to the codes chosen."""
        chosen = codebook.nearest(codebook.units(groups, scales, offsets))
        errors = groups - apply_scales(chosen, scales, offsets, scheme)
        if offsets is not None:
            chosen -= offsets[..., None] if scheme.offset == "zero_point" else codebook.high / 2
        slope, norm = total(errors * chosen), total(chosen * chosen).clamp_(min=1e-30)
        change = storable(scales + slope / norm) - scales
        loss = total(errors.square_()) - change * (2 * slope - change * norm)
        if offsets is None:
            return loss, scales + change
        if scheme.offset == "minimum":
            offsets = (offsets - change * codebook.high / 2).half().float()
        return loss, scales + change, offsets

    tried = reaches(scheme, 7 if scheme.is_uniform else 12)
    if not has_small_groups(scheme):  # the larger the group, the more clipping pays
        further = torch.arange(1, 13 if scheme.group == "tensor" else 6, device="cpu")
        tried = torch.cat([tried, tried.max() * 1.15**further])
    scales, offsets = candidates(groups, codebook, tried)
    results = [
        refitted(each, None if offsets is None else offsets[i]) for i, each in enumerate(scales)
    ]
    losses, *found = (torch.stack(parts) for parts in zip(*results, strict=True))
    best = losses.min(0, keepdim=True).indices
    scales, *rest = (each.gather(0, best)[0] for each in found)
    return storable(scales), next(iter(rest), None)
