"""A model folder's tensors, read one at a time, whether it is plain, ours or bitsandbytes'."""

from pathlib import Path

import torch
from torch import Tensor

from snugfit.checkpoints.bitsandbytes import find_matrices, is_bitsandbytes
from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.hub import CONFIG, weight_files
from snugfit.checkpoints.quantization_config import PackedTensor, read_quantization
from snugfit.checkpoints.weights import Weights, check_finite
from snugfit.errors import SnugfitError
from snugfit.ops.formats.grouped import Grouped
from snugfit.ops.formats.nf4 import NF4
from snugfit.options.scheme import BLOCK

_SCALES, _OFFSETS = "_scales", "_offsets"


class Checkpoint:
    def __init__(self, folder: Path, integers: bool = False) -> None:
        self.quantization = read_quantization(folder)
        self.packed = self.quantization.tensors if self.quantization else {}
        self.weights = Weights(weight_files(folder), integers)  # the tensors that are not packed
        foreign = is_bitsandbytes(read_json(folder / CONFIG), folder / CONFIG)
        self.quantized = bool(foreign or self.quantization)
        self._parts = Weights(weight_files(folder) if self.quantized else [], integers=True)
        self.bitsandbytes = find_matrices(self._parts, folder) if foreign else {}
        for matrix in self.bitsandbytes.values():
            for part in matrix.parts:
                del self.weights.entries[part]
        for name, tensor in self.packed.items():
            for part, wanted in packed_layout(name, tensor).items():
                found = self.weights.entries.pop(part, None)
                if not found or (found.shape, self._parts.dtype(part)) != (
                    wanted.shape,
                    wanted.dtype,
                ):
                    raise SnugfitError(
                        f"{folder} is damaged: {part!r} is missing, or is not as its config says."
                    )

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """Of the original tensors."""
        tensors = self.weights.entries | self.packed | self.bitsandbytes
        return {name: each.shape for name, each in tensors.items()}

    def is_packed(self, name: str) -> bool:
        return name in self.packed or name in self.bitsandbytes

    def read(self, name: str) -> Tensor | Grouped | NF4:
        """A packed tensor comes as `PackedTensor.matrix`."""
        if name in self.bitsandbytes:
            return self.bitsandbytes[name].read(self._parts)
        if name not in self.packed:
            return self.weights.read(name)
        tensor = self.packed[name]
        parts = [self._parts.map(part).clone() for part in packed_layout(name, tensor)]
        for part in parts[1:]:
            check_finite(part, name)
        codes, scales, *offsets = (part.flatten(1).view(torch.uint8) for part in parts)
        return Grouped(codes, scales, next(iter(offsets), None), tensor.matrix, tensor.scheme)


def packed_layout(name: str, tensor: PackedTensor) -> dict[str, Tensor]:
    """The stored parts of a packed tensor, with shapes and types but no memory.

    The codes keep the tensor's name and gain a dimension. Another library then stops at their
    shape, where it would fill a missing tensor with random numbers.
    """
    scheme, (rows, width) = tensor.scheme, tensor.matrix
    blocks, groups = -(-width // BLOCK), scheme.scales_shape(tensor.matrix)
    parts = {
        name: ((rows, blocks, BLOCK * scheme.bits // 8), torch.uint8),
        name + _SCALES: (groups, torch.float16),
    }
    if scheme.offset != "none":
        parts[name + _OFFSETS] = (
            groups,
            torch.float16 if scheme.offset == "minimum" else torch.uint8,
        )
    return {
        part: torch.empty(shape, dtype=dtype, device="meta")
        for part, (shape, dtype) in parts.items()
    }


def packed_parts(name: str, weight: Grouped) -> dict[str, Tensor]:
    layout = packed_layout(name, PackedTensor(weight.scheme, weight.shape))
    return {
        part: values.view(like.dtype).view(like.shape)
        for (part, like), values in zip(layout.items(), weight[:3], strict=False)
        if values is not None
    }
