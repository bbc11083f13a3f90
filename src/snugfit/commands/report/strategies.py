"""`plan --report`: the stages' memory and the pipeline's timeline, in one file with no script."""

import dataclasses
import math
from typing import Any, NamedTuple

from snugfit.commands.report.page import render
from snugfit.hardware import format_size
from snugfit.planning.schedule import simulate
from snugfit.planning.strategy import Strategy

_MOST_EVENTS, _MOST_MICRO_BATCHES = 17_000, 32


class Box(NamedTuple):
    """In percent of its row."""

    left: float
    width: float
    kind: str
    label: str
    title: str


def render_plan(plan: Any, best: Strategy) -> str:
    needs = [stage.peak_memory_bytes + stage.reserve_bytes for stage in best.stages]
    widest = max(*needs, plan.usable_memory_bytes)
    room = max(_MOST_EVENTS // (2 * best.pp * best.vpp), 1)
    drawn = min(math.ceil(best.micro_batches), max(_MOST_MICRO_BATCHES, 2 * best.pp), room)
    if best.vpp > 1 and drawn > best.pp:  # interleaving takes whole rounds
        drawn -= drawn % best.pp
    timeline, seconds = _timeline(best, drawn)
    return render(
        "plan.html",
        plan=plan,
        best=best,
        memory=_memory(best, widest),
        limit=100 * plan.usable_memory_bytes / widest,
        timeline=timeline,
        drawn=drawn,
        seconds=seconds,
    )


def _memory(strategy: Strategy, widest: int) -> list[list[Box]]:
    rows = []
    for stage in strategy.stages:
        row, left = [], 0.0
        sizes = dataclasses.asdict(stage.memory) | {"reserve": stage.reserve_bytes}
        for kind, size in sizes.items():
            row.append(Box(left, 100 * size / widest, kind, "", f"{kind}: {format_size(size)}"))
            left += row[-1].width
        rows.append(row)
    return rows


def _timeline(strategy: Strategy, micro_batches: int) -> tuple[list[list[Box]], float]:
    chunks = []
    for place, layers in enumerate(strategy.layers_per_chunk):
        stage = strategy.stages[place % strategy.pp]
        share = layers / stage.layers
        chunks.append((stage.forward_seconds * share, stage.backward_seconds * share))
    events = simulate(chunks, strategy.pp, micro_batches)
    end = max(event.end for event in events)
    rows: list[list[Box]] = [[] for _ in strategy.stages]
    for event in events:
        way, number = "backward" if event.backward else "forward", event.micro_batch + 1
        left, width = 100 * event.start / end, 100 * (event.end - event.start) / end
        title = f"{way} of micro-batch {number}"
        if strategy.vpp > 1:
            title += f", chunk {event.chunk + 1}"
        kind = f"{way} odd" if event.chunk % 2 else way
        label = str(number) if width > 1.5 else ""
        rows[event.stage].append(Box(left, width, kind, label, title))
    return rows, end
