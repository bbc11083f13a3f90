"""How much memory training will take, from the config alone."""

import torch

from snugfit import ops
from snugfit.files.adapter import LoraSettings
from snugfit.model.base import Outline
from snugfit.model.lora import choose_targets
from snugfit.ops.specs import Precision
from snugfit.options.method import BASE_BITS, Method
from snugfit.planning.footprint import (
    PACKED_BYTES,
    MemoryEstimate,
    Sizes,
    estimate_footprint,
    sharded,
)


def estimate_memory(
    outline: Outline,
    method: Method,
    precision: Precision,
    lora: LoraSettings | None = None,
    device: torch.device | str = "cpu",
    shards: int = 1,
    base_bits: int | None = None,
) -> MemoryEstimate:
    bits = base_bits or BASE_BITS[method]
    trained, dropout = outline.parameters, False
    if method != "full":
        lora = lora or LoraSettings()
        targets = choose_targets(outline.linears, lora.targets)
        trained = lora.rank * sum(sum(outline.linears[name]) for name in targets)
        dropout = lora.dropout > 0
    sizes = Sizes(
        architecture=outline.architecture,
        native=outline.native,
        layers=outline.layers,
        width=outline.width,
        vocabulary=outline.vocabulary,
        parameters=outline.parameters,
        stored_bytes=outline.stored_dtype.itemsize,
        linears=list(outline.linears.values()),
        expert_outputs=outline.expert_outputs,
    )
    # With AMX, PyTorch multiplies bf16 faster than the fused kernels do, and so is used instead.
    is_cpu = torch.device(device).type == "cpu"
    amx = is_cpu and precision == "bf16" and torch.cpu._is_amx_tile_supported()
    fused = ops.kernels(device) != "reference" and not amx
    weights = weight_bytes(outline, bits)
    estimate = estimate_footprint(
        sizes,
        bits,
        precision,
        weights,
        trained,
        fused=fused,
        threads=torch.get_num_threads(),
        dropout=dropout,
        on_gpu=not is_cpu,
    )
    if shards == 1:
        return estimate
    return sharded(estimate, sizes, shards, outline.tied, method == "full", on_gpu=not is_cpu)


def weight_bytes(outline: Outline, base_bits: int) -> int:
    if base_bits == 32:
        return 4 * outline.parameters
    if outline.packed_bytes:
        return outline.packed_bytes
    stored = outline.stored_dtype.itemsize
    linear = outline.expert_parameters + sum(m * n for m, n in outline.linears.values())
    rest = outline.parameters - linear
    if outline.native and not outline.tied:
        rest -= outline.vocabulary * outline.width  # the embedding stays in its file
    return int(linear * PACKED_BYTES.get(base_bits, stored)) + rest * stored
