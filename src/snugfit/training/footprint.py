"""The memory that Snugfit's own trainer takes, from a model's sizes alone."""

from dataclasses import dataclass, replace

NF4_BYTES = 1 / 2 + 1 / 64 + 8 / (64 * 256)  # a code, a share of a scale, and of its group's
PACKED_BYTES = {4: NF4_BYTES, 8: 1 + 2 / 64}  # of a frozen weight, by the base's bits

_TRANSFORMERS_BYTES = 160 << 20  # what loading through it takes besides the weights (GPT-2: 153)
_WORKSPACE_BYTES = 12 << 20  # chunks of logits, and library code first used
_THREAD_BYTES = 2 << 20  # panels of weights
_UNFUSED_WORKSPACE_BYTES = 96 << 20
# PyTorch's own operations take memory from the C allocator, whose holes vary from run to run.
_UNFUSED_HEADROOM = 1.1
_GPU_WORKSPACE_BYTES = 640 << 20  # two panels of weights, a chunk of logits, and cuBLAS's own
_GPU_SCORES_BYTES = 384 << 20  # six fp32 copies of a block of attention's scores
_FSDP_BYTES = 110 << 20  # of the modules that it imports
_WEIGHTS_A_HOLE = 100  # the allocator leaves holes between them
_NARROWEST_RANK = 16  # the kernels pad a lower one
_HEAD_NORMS, _BRANCH_NORMS = {"qwen3", "gemma3_text"}, {"gemma2", "gemma3_text"}


@dataclass(frozen=True)
class Sizes:
    architecture: str
    native: bool  # runs on our decoder rather than on Transformers
    layers: int
    width: int
    vocabulary: int
    parameters: int
    stored_bytes: int  # of one weight in the checkpoint
    linears: list[tuple[int, int]]  # (outputs, inputs) of those that LoRA can adapt
    expert_outputs: int  # of all the experts that one token visits, in all layers


@dataclass(frozen=True)
class MemoryEstimate:
    layers: int
    trained_parameters: int
    weight_bytes: int  # the resident base
    loading_bytes: int  # the most while it loads
    training_bytes: int  # adapters, gradients and AdamW's two moments
    workspace_bytes: int
    head_bytes: int  # a trained head's gradient is summed from pieces that are each as large
    layer_bytes: int  # what a layer keeps for the backward pass: copies of weights,
    layer_bytes_per_token: int  # and activations
    boundary_bytes: int  # what a recomputed layer takes instead
    boundary_bytes_per_token: int
    working_bytes_per_token: int  # temporaries of the layer that is running
    cache_bytes_per_token: int  # keys and values of all layers, while answering
    headroom: float  # a budget must be so many times the estimate for the run to be sure of it

    def peak_bytes(self, tokens: int, recompute: bool, layers: int | None = None) -> int:
        """The peak beyond the idle process, with `tokens` in one forward and backward pass.

        `recompute` applies to the first `layers` layers, or to all.
        """
        again = recompute * (self.layers if layers is None else layers)
        kept = max(self.layers - again, 1)  # a layer that runs again takes a finished one's room
        fixed = self.weight_bytes + self.training_bytes + self.workspace_bytes + self.head_bytes
        each = kept * self.layer_bytes_per_token + again * self.boundary_bytes_per_token
        fixed += kept * self.layer_bytes + again * self.boundary_bytes
        varying = tokens * (each + self.working_bytes_per_token)
        return max(fixed + varying, self.loading_bytes)


