"""A checkpoint is a folder: tensors in safetensors, everything else in JSON."""

import json
from collections import defaultdict
from collections.abc import Collection, Mapping
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from snugfit.checkpoints import atomic
from snugfit.checkpoints.documents import read_versioned
from snugfit.checkpoints.run_folder import CHECKPOINT_STATE, CHECKPOINT_TENSORS
from snugfit.checkpoints.weights import Whole, write_safetensors
from snugfit.errors import SnugfitError

VERSION = 1
_PART_BYTES = 16 << 20


def write(
    folder: Path,
    tensors: Mapping[str, Tensor],
    state: Mapping[str, Any],
    whole: Whole | None = None,
) -> None:
    """Make `folder`, complete or not at all. `whole` gathers sharded tensors, one at a time."""
    if folder.exists():
        raise SnugfitError(f"{folder} exists; give each checkpoint a new folder.")
    with atomic.writing(folder) as partial:
        partial.mkdir(parents=True)
        if whole:
            write_safetensors(partial / CHECKPOINT_TENSORS, tensors, whole)
        else:  # any module's tensors, of types that our own writer need not know
            save_file(
                {name: t.contiguous() for name, t in tensors.items()}, partial / CHECKPOINT_TENSORS
            )
        (partial / CHECKPOINT_STATE).write_text(
            json.dumps({"version": VERSION, **state}, allow_nan=False)
        )


def read_state(folder: Path) -> dict[str, Any]:
    return read_versioned(folder / CHECKPOINT_STATE, VERSION)


@torch.no_grad()
def read_into(folder: Path, tensors: Mapping[str, Tensor], optional: Collection[str] = ()) -> None:
    """Fill `tensors` from the stored ones of the same names, one at a time."""
    try:
        with safe_open(folder / CHECKPOINT_TENSORS, "pt") as stored:
            names = tensors.keys() & stored.keys()
            shapes = {name: stored.get_slice(name).get_shape() for name in names}
            tensors = {
                name: tensor
                for name, tensor in tensors.items()
                if name not in optional or shapes.get(name) == list(tensor.shape)
            }
            for name, tensor in tensors.items():
                if shapes.get(name) != list(tensor.shape):
                    raise SnugfitError(
                        f"The checkpoint {folder} is of another model: it has no {name} "
                        f"of shape {list(tensor.shape)}."
                    )
        # What is read stays resident until the file is closed, so it is read in parts.
        parts = defaultdict(list)
        for name, end in zip(tensors, accumulate(t.nbytes for t in tensors.values()), strict=True):
            parts[end // _PART_BYTES].append(name)
        for part in parts.values():
            with safe_open(folder / CHECKPOINT_TENSORS, "pt") as stored:
                for name in part:
                    tensors[name].copy_(stored.get_tensor(name))
    except (OSError, SafetensorError) as error:
        raise SnugfitError(f"The checkpoint {folder} is damaged: {error}.") from None
