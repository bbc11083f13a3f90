"""The adapter that `--adapter` names."""

import runpy
from importlib import import_module
from pathlib import Path

from snugfit.blocks.adapter import Adapter
from snugfit.errors import SnugfitError
from snugfit.model.loading import decoder_spec


def choose_adapter(name: str, folder: Path) -> tuple[str, Adapter]:
    """`auto` is the code that `finetune` would run the model with."""
    if name == "auto":
        name = "decoder" if decoder_spec(folder) else "fallback"
    elif name != "megatron":
        return Path(name).name, _from_file(Path(name))
    return name, import_module(f"snugfit.blocks.{name}").ADAPTER


def _from_file(path: Path) -> Adapter:
    if path.suffix != ".py" or not path.is_file():
        raise SnugfitError(f"--adapter must be auto, megatron or a Python file, not {str(path)!r}.")
    adapter = runpy.run_path(str(path)).get("ADAPTER")
    if not isinstance(adapter, Adapter):
        raise SnugfitError(f"{path} must set ADAPTER to a snugfit.blocks.Adapter.")
    return adapter
