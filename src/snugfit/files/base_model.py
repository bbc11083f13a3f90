"""The config behind a MODEL, for commands that need no weights and no PyTorch."""

import os
from pathlib import Path

from snugfit.errors import SnugfitError
from snugfit.files.documents import read_json
from snugfit.files.hub import ADAPTER_CONFIG, CONFIG, find_model


def find_config(model: str | os.PathLike[str]) -> Path:
    """That of its base, if the model is an adapter."""
    folder = find_model(model, weights=False).folder
    if not (folder / CONFIG).is_file():
        settings = read_json(folder / ADAPTER_CONFIG)
        base, revision = settings.get("base_model_name_or_path"), settings.get("revision")
        if not isinstance(base, str) or not isinstance(revision, str | None):
            raise SnugfitError(f"{folder / ADAPTER_CONFIG} names no base model.")
        folder = find_model(base, revision, weights=False).folder
    return folder / CONFIG
