"""How many tokens go through the model at once, and what is recomputed, to fit the memory."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from snugfit import hardware
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size
from snugfit.model import MemoryEstimate
from snugfit.options.finetune import FinetuneOptions
from snugfit.parallel.team import Team
from snugfit.progress import log
from snugfit.training.batches import passes_by_examples, passes_by_tokens, shares, shuffled_batches

_CPU_TOKENS = 1024  # longer passes gain a CPU no speed
_ACCELERATOR_TOKENS = 8192
# The choice weighs these two. They are not measured at the start, so that it is repeatable.
_PASS_COST = 72  # in tokens: reading every weight, and Python's share
_RECOMPUTE_COST = 0.35  # of a step, for all layers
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
        team: Team,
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
                lengths[share].tolist() for share in shares(lengths.tolist(), team.size) if share
            ]

        self.team, divided = team, [shared(train[batch]) for batch in batches]
        self._shares = [share for step in divided for share in step]
        self.steps = [max(step, key=sum) for step in divided]  # the shares that the others wait for
        self._unread = np.sort(train)[::-1][:size] if steps > _STEPS_READ else None
        self._held_out = [
            share
            for at in range(0, len(held_out), size)
            for share in shared(held_out[at : at + size])
        ]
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


def choose_passes(
    options: FinetuneOptions,
    estimate: MemoryEstimate,
    work: Workload,
    device: torch.device,
    recorded: Passes | None,
) -> tuple[Passes, int, bool]:
    """The fastest passes that fit, or a resumed run's; their peak; and whether they do fit."""
    held, free = _memory(device, work.team)
    largest = cache(lambda size, tokens: work.largest(Passes(size, tokens, False)))
    sizes = cache(lambda size, tokens: work.sizes(Passes(size, tokens, False)))
    # Answers are written while the buffers of training are still held.
    answering = work.sample_tokens * estimate.cache_bytes_per_token

    def peak(passes: Passes) -> int:
        tokens, evaluated = largest(passes.micro_batch, passes.pass_tokens)
        beyond = max(evaluated - tokens, 0) * estimate.working_bytes_per_token
        again = passes.recomputed(estimate.layers)
        return held + answering + beyond + estimate.peak_bytes(tokens, passes.recompute, again)

    def cost(passes: Passes) -> float:
        tokens = sizes(passes.micro_batch, passes.pass_tokens)
        share = passes.recomputed(estimate.layers) / estimate.layers
        return (sum(tokens) + _PASS_COST * len(tokens)) * (1 + _RECOMPUTE_COST * share)

    if recorded:
        return recorded, peak(recorded), True
    budget = held + free if options.memory_bytes is None else options.memory_bytes
    most = _CPU_TOKENS if device.type == "cpu" else _ACCELERATOR_TOKENS
    candidates = list(_candidates(options, most, estimate.layers))
    if fitting := [each for each in candidates if peak(each) * estimate.headroom <= budget]:
        fastest = min(fitting, key=cost)
        return fastest, peak(fastest), True
    leanest = min(candidates, key=peak)
    problem = _shortfall(options, work.team, int(peak(leanest) * estimate.headroom), budget)
    if not options.dry_run:
        raise SnugfitError(problem)
    log.warning("%s", problem)
    return leanest, peak(leanest), False


def _sizes(passes: Passes, steps: list[list[int]]) -> list[int]:
    return [sum(step[i] for i in part) for step in steps for part in passes.split(step)]


def _candidates(options: FinetuneOptions, most_tokens: int, layers: int) -> Iterator[Passes]:
    depths: Sequence[int] = range(layers + 1)
    if options.recompute_layers is not None:
        if options.recompute_layers > layers:
            raise SnugfitError(
                f"--recompute-layers must be at most {layers}, the layers of {options.model}."
            )
        depths = [options.recompute_layers]
    elif options.recompute is not None:
        depths = [layers * options.recompute]
    halvings = range(1 if options.micro_batch else most_tokens.bit_length())
    for depth, halving in itertools.product(depths, halvings):
        some = depth if 0 < depth < layers else None
        yield Passes(options.micro_batch, most_tokens >> halving, depth > 0, some)


def _memory(device: torch.device, team: Team) -> tuple[int, int]:
    """Bytes of the device's memory that this process holds already, and that it may yet take."""
    if device.type == "cuda":
        return torch.cuda.memory_reserved(device), torch.cuda.mem_get_info(device)[0]
    return hardware.resident_memory(), hardware.free_memory() // team.per_node


def _shortfall(options: FinetuneOptions, team: Team, needed: int, budget: int) -> str:
    remedies = {
        "a smaller --micro-batch": (options.micro_batch or 1) > 1,
        "--recompute": options.recompute is False or options.recompute_layers is not None,
        "--shard": team.size > 1 and not options.shard,
        "--method qlora": options.method != "qlora",
        "a lower --max-length": True,
        "a smaller model": True,
        "--memory with a higher figure to go ahead anyway": options.memory is None,
    }
    limit = "only {} is free" if options.memory is None else "--memory allows {}"
    *first, last = (remedy for remedy, applies in remedies.items() if applies)
    return (
        f"{'Each process' if team.size > 1 else 'This run'} needs about {format_size(needed)} "
        f"of memory, and "
        f"{limit.format(format_size(budget))}; try {', '.join(first)} or {last}."
    )
