"""Block costs where the trainer is Snugfit's own: on a CPU, and with `--shard`."""

import dataclasses
from functools import partial

from snugfit.families.sublayers import Attention, Sublayer
from snugfit.planning.costs import Cost, block_cost
from snugfit.planning.job import Part, PlanJob, Work
from snugfit.planning.loads import BlockCosts
from snugfit.training.footprint import estimate_footprint, sharded, unsharded_bytes

_ATTENTION_SHARE = 0.35  # of the activations that a layer saves
_PROCESS_BYTES = 280 << 20  # Python, PyTorch and a tokenizer
_TRANSFORMERS_BYTES = 110 << 20


def calculated_costs(job: PlanJob) -> BlockCosts:
    return NativeCosts(job) if job.is_ours else partial(block_cost, job)


class NativeCosts:
    """Times are calculated as for any device. Memory is what `finetune` would predict."""

    def __init__(self, job: PlanJob) -> None:
        self._job, spec = job, job.spec
        full, device = job.method == "full", job.cluster.device
        trained, weights = spec.parameters, 4.0 * spec.parameters
        if not full:
            adapted = filter(job.adapts, spec.linears)
            trained = job.rank * sum(each.in_features + each.out_features for each in adapted)
            parts: list[Part] = ["embedding", *spec.sublayers]
            parts += [] if spec.tied else ["head"]
            weights = sum(self._weighed(part, Work(1, 1)).frozen for part in parts)
        self.footprint = estimate_footprint(
            spec,
            job.base_bits,
            job.precision,
            int(weights),
            trained,
            fused=True,
            threads=device.threads,
            on_gpu=not device.is_cpu,
        )
        process = self._whole_head = 0
        if device.is_cpu:
            process = _PROCESS_BYTES + (0 if spec.family.native else _TRANSFORMERS_BYTES)
        if job.shard:
            shards = job.cluster.devices
            self.footprint = sharded(self.footprint, spec, shards, full, on_gpu=not device.is_cpu)
            self._whole_head = unsharded_bytes(spec, full)
        self.resident = process + self.footprint.workspace_bytes + self._whole_head
        self.loading = process + self.footprint.loading_bytes

    def __call__(self, part: Part, work: Work) -> Cost:
        footprint, share = self.footprint, 0.0
        if isinstance(part, Sublayer):
            share = _ATTENTION_SHARE if isinstance(part, Attention) else 1 - _ATTENTION_SHARE
        layer = footprint.layer_bytes + work.tokens * footprint.layer_bytes_per_token
        head = footprint.head_bytes / work.tp if part == "head" else 0
        cost = self._weighed(part, work)
        return dataclasses.replace(
            cost,
            frozen=0.0 if part == "head" and self._whole_head else cost.frozen,
            saved=share / work.tp * layer,
            core_saved=0.0,
            transient=work.tokens * footprint.working_bytes_per_token + head,
        )

    def boundary(self, work: Work) -> float:
        footprint = self.footprint
        return footprint.boundary_bytes + work.stream_tokens * footprint.boundary_bytes_per_token

    def _weighed(self, part: Part, work: Work) -> Cost:
        cost = block_cost(self._job, part, work)
        if part == "embedding" and self._job.spec.family.native and not self._job.spec.tied:
            cost.frozen = 0.0  # it stays in its file
        return cost
