"""Checkpoints on disk, for operators to work on without loading them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from snugfit.checkpoints.hub import weight_files
from snugfit.checkpoints.output import Output
from snugfit.checkpoints.streaming.copying import FilePlan, write_files
from snugfit.checkpoints.streaming.lazy import LazyTensor
from snugfit.checkpoints.streaming.safetensors_files import plan_safetensors, read_safetensors
from snugfit.checkpoints.streaming.torch_file import add_torch_file, read_torch_file
from snugfit.errors import SnugfitError


def read_tensors(path: str | os.PathLike[str]) -> dict[str, Any]:
    """A Hugging Face folder, a `.safetensors` file, or a dict that `torch.save` wrote.

    Each tensor has a `shape` and a `dtype`, and `read()` loads it. No pickled code is run.
    """
    path = Path(path)
    if path.is_dir() or path.suffix == ".safetensors":
        return read_safetensors(weight_files(path) if path.is_dir() else [path])
    if not isinstance(content := read_torch_file(path), dict):
        raise SnugfitError(f"{path} does not hold a dict.")
    return content


def write_tensors(
    path: str | os.PathLike[str], tensors: Mapping[str, Any], *, overwrite: bool = False
) -> None:
    """Write a `.safetensors` file or, under another suffix, what `torch.save` would.

    The latter may also hold numbers, text and further dicts.
    """
    output, plan = Output(Path(path), overwrite, _holds_tensors), FilePlan()
    if output.path.suffix == ".safetensors":
        for name, each in tensors.items():
            if not isinstance(each, Tensor | LazyTensor):
                raise SnugfitError(f"{name!r} is not a tensor, and {path} can hold nothing else.")
        plan = plan_safetensors({name: LazyTensor.of(each) for name, each in tensors.items()})
    else:
        try:
            add_torch_file(plan, dict(tensors))
        except TypeError:
            raise SnugfitError(
                f"{path} can hold only numbers, text, lists of them, and dicts of tensors; "
                "leave out objects such as Megatron's args."
            ) from None
    output.check(needed_bytes=plan.size)
    with output.writing() as partial:
        write_files({partial: plan})


def _holds_tensors(path: Path) -> bool:
    try:
        read_tensors(path)
    except SnugfitError:
        return False
    return True
