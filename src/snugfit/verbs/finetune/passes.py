"""How many tokens go through the model at once, chosen to fit the memory."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit import hardware
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size
from snugfit.model import MemoryEstimate
from snugfit.options.finetune import FinetuneOptions
from snugfit.progress import log
from snugfit.training.batches import passes_by_examples, passes_by_tokens

# Longer passes gain a CPU no speed. Much shorter ones cost it more than recomputation does.
_CPU_TOKENS = 1024
_ACCELERATOR_TOKENS = 8192
_FEWEST_EFFICIENT_TOKENS = 256


@dataclass(frozen=True)
class Passes:
    micro_batch: int | None  # examples in a pass; without it, `pass_tokens` is the limit
    pass_tokens: int
    recompute: bool

    def split(self, lengths: Sequence[int]) -> list[list[int]]:
        if self.micro_batch:
            return passes_by_examples(len(lengths), self.micro_batch)
        return passes_by_tokens(lengths, self.pass_tokens)

    def describe(self) -> str:
        size = (
            f"{self.micro_batch} examples" if self.micro_batch else f"{self.pass_tokens:,} tokens"
        )
        return f"passes of up to {size}" + ", with recomputation" * self.recompute


def choose_passes(
    options: FinetuneOptions,
    estimate: MemoryEstimate,
    lengths: NDArray[np.int64],
    device: torch.device,
    recorded: Passes | None,
) -> tuple[Passes, int]:
    """The fastest passes that fit, or those of the run being resumed, and their peak in bytes."""
    held, free = _memory(device)
    longest = np.sort(lengths)[::-1][: options.batch_size]

    def peak(passes: Passes) -> int:
        tokens = longest[: passes.micro_batch].sum()
        if not passes.micro_batch:
            tokens = max(longest[0], min(tokens, passes.pass_tokens))
        return held + estimate.peak_bytes(int(tokens), passes.recompute)

    if recorded:
        return recorded, peak(recorded)
    budget = held + free if options.memory_bytes is None else options.memory_bytes
    candidates = _candidates(options, _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS)
    for passes in candidates:
        if peak(passes) <= budget:
            return passes, peak(passes)
    leanest = min(candidates, key=peak)
    problem = _shortfall(options, peak(leanest), budget)
    if not options.dry_run:
        raise SnugfitError(problem)
    log.warning("%s", problem)
    return leanest, peak(leanest)


def _candidates(options: FinetuneOptions, most_tokens: int) -> list[Passes]:
    """Fastest first."""
    sizes = [most_tokens >> halvings for halvings in range(most_tokens.bit_length())]
    recomputing = [False, True] if options.recompute is None else [options.recompute]
    every = [Passes(options.micro_batch, size, again) for again in recomputing for size in sizes]
    return sorted(every, key=lambda passes: passes.pass_tokens < _FEWEST_EFFICIENT_TOKENS)


def _memory(device: torch.device) -> tuple[int, int]:
    """Bytes of the device's memory that this process holds already, and that are free."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[0]
    return hardware.resident_memory(), hardware.free_memory()


def _shortfall(options: FinetuneOptions, needed: int, budget: int) -> str:
    remedies = {
        "a smaller --micro-batch": (options.micro_batch or 1) > 1,
        "--recompute": options.recompute is False,
        "--method qlora": options.method != "qlora",
        "a lower --max-length": True,
        "a smaller model": True,
        "--memory with a higher figure to go ahead anyway": options.memory is None,
    }
    limit = "only {} is free" if options.memory is None else "--memory allows {}"
    *first, last = (remedy for remedy, applies in remedies.items() if applies)
    return (
        f"This run needs about {format_size(needed)} of memory, and "
        f"{limit.format(format_size(budget))}; try {', '.join(first)} or {last}."
    )
