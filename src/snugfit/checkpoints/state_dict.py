"""Reading back a state dict that `torch.save` could have written, without holding it all."""

from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor

_REMAP_BYTES = 256 << 20


def map_state_dict(path: Path) -> dict[str, Tensor]:
    """Pages that were used stay in memory until the last of the tensors goes."""
    return torch.load(path, weights_only=True, mmap=True)


def state_dict_reader(path: Path) -> Callable[[str], Tensor]:
    """Maps the file anew now and then, which lets go of the pages that were read."""
    tensors, given = map_state_dict(path), 0

    def read(name: str) -> Tensor:
        nonlocal tensors, given
        if given > _REMAP_BYTES:
            tensors, given = map_state_dict(path), 0
        given += tensors[name].nbytes
        return tensors[name]

    return read
