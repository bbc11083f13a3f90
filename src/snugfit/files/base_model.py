"""The config behind a MODEL, for commands that need no weights and no PyTorch."""

import os
from pathlib import Path
from typing import Any

from snugfit.errors import SnugfitError
from snugfit.files.documents import read_json
from snugfit.files.hub import ADAPTER_CONFIG, CONFIG, find_model


def find_config(model: str | os.PathLike[str]) -> Path:
    """That of its base, if the model is an adapter."""
    folder = find_model(model, weights=False).folder
    if not (folder / CONFIG).is_file():
        settings = read_adapter_config(folder)
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not isinstance(base, str) or not isinstance(revision, str | None):
            raise SnugfitError(f"{folder / ADAPTER_CONFIG} names no base model.")
        folder = find_model(base, revision, weights=False).folder
    return folder / CONFIG


def read_adapter_config(folder: Path) -> dict[str, Any]:
    config = read_json(folder / ADAPTER_CONFIG)
    if "lora_parameters" in config:  # MLX gives its settings the same file name as PEFT
        raise SnugfitError(
            f"{folder} is an adapter of MLX, and Snugfit reads PEFT's; merge it into its base "
            "with `mlx_lm.fuse --dequantize`, and give the merged folder."
        )
    return config
