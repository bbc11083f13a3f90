"""The order in which a pipeline runs its micro-batches: one forward, one backward, as Megatron."""

from collections.abc import Sequence
from typing import NamedTuple


class Event(NamedTuple):
    stage: int
    chunk: int  # of this stage
    micro_batch: int
    backward: bool
    start: float
    end: float


def warm_up(stage: int, pp: int, vpp: int) -> int:
    """Forwards of a chunk that a stage runs before it starts to alternate."""
    behind = pp - stage - 1
    return behind if vpp == 1 else 2 * behind + (vpp - 1) * pp


def simulate(seconds: Sequence[tuple[float, float]], pp: int, micro_batches: int) -> list[Event]:
    """`seconds` has each chunk's forward and backward, in the model's order."""
    vpp, last = len(seconds) // pp, len(seconds) - 1
    queues = [_order(stage, pp, vpp, micro_batches)[::-1] for stage in range(pp)]
    done: dict[tuple[int, int, bool], float] = {}
    events: list[Event] = []
    clocks = [0.0] * pp
    while any(queues):
        before = len(events)
        for stage, queue in enumerate(queues):
            while queue:
                chunk, number, backward = queue[-1]
                place = chunk * pp + stage
                needs = (place - 1, number, False)
                if backward:
                    needs = (place + 1, number, True) if place < last else (place, number, False)
                if needs[0] >= 0 and needs not in done:
                    break
                start = max(clocks[stage], done.get(needs, 0.0))
                clocks[stage] = done[place, number, backward] = start + seconds[place][backward]
                events.append(Event(stage, *queue.pop(), start, clocks[stage]))
        assert len(events) > before, "the schedule is stuck"
    return events


def _order(stage: int, pp: int, vpp: int, micro_batches: int) -> list[tuple[int, int, bool]]:
    """Micro-batches go through each chunk in rounds of `pp`."""
    forwards = [
        (chunk, number)
        for first in range(0, micro_batches, pp)
        for chunk in range(vpp)
        for number in range(first, min(first + pp, micro_batches))
    ]
    ahead = min(warm_up(stage, pp, vpp), len(forwards))
    order = [(chunk, number, False) for chunk, number in forwards[:ahead]]
    for turn, (chunk, number) in enumerate(forwards):
        order += [(*each, False) for each in forwards[ahead + turn : ahead + turn + 1]]
        order.append((vpp - 1 - chunk, number, True))
    return order
