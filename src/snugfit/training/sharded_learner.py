"""`--shard`: a learner that holds a slice of the model."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.checkpoints.adapter import Adapter
from snugfit.checkpoints.weights import Whole
from snugfit.data import Examples
from snugfit.model import Batch, LanguageModel, load_model
from snugfit.model.decoder import Decoder
from snugfit.model.lora import adapt_layers, check_adapter
from snugfit.ops.specs import Span
from snugfit.training.distributed.sharding import Sharder, lend, own_part
from snugfit.training.learner import Learner
from snugfit.training.sharded import ShardedTrainer
from snugfit.training.trainer import Trainer


class ShardedLearner(Learner):
    def batches(self, examples: Examples, indices: Sequence[int]) -> Iterator[Batch]:
        """A pass needs every process's slices, so those with fewer passes run empty ones."""
        yield from super().batches(examples, indices)
        counts = [len(each) for each in self._passes(examples, indices)]
        yield from [self._filler] * (max(counts) - counts[self.plan.group.rank])

    def lend_weights(self, job: Callable[[Whole], None]) -> None:
        lend(self.plan.group, dict(self.model.named_parameters()), job)

    _own = staticmethod(own_part)

    def _load(self, adapter: Adapter | None) -> LanguageModel:
        """Each block is sharded before the next is read."""
        plan, shard = self.plan, Sharder(self.plan.group, self.plan.device)
        if adapter:
            check_adapter(adapter, plan.info)

        def each_block(name: str, block: nn.Module) -> None:
            if adapter:
                adapt_layers(dict(block.named_modules(prefix=name)), adapter, plan.device)
            shard(block)

        model = load_model(
            plan.source.folder, plan.method, plan.precision, plan.device, each_block, plan.base_bits
        )
        assert isinstance(model, Decoder)
        for block in model.model.blocks:
            block.offloads = True  # the inputs of 80 layers would take gigabytes of a full GPU
        model.lora = adapter.settings if adapter else None
        # A frozen embedding stays in its file. Its head would take more room as a slice, with the
        # copies that gather it for each pass, than it does whole.
        tables = [model.model.embed_tokens, model.lm_head] if adapter and model.lm_head else []
        shard(model, unsharded=[each for table in tables if table for each in table.parameters()])
        return model

    def _trainer(self, **options: Any) -> Trainer[Batch]:
        plan, first = self.plan, torch.zeros(1, dtype=torch.int64, device=self.plan.device)
        self._filler = Batch(torch.zeros(2, dtype=torch.int64), (Span(2),), first, first)

        def losses(batch: Batch) -> Tensor:
            # A filler's loss is computed and then left out, so that every weight has a gradient.
            return self.model.token_losses(batch)[: 0 if batch is self._filler else None]

        return ShardedTrainer(plan.group, plan.options.seed, self.model, losses, **options)
