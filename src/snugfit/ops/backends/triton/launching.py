"""Launching a kernel."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

_VALUES_A_WARP = 512


def launch(kernel: Any, grid: tuple[int, ...], tile: int, first: Tensor, *rest: Any) -> None:
    """Run `kernel(first, *rest)`, whose programs each hold about `tile` values at a time."""
    if all(grid):
        # Triton runs on the current device, wherever the tensors are.
        with torch.cuda.device(first.device) if first.is_cuda else nullcontext():
            kernel[grid](first, *rest, num_warps=min(max(tile // _VALUES_A_WARP, 1), 16))
