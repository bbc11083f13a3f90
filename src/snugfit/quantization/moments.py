"""What calibration keeps of a layer's inputs: sums of their products."""

import torch
from torch import Tensor

from snugfit import ops

_PANEL = 384


class Moments:
    """`inputs` is Σ xᵀx, the Hessian of the layer's squared error; `misses` is Σ missᵀx."""

    def __init__(self, width: int, device: torch.device) -> None:
        self._lower = torch.zeros(width, width, device=device)
        self.misses: Tensor | None = None
        self.rows = 0
        # Only each batch's sum is rounded, by far less than the damping that is added later.
        fast = ops.choose_precision("auto", device, quantized=False) == "bf16"
        self._dtype = torch.bfloat16 if fast else torch.float32

    def add(self, x: Tensor, miss: Tensor | None = None) -> None:
        x = x.detach().to(self._dtype)
        self.rows += len(x)
        for first in range(0, x.shape[1], _PANEL):
            last = first + _PANEL
            self._lower[first:last, :last] += x[:, first:last].T @ x[:, :last]
        if miss is not None:
            product = miss.to(self._dtype).T @ x
            self.misses = product.float() if self.misses is None else self.misses.add_(product)

    def inputs(self) -> Tensor:
        return self._lower.tril().add_(self._lower.tril(-1).T)
