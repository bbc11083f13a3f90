"""Modules that hold weights. The arithmetic is left to `snugfit.ops`."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.formats.nf4 import NF4
from snugfit.ops.specs import Lora, Norm, Projection


def frozen(tensor: Tensor) -> nn.Parameter:
    return nn.Parameter(tensor, requires_grad=False)


def placeholder(*shape: int) -> nn.Parameter:
    """A parameter with a shape and no memory, until loading replaces it."""
    return frozen(torch.empty(shape, device="meta"))


class Linear(nn.Module):
    """A dense or NF4 matrix, with an optional bias and an optional LoRA update."""

    weight: nn.Parameter | None
    bias: nn.Parameter | None
    lora_A: nn.Parameter | None
    lora_B: nn.Parameter | None

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.shape = outputs, inputs
        self.weight = placeholder(outputs, inputs)
        self.register_parameter("bias", placeholder(outputs) if bias else None)
        self.register_parameter("lora_A", None)
        self.register_parameter("lora_B", None)
        self.lora_scale = self.lora_dropout = 0.0

    def quantize(self, weight: Tensor, name: str) -> None:
        packed = ops.quantize_nf4(weight, name)
        self.weight = None
        # Parameters rather than buffers, because only parameters can be sharded.
        self.codes = frozen(packed.codes)
        self.scales = frozen(packed.scales)
        self.scale_groups = frozen(packed.scale_groups)

    def adapt(self, a: Tensor, b: Tensor, scale: float, dropout: float) -> None:
        self.lora_A, self.lora_B = nn.Parameter(a), nn.Parameter(b)
        self.lora_scale, self.lora_dropout = scale, dropout

    def base_weight(self) -> Tensor | NF4:
        if (weight := self.weight) is not None:
            return weight
        return NF4(self.codes, self.scales, self.scale_groups, self.shape)

    def projection(self) -> Projection:
        lora, a, b = None, self.lora_A, self.lora_B
        if a is not None and b is not None:
            lora = Lora(a, b, self.lora_scale, self.lora_dropout if self.training else 0.0)
        return Projection(self.base_weight(), self.bias, lora)

    def merged_weight(self) -> Tensor:
        """The one fp32 matrix that this layer amounts to."""
        weight, _, lora = self.projection()
        dense = ops.dequantize(weight) if isinstance(weight, NF4) else weight.float()
        return dense if lora is None else dense + lora.scale * lora.b @ lora.a


class Table(nn.Module):
    """A row for each token: the embedding or the head. Never quantized or adapted."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.weight = placeholder(vocabulary, width)
        self.release: Callable[[], None] | None = None  # set if the weight is mapped from its file

    def rows(self, ids: Tensor) -> Tensor:
        rows = nn.functional.embedding(ids, self.weight).float()
        # The system maps far more than each row, so the whole table would soon be resident.
        if self.release and not self.weight.requires_grad and self.weight._version == 0:
            self.release()
        return rows


class RmsNorm(nn.Module):
    def __init__(self, width: int, eps: float, offset: float) -> None:
        super().__init__()
        self.weight = placeholder(width)
        self.eps, self.offset = eps, offset

    def norm(self) -> Norm:
        return Norm(self.weight, self.eps, self.offset)