def estimate_footprint(
    sizes: Sizes,
    base_bits: int,
    precision: str,
    weight_bytes: int,
    trained: int,
    *,
    fused: bool,
    threads: int,
    dropout: bool = False,
    on_gpu: bool = False,
) -> MemoryEstimate:
    """`fused` tells whether the kernels fuse a frozen layer; what cannot use them is known here."""
    full, width = base_bits == 32, sizes.width
    fused = fused and sizes.native and not full and not dropout
    value = 2 if precision != "fp32" and (sizes.native or full) else 4
    outputs, inputs = (sum(each[side] for each in sizes.linears) // sizes.layers for side in (0, 1))
    outputs += sizes.expert_outputs // sizes.layers
    # These norms are not fused, so their copies come from the C allocator too.
    heads, branches = (sizes.architecture in each for each in (_HEAD_NORMS, _BRANCH_NORMS))
    if fused:
        # About one value for each output of a linear layer, the two inputs from the residual
        # stream, and LoRA's low-rank activations.
        layer = value * outputs + (2 if precision in ("int8", "bf16") else 6) * width
        rank = max(trained // max(sum(map(sum, sizes.linears)), 1), _NARROWEST_RANK)
        layer += 4 * rank * len(sizes.linears) // sizes.layers + width * value // 4
        layer += 5 * value * width * heads + 24 * width * branches
    else:
        # Autograd also keeps the input of every small step, and the allocator leaves holes.
        layer = (3 if sizes.native else 4) * value * outputs + (
            14 + 24 * (heads + branches)
        ) * width
        layer += 12 * inputs * dropout  # a mask and a masked copy for each adapter

    workspace = (_WORKSPACE_BYTES if fused else _UNFUSED_WORKSPACE_BYTES) + threads * _THREAD_BYTES
    workspace = _GPU_WORKSPACE_BYTES if on_gpu else workspace
    if on_gpu and sizes.architecture == "gemma2":  # flash attention has no soft cap
        workspace += _GPU_SCORES_BYTES
    workspace += weight_bytes // _WEIGHTS_A_HOLE
    linear = sum(outputs * inputs for outputs, inputs in sizes.linears)
    checkpoint = sizes.parameters * sizes.stored_bytes
    if base_bits == 16 and sizes.architecture in ("gpt2", "openai-gpt"):
        workspace += linear * sizes.stored_bytes  # transposed copies, beside the mapped file
    keys = min((outputs for outputs, _ in sizes.linears), default=width)  # the narrowest layer
    return MemoryEstimate(
        layers=sizes.layers,
        trained_parameters=trained,
        weight_bytes=weight_bytes,
        loading_bytes=weight_bytes
        + (checkpoint + _TRANSFORMERS_BYTES) * (not (sizes.native or on_gpu)),
        training_bytes=(3 if full else 4) * 4 * trained,
        workspace_bytes=workspace,
        head_bytes=3 * 4 * sizes.vocabulary * width * full,
        layer_bytes=2 * linear // sizes.layers if full and value == 2 else 0,
        layer_bytes_per_token=layer,
        # Its input, and the holes that gradients leave in the C allocator's heap.
        boundary_bytes=0 if full else 3 * trained // sizes.layers,
        boundary_bytes_per_token=(8 + 8 * (heads + branches)) * width
        + (0 if sizes.native else layer // 4),
        working_bytes_per_token=(3 if fused else 1) * layer,
        cache_bytes_per_token=2 * 4 * sizes.layers * keys,
        headroom=1.0 if fused and not (heads or branches) else _UNFUSED_HEADROOM,
    )


def unsharded_bytes(sizes: Sizes, tied: bool, full: bool) -> int:
    """A frozen head of its own stays whole in every process."""
    return 0 if full or tied else sizes.vocabulary * sizes.width * sizes.stored_bytes


def sharded(
    whole: MemoryEstimate, sizes: Sizes, shards: int, tied: bool, full: bool, *, on_gpu: bool
) -> MemoryEstimate:
    """For each of the processes that share out the weights, their gradients and the moments."""
    table = sizes.vocabulary * sizes.width * (4 if full else sizes.stored_bytes)
    tables = table * (2 if full and not tied else 1)  # a frozen embedding stays in its file
    kept = unsharded_bytes(sizes, tied, full)
    block = (whole.weight_bytes - tables) // whole.layers
    adapters = 0 if full else 4 * whole.trained_parameters // whole.layers
    # The running block, and the next one as it arrives and as it is laid out. Whole gradients are
    # copied once more to be sent.
    gathered = 3 * (block + adapters) + 2 * (block if full else adapters) + 2 * (tables - kept)
    weights = (whole.weight_bytes - kept) // shards + kept
    workspace = whole.workspace_bytes - (whole.weight_bytes - weights) // _WEIGHTS_A_HOLE
    return replace(
        whole,
        weight_bytes=weights,
        loading_bytes=weights + tables,
        training_bytes=whole.training_bytes // shards,
        workspace_bytes=workspace + gathered + (0 if on_gpu else _FSDP_BYTES),
        # A GPU leaves the inputs of recomputed layers with its host.
        boundary_bytes=0 if on_gpu else whole.boundary_bytes,
        boundary_bytes_per_token=0 if on_gpu else whole.boundary_bytes_per_token,
        headroom=whole.headroom if on_gpu else _UNFUSED_HEADROOM,
    )
