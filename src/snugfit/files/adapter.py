"""LoRA adapters in PEFT's format: `adapter_config.json` and `adapter_model.safetensors`."""

import json
import math
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.files.hub import ADAPTER_CONFIG, ADAPTER_WEIGHTS, read_json
from snugfit.files.weights import Weights, write_safetensors

_TENSOR_NAME = re.compile(r"base_model\.model\.(.+)\.lora_([AB])\.weight")
_READ = {"r", "lora_alpha", "lora_dropout", "target_modules", "use_rslora", "fan_in_fan_out"}
# Labels, and settings of features that another key would have to turn on.
_INERT = {
    "auto_mapping",
    "base_model_name_or_path",
    "eva_config",
    "inference_mode",
    "megatron_core",
    "peft_version",
    "qalora_group_size",
    "revision",
}
# Any other option must be off. Initialisations not listed here rewrite the base's weights.
_ALLOWED: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal"),
}
_OFF: tuple[object, ...] = (None, [], {})


@dataclass(frozen=True)
class LoraSettings:
    rank: int = 16
    alpha: float = 32.0
    dropout: float = 0.0
    # Endings of module names; none means every linear layer of the blocks. As in PEFT, a single
    # string is a regular expression for whole names.
    targets: tuple[str, ...] | str = ()
    rank_stabilized: bool = False

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)


@dataclass(frozen=True)
class Adapter:
    settings: LoraSettings
    matrices: dict[str, tuple[Tensor, Tensor]]  # module name: A [rank, inputs], B [outputs, rank]
    base: str | None = None
    revision: str | None = None
    transposed: bool = False  # the base stores its weights as [inputs, outputs], as GPT-2 does


def write_adapter(folder: Path, adapter: Adapter) -> None:
    """Write the two files into `folder`, which the caller then moves into place."""
    settings = adapter.settings
    config = {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": adapter.base,
        "revision": adapter.revision,
        "r": settings.rank,
        "lora_alpha": int(settings.alpha) if settings.alpha % 1 == 0 else settings.alpha,
        "lora_dropout": settings.dropout,
        "target_modules": settings.targets or "all-linear",
        "use_rslora": settings.rank_stabilized,
        "fan_in_fan_out": adapter.transposed,
        "bias": "none",
        "inference_mode": True,
    }
    tensors = {
        f"base_model.model.{module}.lora_{letter}.weight": matrix
        for module, pair in adapter.matrices.items()
        for letter, matrix in zip("AB", pair, strict=True)
    }
    write_safetensors(folder / ADAPTER_WEIGHTS, tensors)
    (folder / ADAPTER_CONFIG).write_text(json.dumps(config, indent=2) + "\n", encoding="utf-8")


def read_adapter(folder: Path) -> Adapter:
    config = read_json(folder / ADAPTER_CONFIG)
    settings = _read_settings(config, folder / ADAPTER_CONFIG)
    path = folder / ADAPTER_WEIGHTS
    if not path.is_file() and (folder / "adapter_model.bin").is_file():
        raise SnugfitError(
            f"{folder} has only pickled weights (adapter_model.bin), which can run code when "
            "loaded; convert them to safetensors"
        )
    weights = Weights([path])
    halves: dict[str, dict[str, Tensor]] = {}
    for name in weights.entries:
        if not (match := _TENSOR_NAME.fullmatch(name)):
            raise SnugfitError(f"{path}: tensor {name!r} is not a LoRA matrix of a linear layer")
        halves.setdefault(match[1], {})[match[2]] = weights.read(name).to(torch.float32)
    for module, pair in halves.items():
        if len(pair) < 2:
            raise SnugfitError(f"{path}: {module!r} has a lora_{next(iter(pair))} with no partner")
    base, revision = config.get("base_model_name_or_path"), config.get("revision")
    return Adapter(
        settings,
        {module: (pair["A"], pair["B"]) for module, pair in halves.items()},
        str(base) if base else None,
        str(revision) if revision else None,
        bool(config.get("fan_in_fan_out")),
    )


def _read_settings(config: dict[str, Any], path: Path) -> LoraSettings:
    for key, value in config.items():
        off = value is False or value in _OFF
        if not (off or key in _READ or key in _INERT or value in _ALLOWED.get(key, ())):
            raise SnugfitError(f"{path}: the adapter option {key!r} = {value!r} is not supported")
    rank, alpha = config.get("r", 8), config.get("lora_alpha", 8)  # PEFT's defaults
    dropout, targets = config.get("lora_dropout") or 0.0, config.get("target_modules") or []
    for key, valid in {
        "r": isinstance(rank, int) and rank > 0,
        "lora_alpha": isinstance(alpha, int | float) and math.isfinite(alpha),
        "lora_dropout": isinstance(dropout, int | float) and 0 <= dropout < 1,
        "target_modules": isinstance(targets, str | list),
    }.items():
        if not valid:
            raise SnugfitError(f"{path}: {key} cannot be {config[key]!r}")
    if targets == "all-linear":
        targets = []
    if isinstance(targets, list):
        targets = tuple(map(str, targets))
    return LoraSettings(rank, alpha, dropout, targets, bool(config.get("use_rslora")))
