"""Gradient accumulation and gradient checkpointing: how a step is made to fit in memory."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from snugfit.options.finetune import FinetuneOptions
from snugfit.training.batches import shares, shuffled_batches, split_by_count, split_by_tokens
from snugfit.training.distributed.process_group import ProcessGroup

_STEPS_READ = 200  # a longer run is taken to meet its worst possible micro-batch


@dataclass(frozen=True)
class MicroBatching:
    examples: int | None  # in a micro-batch; without it, `tokens` is the limit
    tokens: int
    recompute: bool
    recompute_layers: int | None = None  # with `recompute`: the first so many, or else all

    def split(self, lengths: Sequence[int]) -> list[list[int]]:
        if self.examples:
            return split_by_count(len(lengths), self.examples)
        return split_by_tokens(lengths, self.tokens)

    def recomputed(self, layers: int) -> int:
        return (self.recompute_layers or layers) if self.recompute else 0

    def leaner(self, lengths: Sequence[int]) -> "MicroBatching | None":
        """Half the size for a step of these examples, or at the least size, all recomputed."""
        if several := [part for part in self.split(lengths) if len(part) > 1]:
            tokens = max(sum(lengths[i] for i in part) for part in several)
            examples = self.examples and max(map(len, several)) // 2
            return replace(self, examples=examples, tokens=tokens // 2)
        recomputing = replace(self, recompute=True, recompute_layers=None)
        return None if recomputing == self else recomputing

    def describe(self) -> str:
        size = f"{self.examples} examples" if self.examples else f"{self.tokens:,} tokens"
        text = f"micro-batches of up to {size}"
        if self.recompute:
            text += ", with recomputation"
        if self.recompute_layers:
            text += f" of {self.recompute_layers} layers"
        return text


class Workload:
    """The lengths of the examples that each process will take in each step."""

    def __init__(
        self,
        options: FinetuneOptions,
        group: ProcessGroup,
        steps: int,
        train: NDArray[np.int64],
        held_out: NDArray[np.int64],
        sample_tokens: int,
    ) -> None:
        size = options.batch_size
        batches = itertools.islice(
            shuffled_batches(len(train), size, options.seed), min(steps, _STEPS_READ)
        )

        def shared(lengths: NDArray[np.int64]) -> list[list[int]]:
            return [
                lengths[share].tolist() for share in shares(lengths.tolist(), group.size) if share
            ]

        self.group, divided = group, [shared(train[batch]) for batch in batches]
        self._shares = [share for step in divided for share in step]
        self.steps = [max(step, key=sum) for step in divided]  # the largest share sets the pace
        self._unread = np.sort(train)[::-1][:size] if steps > _STEPS_READ else None
        self._held_out = [
            share
            for at in range(0, len(held_out), size)
            for share in shared(held_out[at : at + size])
        ]
        self.lengths = np.concatenate([train, held_out])
        self.sample_tokens = sample_tokens  # of the answers before and after, with their prompts

    def sizes(self, batching: MicroBatching) -> list[int]:
        """The tokens in each micro-batch of `steps`."""
        return _sizes(batching, self.steps)

    def largest(self, batching: MicroBatching) -> tuple[int, int]:
        """The most tokens in a micro-batch of training, and in one of evaluation."""
        tokens = max(_sizes(batching, self._shares))
        if (longest := self._unread) is not None:
            tokens = int(longest[: batching.examples].sum())
            if not batching.examples:
                tokens = max(int(longest[0]), min(tokens, batching.tokens))
        return tokens, max(_sizes(batching, self._held_out), default=0)


def _sizes(batching: MicroBatching, steps: list[list[int]]) -> list[int]:
    return [sum(step[i] for i in part) for step in steps for part in batching.split(step)]
