"""LoRA on the packed layers of any `nn.Module`."""

from collections.abc import Sequence

import torch
from torch import nn

from snugfit.checkpoints.adapter import LoraSettings
from snugfit.errors import SnugfitError
from snugfit.model.lora import fresh_adapter, is_target
from snugfit.options import named_targets
from snugfit.options.finetune import FinetuneOptions
from snugfit.progress import log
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
    asked = FinetuneOptions.check(rank=rank, alpha=alpha, dropout=dropout, targets=targets)
    asked["targets"] = named_targets(asked["targets"])
    settings = LoraSettings(**asked)
    every = dict(module.named_modules(remove_duplicate=False))
    layers = {name: each for name, each in every.items() if isinstance(each, QuantizedLinear)}
    if not layers:
        raise SnugfitError("The module has no packed layer; call quantize_module on it first.")
    if any(layer.linear.lora_A is not None for layer in layers.values()):
        raise SnugfitError("The module has a LoRA already.")
    for name, each in every.items():
        if settings.targets and isinstance(each, nn.Linear) and is_target(name, settings.targets):
            log.warning("%s is a target, but gets no LoRA, as it is not packed.", name)
    shapes = {name: layer.linear.shape for name, layer in layers.items()}
    seed = int(torch.randint(2**31, (), device="cpu"))  # so that `torch.manual_seed` applies
    adapter = fresh_adapter(shapes, settings, seed)
    module.requires_grad_(False)
    for name, (a, b) in adapter.matrices.items():
        layers[name].adapt(a, b, settings.scale, settings.dropout)
    return module
