"""Putting LoRA adapters on a model's linear layers, and taking them off."""

import dataclasses
import re
from collections.abc import Collection, Mapping

import torch
from torch import nn

from snugfit.checkpoints.adapter import LoraAdapter, LoraSettings
from snugfit.checkpoints.weights import Whole, refuse_mismatch
from snugfit.errors import SnugfitError
from snugfit.model.base import LanguageModel, ModelInfo
from snugfit.model.decoder import Decoder
from snugfit.model.layers import Linear
from snugfit.model.saved_modules import check_saved_modules, read_saved_modules, replace_modules


def add_lora(model: LanguageModel, settings: LoraSettings, seed: int = 0) -> None:
    apply_adapter(model, fresh_adapter(model.info.linears, settings, seed))


def fresh_adapter(
    linears: Mapping[str, tuple[int, int]], settings: LoraSettings, seed: int
) -> LoraAdapter:
    """One that changes nothing yet: B is zero, and A is drawn as in PEFT."""
    generator = torch.Generator().manual_seed(seed)
    matrices = {}
    for name in choose_targets(linears, settings.targets):
        outputs, inputs = linears[name]
        a = torch.empty(settings.rank, inputs, dtype=torch.float32)
        a.uniform_(-(inputs**-0.5), inputs**-0.5, generator=generator)
        matrices[name] = a, a.new_zeros(outputs, settings.rank)
    return LoraAdapter(settings, matrices)


def check_adapter(adapter: LoraAdapter, info: ModelInfo) -> None:
    """Refuse an adapter whose matrices do not fit the targeted layers exactly."""
    settings = adapter.settings
    # PEFT lets a list name layers that only other families have.
    targets = {name for name in info.linears if _is_adapted(name, settings, settings.targets)}
    stored = adapter.matrices.keys()
    refuse_mismatch("The adapter", targets - stored, stored - targets)
    if not targets:
        raise SnugfitError("The adapter holds no tensors.")
    for name, (a, b) in adapter.matrices.items():
        (outputs, inputs), rank = info.linears[name], settings.rank_of(name)
        if a.shape != (rank, inputs) or b.shape != (outputs, rank):
            raise SnugfitError(
                f"The adapter's matrices for {name} have shapes {list(a.shape)} and "
                f"{list(b.shape)}, but this base at rank {rank} needs "
                f"{[rank, inputs]} and {[outputs, rank]}."
            )
    if (whole := settings.trained_whole or settings.replaced) and not info.native:
        raise SnugfitError(
            f"The adapter holds all of {whole[0]} (modules_to_save), which is not "
            f"supported for {info.architecture}; merge it with PEFT."
        )


def apply_adapter(model: LanguageModel, adapter: LoraAdapter) -> None:
    """Attach an adapter that fits exactly, or refuse it."""
    check_adapter(adapter, model.info)
    if isinstance(model, Decoder):
        replace_modules(model, check_saved_modules(adapter, model), adapter.settings)
    adapt_layers(model.linears(), adapter, model.device)
    model.lora = adapter.settings


def adapt_layers(
    modules: Mapping[str, nn.Module], adapter: LoraAdapter, device: torch.device
) -> None:
    """Give those of `modules` that the adapter names their matrices."""
    settings = adapter.settings
    for name, module in modules.items():
        if isinstance(module, Linear) and name in adapter.matrices:
            a, b = (matrix.to(device) for matrix in adapter.matrices[name])
            module.adapt(a, b, settings.scale_of(name), settings.dropout)


def extract_adapter(
    model: LanguageModel,
    base: str | None = None,
    revision: str | None = None,
    whole: Whole = torch.Tensor.detach,
) -> LoraAdapter:
    """The model's adapter. On the CPU its matrices share memory with the model's."""
    if model.lora is None:
        raise ValueError("the model has no adapter")
    matrices = {
        name: (whole(linear.lora_A).cpu(), whole(linear.lora_B).cpu())
        for name, linear in model.linears().items()
        if linear.lora_A is not None and linear.lora_B is not None
    }
    # Short names are easier to read, but only if PEFT would find these layers by them and no more.
    short = _last_parts(matrices)
    found = {name for name, _ in model.named_modules() if _is_adapted(name, model.lora, short)}
    targets = short if len(found) == len(matrices) else tuple(matrices)
    settings = dataclasses.replace(model.lora, targets=targets)
    return LoraAdapter(
        settings, matrices, base, revision, model.transposed, read_saved_modules(model)
    )


def choose_targets(linears: Collection[str], targets: tuple[str, ...] | str) -> list[str]:
    """The names among `linears` that `targets` select. Each target must select some."""
    if not linears:
        raise SnugfitError("This model has no linear layers to adapt; use --method full.")
    for target in [targets] if isinstance(targets, str) else [(each,) for each in targets]:
        if not any(is_target(name, target) for name in linears):
            raise SnugfitError(
                f"No layer matches the target {''.join(target)!r}; "
                f"this model has {', '.join(_last_parts(linears))}."
            )
    return [name for name in linears if is_target(name, targets)]


def _last_parts(names: Collection[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name.rpartition(".")[2] for name in names))


def _is_adapted(name: str, settings: LoraSettings, targets: tuple[str, ...] | str) -> bool:
    return is_target(name, targets) and not settings.trains_whole(name)


def is_target(name: str, targets: tuple[str, ...] | str) -> bool:
    if not isinstance(targets, str):
        return not targets or any(f".{name}".endswith(f".{target}") for target in targets)
    try:
        return re.fullmatch(targets, name) is not None
    except re.error as error:
        raise SnugfitError(f"The targets {targets!r} are not a valid pattern: {error}.") from error
