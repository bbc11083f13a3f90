"""How many tokens go through the model at once, and what is recomputed."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from snugfit.options.finetune import FinetuneOptions
from snugfit.training.batches import passes_by_examples, passes_by_tokens, shares, shuffled_batches
from snugfit.training.distributed.process_group import ProcessGroup

_STEPS_READ = 200  # a longer run is taken to meet its worst possible pass


@dataclass(frozen=True)
class Passes:
    micro_batch: int | None  # examples in a pass; without it, `pass_tokens` is the limit
    pass_tokens: int
    recompute: bool
    recompute_layers: int | None = None  # with `recompute`: the first so many, or else all

    def split(self, lengths: Sequence[int]) -> list[list[int]]:
        if self.micro_batch:
            return passes_by_examples(len(lengths), self.micro_batch)
        return passes_by_tokens(lengths, self.pass_tokens)

    def recomputed(self, layers: int) -> int:
        return self.recompute * (self.recompute_layers or layers)

    def leaner(self, lengths: Sequence[int]) -> "Passes | None":
        """Half the size for a step of these examples, or at the least size, all recomputed."""
        if several := [part for part in self.split(lengths) if len(part) > 1]:
            tokens = max(sum(lengths[i] for i in part) for part in several)
            examples = self.micro_batch and max(map(len, several)) // 2
            return replace(self, micro_batch=examples, pass_tokens=tokens // 2)
        recomputing = replace(self, recompute=True, recompute_layers=None)
        return None if recomputing == self else recomputing

    def describe(self) -> str:
        size = (
            f"{self.micro_batch} examples" if self.micro_batch else f"{self.pass_tokens:,} tokens"
        )
        some = f" of {self.recompute_layers} layers" * bool(self.recompute_layers)
        return f"passes of up to {size}" + f", with recomputation{some}" * self.recompute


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
        self.steps = [max(step, key=sum) for step in divided]  # the shares that the others wait for
        self._unread = np.sort(train)[::-1][:size] if steps > _STEPS_READ else None
        self._held_out = [
            share
            for at in range(0, len(held_out), size)
            for share in shared(held_out[at : at + size])
        ]
        self.lengths = np.concatenate([train, held_out])
        self.sample_tokens = sample_tokens  # of the answers before and after, with their prompts

    def sizes(self, passes: Passes) -> list[int]:
        """The tokens in each pass of `steps`."""
        return _sizes(passes, self.steps)

    def largest(self, passes: Passes) -> tuple[int, int]:
        """The most tokens in a pass of training, and in one of evaluation."""
        tokens = max(_sizes(passes, self._shares))
        if (longest := self._unread) is not None:
            tokens = int(longest[: passes.micro_batch].sum())
            if not passes.micro_batch:
                tokens = max(int(longest[0]), min(tokens, passes.pass_tokens))
        return tokens, max(_sizes(passes, self._held_out), default=0)


def _sizes(passes: Passes, steps: list[list[int]]) -> list[int]:
    return [sum(step[i] for i in part) for step in steps for part in passes.split(step)]
