"""GPTQ: round column after column, and let later ones make up the error.

A row's loss is `e H eᵀ`, where `e` is its error and `H` the second moments of the inputs. With
`H = U D Uᵀ` and `U` unit upper triangular, that is a sum over columns of `D[j]` times the square
of `e[j] + Σ e[i] U[i, j]` over earlier columns `i`, which rounding column `j` can keep small.

Inside, matrices are `[columns, rows]`, so that a column is contiguous.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.ops.formats.grouped import Unpacked, from_levels
from snugfit.options.scheme import GROUP_STEP, Scheme
from snugfit.quantization.rounding import (
    Grid,
    candidates,
    fit_scales,
    grid_of,
    has_small_groups,
    reaches,
    storable,
)

_CANDIDATES = 16  # scales that are tried for each small group
_AT_ONCE = 1 << 17  # values of a group's trials, so that they stay in the cache


class Curvature(NamedTuple):
    """A damped Hessian, in the order that its columns are rounded."""

    order: Tensor
    hessian: Tensor
    feedback: Tensor  # Uᵀ
    pivots: Tensor  # D
    shrinks: Tensor  # what each input was multiplied by

    @classmethod
    def of(cls, moments: Tensor, group: int | None, tokens: int) -> "Curvature":
        """Busy inputs go first, while most columns are left to absorb their errors. The members
        of a `group` stay together.
        """
        if not moments.isfinite().all():
            raise SnugfitError("The model's activations on the calibration text are NaN or Inf.")
        energy = moments.diagonal()
        order = energy.argsort(descending=True, stable=True)
        if group:
            members = energy.view(-1, group).sort(descending=True, stable=True)
            members.indices.add_(torch.arange(0, len(energy), group, device=order.device)[:, None])
            order = members.indices[members.values[:, 0].argsort(descending=True)].flatten()
        # The mean would be set by a few huge channels. Dead inputs leave plain rounding.
        live = energy[energy > 0]
        typical = live.median() if len(live) else 1.0
        # A huge input would push its error onto small ones through correlations that are chance.
        shrinks = (typical * max(4, tokens / 8) / energy[order]).clamp_(max=1).sqrt_()
        # The fewer tokens there are for each input, the less their correlations are to be believed.
        for damping in ((0.01 + len(energy) / tokens) * 10**attempt for attempt in range(5)):
            hessian = moments[order[:, None], order].mul_(shrinks).mul_(shrinks[:, None])
            hessian.diagonal().mul_(1 + damping / 10).add_(damping * typical)
            factor, failed = torch.linalg.cholesky_ex(hessian.flip(0, 1))
            if not failed:
                factor = factor.flip(0, 1)
                roots = factor.diagonal().clone()
                return cls(
                    order, hessian, factor.div_(roots).T.contiguous(), roots.square(), shrinks
                )
        raise SnugfitError("The calibration text gives a Hessian that cannot be factored.")

    def solve(self, right: Tensor) -> Tensor:
        """`right @ H⁻¹`, with columns in their own order."""
        x = right.T[self.order] * self.shrinks[:, None]
        x = torch.linalg.solve_triangular(self.feedback.T, x, upper=True, unitriangular=True)
        x /= self.pivots[:, None]
        x = torch.linalg.solve_triangular(self.feedback, x, upper=False, unitriangular=True)
        return x.mul_(self.shrinks[:, None])[self.order.argsort()].T


def kept_together(scheme: Scheme) -> int | None:
    """The `group` of the curvature that `compensate` needs for this scheme."""
    return scheme.group if isinstance(scheme.group, int) else None


def compensate(weight: Tensor, scheme: Scheme, curvature: Curvature) -> Unpacked:
    grid, back = grid_of(scheme, weight.device), curvature.order.argsort()
    wanted = weight.float().T[curvature.order]
    if has_small_groups(scheme):
        size = int(scheme.group)
        chosen, scales, offsets = _with_small_groups(wanted, grid, curvature, size)
        groups = curvature.order[::size].argsort()
        scales = scales[groups].T.contiguous()
        offsets = None if offsets is None else offsets[groups].T.contiguous()
    else:
        scales, offsets = fit_scales(weight, scheme, curvature.pivots[back])
        chosen = _with_fixed_scales(wanted, grid, curvature, scales, offsets)
    return Unpacked(grid.codes(chosen[back].T.contiguous()), scales, offsets, scheme)


def _origins(scales: Tensor, offsets: Tensor | None, scheme: Scheme) -> Tensor:
    """The weight that level 0 stands for."""
    return from_levels(torch.zeros_like(scales)[..., None], scales, offsets, scheme)[..., 0]


def _with_fixed_scales(
    wanted: Tensor, grid: Grid, curvature: Curvature, scales: Tensor, offsets: Tensor | None
) -> Tensor:
    origins, feedback = _origins(scales, offsets, grid.scheme), curvature.feedback
    chosen, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    for first in range(0, len(wanted), GROUP_STEP):
        own = slice(first, first + GROUP_STEP)
        group = int(curvature.order[first]) * scales.shape[1] // len(wanted)
        scale, shifted = scales[:, group], wanted[own] - origins[:, group]
        aims = shifted.addmm(feedback[own, :first], errors[:first])
        chosen[own] = grid.in_turn(aims / scale, shifted / scale, feedback[own, own])
        errors[own] = shifted - chosen[own] * scale
    return chosen


def _with_small_groups(
    wanted: Tensor, grid: Grid, curvature: Curvature, size: int
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Each group is rounded with several scales, and keeps the one of least loss."""
    chosen, errors = torch.empty_like(wanted), torch.empty_like(wanted)
    scales, offsets = wanted.new_zeros(2, len(wanted) // size, wanted.shape[1])
    for group, first in enumerate(range(0, len(wanted), size)):
        own = slice(first, first + size)
        feedback = curvature.feedback[own, own].contiguous()
        owed = curvature.feedback[own, :first] @ errors[:first]
        # Where these weights would best lie, given the errors so far.
        best = wanted[own] + torch.linalg.solve_triangular(feedback, owed, upper=False)
        step = _AT_ONCE // (size * _CANDIDATES)
        for rows in (slice(row, row + step) for row in range(0, best.shape[1], step)):
            chosen[own, rows], scales[group, rows], offsets[group, rows] = _best_trial(
                best[:, rows], grid, feedback, curvature.pivots[own]
            )
        origins = _origins(scales[group], offsets[group], grid.scheme)
        errors[own] = wanted[own] - chosen[own] * scales[group] - origins
    _polish(chosen, errors, scales, offsets, grid, curvature.hessian)
    return chosen, scales, None if grid.scheme.offset == "none" else offsets


def _best_trial(
    wanted: Tensor, grid: Grid, feedback: Tensor, pivots: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    size, rows = wanted.shape
    wanted = wanted.contiguous()
    scales, offsets = candidates(wanted.T, grid, reaches(grid.scheme, _CANDIDATES))
    origins = 0 if offsets is None else _origins(scales, offsets, grid.scheme)
    units = ((wanted[:, None] - origins) / scales).view(size, -1)
    chosen = grid.in_turn(units, units, feedback)
    errors = units.sub_(chosen)
    losses = (pivots @ (feedback @ errors).square_()).view_as(scales) * scales.square()
    best = losses.min(0).indices * rows + torch.arange(rows, device=wanted.device)
    offsets = torch.zeros_like(scales) if offsets is None else offsets
    return chosen[:, best], scales.flatten()[best], offsets.flatten()[best]


def _polish(
    chosen: Tensor, errors: Tensor, scales: Tensor, offsets: Tensor, grid: Grid, hessian: Tensor
) -> None:
    """One sweep of coordinate descent over each group's scale and levels, now that all are set."""
    size = len(chosen) // len(scales)
    for group, first in enumerate(range(0, len(chosen), size)):
        own = slice(first, first + size)
        local, pull = hessian[own, own], hessian[own] @ errors
        levels = chosen[own] - (offsets[group] if grid.scheme.offset == "zero_point" else 0)
        bent = local @ levels
        wish = (levels * pull).sum(0) / (levels * bent).sum(0).clamp_(min=1e-30)
        scale = storable(scales[group] + wish)
        change, scales[group] = scale - scales[group], scale
        aims = chosen[own] + (pull - bent * change) / (local.diagonal()[:, None] * scale)
        moved = grid.in_turn(aims, chosen[own], local / local.diagonal()[:, None])
        errors[own] -= levels * change + (moved - chosen[own]) * scale
        chosen[own] = moved
