"""Block costs where the trainer is Snugfit's own: on a CPU, and with `--shard`."""

import dataclasses
from functools import partial

from snugfit.planning.costs import Cost, block_cost
from snugfit.planning.job import Job, Work
from snugfit.planning.loads import BlockCosts
from snugfit.planning.shape import Attention, Mlp, Part
from snugfit.training.footprint import Sizes, estimate_footprint, sharded, unsharded_bytes

# The architectures of our own decoder. Naming them here spares the planner from importing it.
DECODER_FAMILIES = {
    "llama",
    "smollm3",
    "mistral",
    "qwen2",
    "qwen3",
    "gemma2",
    "gemma3_text",
    "phi3",
}

_PROCESS_BYTES = 280 << 20  # Python, PyTorch and a tokenizer
_TRANSFORMERS_BYTES = 110 << 20


def calculated_costs(job: Job) -> BlockCosts:
    return NativeCosts(job) if job.is_ours else partial(block_cost, job)


class NativeCosts:
    """Times are calculated as for any device. Memory is what `finetune` would predict."""

    def __init__(self, job: Job) -> None:
        self._job, shape = job, job.shape
        self._native = shape.architecture in DECODER_FAMILIES
        linears = [
            (name, outputs, matrix.inputs)
            for matrix in shape.matrices
            for name, outputs in matrix.layers
        ]
        sizes = Sizes(
            architecture=shape.architecture,
            native=self._native,
            layers=len(shape.layers),
            width=shape.width,
            vocabulary=shape.vocabulary,
            parameters=shape.parameters,
            stored_bytes=shape.stored_bytes,
            linears=[each[1:] for each in linears],
            expert_outputs=sum(
                mlp.active * matrix.outputs for _, mlp in shape.layers for matrix in mlp.routed
            ),
        )
        adapted = (m + n for name, m, n in linears if not job.targets or name in job.targets)
        trained = shape.parameters if job.method == "full" else job.rank * sum(adapted)
        parts: list[Part] = ["embedding", *(part for layer in shape.layers for part in layer)]
        costs = [self._weighed(part, Work(1, 1)) for part in parts + ["head"] * (not shape.tied)]
        on_gpu = not job.cluster.device.is_cpu
        weights = 4 * trained if job.method == "full" else sum(cost.frozen for cost in costs)
        self.footprint = estimate_footprint(
            sizes,
            job.base_bits,
            job.precision,
            int(weights),
            trained,
            fused=True,
            threads=job.cluster.device.threads,
            on_gpu=on_gpu,
        )
        process = 0 if on_gpu else _PROCESS_BYTES + (0 if self._native else _TRANSFORMERS_BYTES)
        self._whole_head = 0
        if job.shard:
            full, shards = job.method == "full", job.cluster.devices
            self.footprint = sharded(self.footprint, sizes, shards, shape.tied, full, on_gpu=on_gpu)
            self._whole_head = unsharded_bytes(sizes, shape.tied, full)
        self.resident = process + self.footprint.workspace_bytes + self._whole_head
        self.loading = process + self.footprint.loading_bytes

    def __call__(self, part: Part, work: Work) -> Cost:
        footprint, share = self.footprint, 0.0
        if isinstance(part, Attention | Mlp):
            share = (0.35 if isinstance(part, Attention) else 0.65) / work.tp
        layer = footprint.layer_bytes + work.tokens * footprint.layer_bytes_per_token
        head = footprint.head_bytes / work.tp if part == "head" else 0
        cost = self._weighed(part, work)
        return dataclasses.replace(
            cost,
            frozen=0.0 if part == "head" and self._whole_head else cost.frozen,
            saved=share * layer,
            core_saved=0.0,
            transient=work.tokens * footprint.working_bytes_per_token + head,
        )

    def boundary(self, work: Work) -> float:
        footprint = self.footprint
        return footprint.boundary_bytes + work.stream_tokens * footprint.boundary_bytes_per_token

    def _weighed(self, part: Part, work: Work) -> Cost:
        cost = block_cost(self._job, part, work)
        if part == "embedding" and self._native and not self._job.shape.tied:
            cost.frozen = 0.0  # it stays in its file
        return cost
