"""LoRA on the packed layers of any `nn.Module`."""

import math
from collections.abc import Sequence

import torch

from snugfit.errors import SnugfitError
from snugfit.files.adapter import LoraSettings
from snugfit.model.lora import fresh_adapter
from snugfit.quantization.linear import QuantizedLinear
from snugfit.quantization.modules import Module


def add_lora(
    module: Module,
    *,
    rank: int = 16,
    alpha: float = 32.0,
    dropout: float = 0.0,
    targets: str | Sequence[str] | None = None,
) -> Module:
    """Freeze `module`, give the layers that `quantize_module` packed a LoRA each, and return it.

    The options are those of `snugfit.finetune`. Make the optimizer afterwards.
    """
    if isinstance(rank, bool) or not (isinstance(rank, int) and rank > 0):
        raise SnugfitError(f"rank must be a whole number above 0, not {rank!r}.")
    if not (isinstance(alpha, int | float) and 0 < alpha < math.inf):
        raise SnugfitError(f"alpha must be a number above 0, not {alpha!r}.")
    if not (isinstance(dropout, int | float) and 0 <= dropout < 1):
        raise SnugfitError(f"dropout must be at least 0 and below 1, not {dropout!r}.")
    layers = {n: each for n, each in module.named_modules() if isinstance(each, QuantizedLinear)}
    if not layers:
        raise SnugfitError("The module has no packed layer; call quantize_module on it first.")
    if any(layer.linear.lora_A is not None for layer in layers.values()):
        raise SnugfitError("The module has a LoRA already.")
    names = targets.replace(",", " ").split() if isinstance(targets, str) else targets or ()
    shapes = {name: layer.linear.shape for name, layer in layers.items()}
    seed = int(torch.randint(2**31, (), device="cpu"))  # so that `torch.manual_seed` applies
    adapter = fresh_adapter(shapes, LoraSettings(rank, targets=tuple(names)), seed)
    module.requires_grad_(False)
    for name, (a, b) in adapter.matrices.items():
        device = layers[name].like.device
        layers[name].linear.adapt(a.to(device), b.to(device), alpha / rank, dropout)
    return module
