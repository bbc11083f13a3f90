"""Gradient checkpointing. `torch.utils.checkpoint` would import dynamo: 1.3 s and 60 MB."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def _random_state(device: torch.device) -> Tensor:
    if device.type == "cpu":
        return torch.get_rng_state()
    return torch.get_device_module(device).get_rng_state(device)


def _set_random_state(device: torch.device, state: Tensor) -> None:
    if device.type == "cpu":
        torch.set_rng_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class _Recompute(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, spec: tuple[Any, ...], _anchor: Tensor, x: Tensor, *constants: Any
    ) -> Tensor:
        (function, offload), kind, ctx.device = spec, x.device.type, x.device
        ctx.function, ctx.constants, ctx.random = function, constants, _random_state(x.device)
        ctx.autocast = kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)
        # Both copies are queued on the device in order, and the host never reads this one.
        ctx.save_for_backward(x.to("cpu", non_blocking=True) if offload else x)
        return function(x, *constants)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        x = ctx.saved_tensors[0].to(ctx.device, non_blocking=True)
        x = x.detach().requires_grad_(ctx.needs_input_grad[2])
        current = _random_state(x.device)
        _set_random_state(x.device, ctx.random)  # dropout must draw the same masks
        with torch.enable_grad(), torch.autocast(*ctx.autocast):
            y = ctx.function(x, *ctx.constants)
        _set_random_state(x.device, current)
        if y.requires_grad:
            y.backward(dy)
        return None, None, x.grad, *(None for _ in ctx.constants)


def recompute(
    function: Callable[..., Tensor], x: Tensor, *constants: Any, offload: bool = False
) -> Tensor:
    """`function(x, *constants)`, keeping only `x` and running again during `backward()`.

    With `offload`, a GPU's `x` is kept in the host's memory.
    """
    if not torch.is_grad_enabled():
        return function(x, *constants)
    # The parameters inside `function` need their gradients even when `x` needs none.
    anchor = torch.empty(0, requires_grad=True)
    return _Recompute.apply((function, offload), anchor, x, *constants)
