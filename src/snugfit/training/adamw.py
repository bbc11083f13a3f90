"""AdamW on PyTorch's fused kernel. `torch.optim` would import dynamo: 1.3 s and 60 MB."""

from collections import defaultdict
from collections.abc import Mapping

import torch
from torch import Tensor

BETAS = (0.9, 0.999)
EPSILON = 1e-8


class AdamW:
    """Updates contiguous tensors in place. Biases and norms, which are vectors, do not decay."""

    def __init__(self, weights: Mapping[str, Tensor], weight_decay: float) -> None:
        self._weights = weights
        self._weight_decay = weight_decay
        self._means = {name: torch.zeros_like(w) for name, w in weights.items()}
        self._squares = {name: torch.zeros_like(w) for name, w in weights.items()}
        self._steps = {name: w.new_zeros((), dtype=torch.float32) for name, w in weights.items()}

    def step(
        self, gradients: Mapping[str, Tensor], factor: Tensor, skip: Tensor, lr: float
    ) -> None:
        """Update the weights that have a gradient, by `factor` times it, unless `skip` is true.

        Both are tensors, so that the host need not wait for their values.
        """
        if skip.is_mps and skip:  # only CUDA's kernel and the CPU's are known to read the flag
            return
        groups = defaultdict(list)
        for name in gradients:
            weight = self._weights[name]
            groups[weight.device, weight.dtype, weight.ndim > 1].append(name)
        for (device, dtype, decays), names in groups.items():
            steps, skips = [self._steps[name] for name in names], skip.to(device, torch.float32)
            torch._foreach_add_(steps, 1 - skips, alpha=1)
            torch._foreach_mul_([gradients[name] for name in names], factor.to(device, dtype))
            torch._fused_adamw_(
                [self._weights[name] for name in names],
                [gradients[name] for name in names],
                [self._means[name] for name in names],
                [self._squares[name] for name in names],
                [],
                steps,
                lr=lr,
                beta1=BETAS[0],
                beta2=BETAS[1],
                weight_decay=self._weight_decay if decays else 0.0,
                eps=EPSILON,
                amsgrad=False,
                maximize=False,
                found_inf=skips,
            )

    def state(self) -> dict[str, Tensor]:
        """The live tensors, so copying into them restores the optimizer."""
        parts = {"mean": self._means, "square": self._squares, "step": self._steps}
        return {f"{part}/{name}": t for part, held in parts.items() for name, t in held.items()}
