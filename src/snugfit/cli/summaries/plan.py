"""What `plan` prints."""

import dataclasses
import shlex
from collections.abc import Iterator
from itertools import groupby

from snugfit.cli.summaries import table
from snugfit.cli.terminal import one_line
from snugfit.hardware import format_size
from snugfit.options.method import describe_method
from snugfit.planning.stages import Stage
from snugfit.planning.strategy import Strategy
from snugfit.verbs.plan import PlanResult

_SIZES = ("tp", "pp", "vpp", "dp", "cp", "ep", "zero")
_FIGURES = ("step", "tokens/s", "utilization", "memory", "compute", "communication", "bubble")
_MEMORY = ("weights", "gradients", "optimizer", "activations", "transient", "peak", "reserve")


def summary(result: PlanResult) -> Iterator[str]:
    best, source = result.strategies[0], "a profile" if result.profiled else "the analytic model"
    method = describe_method(result.method, result.base_bits)
    yield one_line(
        f"{result.model}: {result.parameters:,} parameters, {method} in {result.precision}, "
        f"{result.batch_size:,} x {result.max_length:,} tokens a step"
    )
    yield one_line(
        f"{result.devices:,} x {result.device}, with {format_size(result.usable_memory_bytes)} "
        f"usable each; predicted from {source}"
    )
    yield "\nNothing fits. These come closest:" if not best.fits else ""
    titles = *_SIZES, "sp", "micro-batch", "recompute", *_FIGURES
    yield from table([titles, *map(_row, result.strategies)])
    yield "\nGiB on each device, for the first:"
    yield from table([("stage", "layers", "recomputed", *_MEMORY), *_stage_rows(best.stages)])
    if result.remedies:
        yield "\nAny one of these would make it fit:"
        yield from (f"  {remedy}" for remedy in result.remedies)
        return
    if result.command:
        yield f"\n{one_line(result.command)}"
    if result.megatron_arguments:
        yield f"\nMegatron-LM arguments:\n{one_line(shlex.join(result.megatron_arguments))}"
    yield from (f"\n{one_line(note)}" for note in result.notes)


def _row(strategy: Strategy) -> list[str]:
    seconds, layers = strategy.step_seconds, strategy.recompute_layers
    shares = strategy.compute_seconds, strategy.communication_seconds, strategy.bubble_seconds
    return [
        *(str(getattr(strategy, name)) for name in _SIZES),
        "yes" if strategy.sequence_parallel else "no",
        str(strategy.micro_batch),
        f"{layers} layer{'s' * (layers > 1)}" if layers else strategy.recompute,
        f"{seconds:,.0f} s" if seconds >= 100 else f"{seconds:.3g} s",
        f"{strategy.tokens_per_second:,.{0 if strategy.tokens_per_second >= 10 else 1}f}",
        f"{strategy.utilization:.0%}",
        format_size(strategy.peak_memory_bytes),
        *(f"{share / seconds:.0%}" for share in shares),
    ]


def _stage_rows(stages: list[Stage]) -> Iterator[list[str]]:
    """Of neighbours with as many layers, the first holds the most, and stands for them all."""
    last = len(stages) - 1
    runs = groupby(enumerate(stages), lambda pair: (pair[1].layers, pair[0] in (0, last) and pair))
    for _, run in runs:
        (first, stage), *others = run
        sizes = *dataclasses.astuple(stage.memory), stage.peak_memory_bytes, stage.reserve_bytes
        name = f"{first}-{others[-1][0]}" if others else str(first)
        counts = str(stage.layers), str(stage.recomputed_layers)
        yield [name, *counts, *(f"{size / 2**30:,.2f}" for size in sizes)]
