"""The Hessian of a layer's squared error: accumulating it, then damping and factoring it."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from snugfit import ops
from snugfit.errors import SnugfitError

_PANEL = 384


class HessianSum:
    """Sums over a layer's input rows `x`: `total()` is Σ xᵀx, and `cross` is Σ errorᵀx."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device)
        self.cross: Tensor | None = None
        self.rows = 0
        # Only each batch's sum is rounded, by far less than the damping that is added later.
        fast = ops.choose_precision("auto", device, quantized=False) == "bf16"
        self._dtype = torch.bfloat16 if fast else torch.float32

    def add(self, x: Tensor, error: Tensor | None = None) -> None:
        x = x.detach().to(self._dtype)
        self.rows += len(x)
        for first in range(0, x.shape[1], _PANEL):
            last = first + _PANEL
            self._lower[first:last, :last] += x[:, first:last].T @ x[:, :last]
        if error is not None:
            cross = error.to(self._dtype).T @ x
            self.cross = cross.float() if self.cross is None else self.cross.add_(cross)

    def total(self) -> Tensor:
        return self._lower.tril().add_(self._lower.tril(-1).T)


class Hessian(NamedTuple):
    """A damped Hessian, permuted into the order of rounding, and its factors `U D Uᵀ`."""

    order: Tensor
    matrix: Tensor
    feedback: Tensor  # Uᵀ
    pivots: Tensor  # D
    shrinks: Tensor  # what each input was multiplied by

    @classmethod
    def of(cls, total: Tensor, group: int | None, tokens: int) -> Self:
        """From Σ xᵀx. The inputs of most energy go first (act-order), while most columns are left
        to absorb their errors. The members of a `group` stay together.
        """
        if not total.isfinite().all():
            raise SnugfitError("The model's activations on the calibration text are NaN or Inf.")
        energy = total.diagonal()
        order = energy.argsort(descending=True, stable=True)
        if group:
            members = energy.view(-1, group).sort(descending=True, stable=True)
            members.indices.add_(torch.arange(0, len(energy), group, device=order.device)[:, None])
            order = members.indices[members.values[:, 0].argsort(descending=True)].flatten()
        # The median, as a few huge channels would set the mean. Dead inputs get plain rounding.
        live = energy[energy > 0]
        typical = live.median() if len(live) else 1.0
        # A huge input would push its error onto small ones through spurious correlations.
        shrinks = (typical * max(4, tokens / 8) / energy[order]).clamp_(max=1).sqrt_()
        # The fewer tokens there are for each input, the noisier the correlations: damp more.
        for damping in ((0.01 + len(energy) / tokens) * 10**attempt for attempt in range(5)):
            matrix = total[order[:, None], order].mul_(shrinks).mul_(shrinks[:, None])
            matrix.diagonal().mul_(1 + damping / 10).add_(damping * typical)
            factor, failed = torch.linalg.cholesky_ex(matrix.flip(0, 1))
            if not failed:
                factor = factor.flip(0, 1)
                roots = factor.diagonal().clone()
                feedback = factor.div_(roots).T.contiguous()
                return cls(order, matrix, feedback, roots.square(), shrinks)
        raise SnugfitError("The calibration text gives a Hessian that cannot be factored.")

    def solve(self, right: Tensor) -> Tensor:
        """`right @ H⁻¹`, with the columns in their original order."""
        x = right.T[self.order] * self.shrinks[:, None]
        x = torch.linalg.solve_triangular(self.feedback.T, x, upper=True, unitriangular=True)
        x /= self.pivots[:, None]
        x = torch.linalg.solve_triangular(self.feedback, x, upper=False, unitriangular=True)
        return x.mul_(self.shrinks[:, None])[self.order.argsort()].T
