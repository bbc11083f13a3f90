"""How much memory training will take, from the config alone."""

from dataclasses import dataclass

import torch

from snugfit import ops
from snugfit.files.adapter import LoraSettings
from snugfit.formats import nf4
from snugfit.model.base import Outline
from snugfit.model.lora import choose_targets
from snugfit.ops.specs import ACTIVATION_DTYPES, Precision
from snugfit.options import Method

_NF4_BYTES = 1 / 2 + 1 / nf4.BLOCK + 8 / (nf4.BLOCK * nf4.GROUP)
_TRANSFORMERS_BYTES = 160 << 20  # what loading through it takes besides the weights (GPT-2: 153)
_WORKSPACE_BYTES = 64 << 20  # panels of weights, chunks of logits, and library code first used


@dataclass(frozen=True)
class MemoryEstimate:
    trained_parameters: int
    weight_bytes: int  # the resident base
    loading_bytes: int  # the most while it loads
    training_bytes: int  # adapters, gradients and AdamW's two moments
    saved_bytes_per_token: int  # what all layers keep for the backward pass
    recomputed_bytes_per_token: int  # the same with recomputation
    working_bytes_per_token: int  # temporaries of the layer that is running

    def peak_bytes(self, tokens: int, recompute: bool) -> int:
        """The peak beyond the idle process, with `tokens` in one forward and backward pass."""
        kept = self.recomputed_bytes_per_token if recompute else self.saved_bytes_per_token
        fixed = self.weight_bytes + self.training_bytes + _WORKSPACE_BYTES
        return max(fixed + tokens * (kept + self.working_bytes_per_token), self.loading_bytes)


def estimate_memory(
    outline: Outline,
    method: Method,
    precision: Precision,
    lora: LoraSettings | None = None,
    device: torch.device | str = "cpu",
) -> MemoryEstimate:
    if method == "full":
        trained = outline.parameters
        # The head's gradient is summed from pieces that are each as large as the head.
        training = 3 * 4 * (trained + outline.vocabulary * outline.width)
    else:
        lora = lora or LoraSettings()
        targets = choose_targets(outline.linears, lora.targets)
        trained = lora.rank * sum(sum(outline.linears[name]) for name in targets)
        training = 4 * 4 * trained

    drops = method != "full" and lora is not None and lora.dropout > 0
    fused = outline.native and method != "full" and not drops and ops.kernels(device) != "reference"
    value = ACTIVATION_DTYPES[precision].itemsize if outline.native else 4
    outputs, inputs = (
        sum(shape[side] for shape in outline.linears.values()) // outline.layers for side in (0, 1)
    )
    # Fused operations keep about one value for each output of a linear layer, and the residual
    # stream. Autograd also keeps the input of every product and of every small step between them.
    layer = value * outputs + (4 if fused and precision in ("int8", "bf16") else 8) * outline.width
    if not fused:
        layer += value * outputs + 4 * inputs
    if not outline.native:
        layer += value * outputs
    if drops:
        layer += 8 * inputs  # a mask and a masked copy for each adapter
    weights = weight_bytes(outline, method)
    checkpoint = outline.parameters * outline.stored_dtype.itemsize
    return MemoryEstimate(
        trained_parameters=trained,
        weight_bytes=weights,
        loading_bytes=weights if outline.native else weights + checkpoint + _TRANSFORMERS_BYTES,
        training_bytes=training,
        saved_bytes_per_token=outline.layers * layer,
        recomputed_bytes_per_token=outline.layers * 4 * outline.width + layer,
        working_bytes_per_token=2 * layer,
    )


def weight_bytes(outline: Outline, method: Method) -> int:
    if method == "full":
        return 4 * outline.parameters
    if outline.packed_bytes:
        return outline.packed_bytes
    stored = outline.stored_dtype.itemsize
    linear = outline.expert_parameters + sum(m * n for m, n in outline.linears.values())
    rest = outline.parameters - linear
    if outline.native and not outline.tied:
        rest -= outline.vocabulary * outline.width  # the embedding stays in its file
    return int(linear * (_NF4_BYTES if method == "qlora" else stored)) + rest * stored
