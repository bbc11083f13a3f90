"""This process's model and trainer, and its part of each batch."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from snugfit.checkpoints.adapter import Adapter
from snugfit.checkpoints.weights import Whole
from snugfit.data import Examples
from snugfit.errors import SnugfitError
from snugfit.model import Batch, LanguageModel, apply_adapter, load_model
from snugfit.model.decoder import Decoder
from snugfit.model.lora import fresh_adapter
from snugfit.progress import log
from snugfit.training.batches import shares
from snugfit.training.job import Plan
from snugfit.training.micro_batches import Passes
from snugfit.training.precision import with_safe_precision
from snugfit.training.teams import DistributedTrainer
from snugfit.training.trainer import Step, Trainer


class Learner:
    """Holds the whole model, alone or as one of a group."""

    def __init__(self, plan: Plan) -> None:
        self.plan, options = plan, plan.options
        adapter = None
        if plan.lora and plan.adapter:
            adapter = dataclasses.replace(plan.adapter, settings=plan.lora)
        elif plan.lora:
            adapter = fresh_adapter(plan.info.linears, plan.lora, options.seed)
        self.model = self._load(adapter)
        if plan.checks_precision:
            plan = self.plan = with_safe_precision(plan, self.model, self._own)
        self._use(plan.passes)
        self.trainer = self._trainer(
            lr=plan.lr,
            steps=plan.steps,
            schedule=options.schedule,
            warmup=plan.warmup,
            weight_decay=options.weight_decay,
            clip=options.clip,
            precision=plan.precision,
        )

    def step(self, indices: Sequence[int]) -> Step:
        """On a GPU that runs out of memory, starts again in leaner passes."""
        has_passed = False

        def batches() -> Iterator[Batch]:
            nonlocal has_passed
            yield from self.batches(self.plan.train, indices)
            has_passed = True  # what follows changes the weights, and cannot be repeated

        while True:
            try:
                return self.trainer.step(batches())
            except torch.OutOfMemoryError:
                own = self._passes(self.plan.train, indices)[self.plan.group.rank]
                lengths = self.plan.train.lengths[[i for part in own for i in part]].tolist()
                can_retry = own and not (has_passed or self.plan.is_sharded)
                leaner = self.passes.leaner(lengths) if can_retry else None
                if leaner is None:
                    raise SnugfitError(
                        f"The device ran out of memory in step {self.trainer.steps_done + 1}. Any "
                        "checkpoint is intact: free some memory or lower --memory, and add "
                        "--resume; or start again with --device cpu or a lower --max-length."
                    ) from None
            log.warning(f"The device ran out of memory; going on in {leaner.describe()}.")
            self._use(leaner)

    def batches(self, examples: Examples, indices: Sequence[int]) -> Iterator[Batch]:
        """This process's passes over these examples."""
        for chosen in self._passes(examples, indices)[self.plan.group.rank]:
            yield Batch.pack([examples[index] for index in chosen], self.plan.device)

    def lend_weights(self, job: Callable[[Whole], None]) -> None:
        """Rank 0 does `job`, while the others wait."""
        if self.plan.group.is_rank_0:
            job(Tensor.detach)
        self.plan.group.broadcast()

    def base_bytes(self) -> int:
        """What this process holds of the model, without any adapter."""
        return sum(
            self._bytes(self._own(p))
            for name, p in self.model.named_parameters()
            if ".lora_" not in name
        )

    @staticmethod
    def _own(tensor: Tensor) -> Tensor:
        return tensor

    def _bytes(self, parameter: Tensor) -> int:
        is_in_its_file = isinstance(self.model, Decoder) and self.model.is_mapped(parameter)
        return 0 if is_in_its_file else parameter.nbytes

    def _passes(self, examples: Examples, indices: Sequence[int]) -> list[list[list[int]]]:
        """For each process, the examples of each pass."""
        found = []
        for share in shares(examples.lengths[list(indices)].tolist(), self.plan.group.size):
            own = [indices[i] for i in share]
            parts = self.passes.split(examples.lengths[own].tolist()) if own else []
            found.append([[own[i] for i in part] for part in parts])
        return found

    def _use(self, passes: Passes) -> None:
        self.passes = passes
        self.model.recompute, self.model.recomputed_layers = (
            passes.recompute,
            passes.recompute_layers,
        )

    def _load(self, adapter: Adapter | None) -> LanguageModel:
        plan = self.plan
        model = load_model(
            plan.source.folder, plan.method, plan.precision, plan.device, base_bits=plan.base_bits
        )
        if adapter:
            apply_adapter(model, adapter)
        return model

    def _trainer(self, **options: Any) -> Trainer[Batch]:
        plan, model = self.plan, self.model
        if plan.group.size == 1:
            return Trainer(model, model.token_losses, **options)
        return DistributedTrainer(
            plan.group, plan.options.seed, model, model.token_losses, **options
        )
