"""The fastest split of the layers over a pipeline's stages, by dynamic programming."""

import math
from bisect import bisect_left
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

from snugfit.planning.stages import Pipeline

_SLACKS = (1.02, 1.1, 1.5, math.inf)


class LayerSplit(NamedTuple):
    seconds: float
    counts: tuple[int, ...]


class _Prefix(NamedTuple):
    """The first stages of a split. Step time rises with each of the three figures."""

    total: float
    slowest: float
    closing: float
    counts: tuple[int, ...]


def fastest_split(
    pipeline: Pipeline, capacity: float, below: float = math.inf
) -> LayerSplit | None:
    """The exact best among splits that fit `capacity` bytes and take less than `below` seconds.

    A limit on the time leaves each stage few choices, so tight limits are tried first. Whatever
    is found under a limit is the best of all.
    """
    measure = cache(pipeline.measure)
    if not _ends(pipeline, lambda *stage: measure(*stage)[2] <= capacity):
        return None
    floor = pipeline.step_seconds(*pipeline.floors)
    for slack in _SLACKS:
        found = _under(pipeline, measure, capacity, min(floor * slack, below))
        if found or floor * slack >= below:
            return found
    return None


def _under(
    pipeline: Pipeline,
    measure: Callable[[int, int, int], tuple[float, float, float]],
    capacity: float,
    limit: float,
) -> LayerSplit | None:
    total, slowest, closing = pipeline.floors

    def allowed(index: int, start: int, end: int) -> bool:
        busy, closes, held = measure(index, start, end)
        at_best = pipeline.step_seconds(total, max(busy, slowest), max(closes, closing))
        return held <= capacity and at_best < limit

    reached = {0: [_Prefix(0.0, 0.0, 0.0, ())]}
    ends = _ends(pipeline, allowed)
    for index, possible in enumerate(ends):
        following: dict[int, list[_Prefix]] = {}
        for start, prefixes in reached.items():
            for end in range(max(possible.start, start + pipeline.choice.vpp), possible.stop):
                if not allowed(index, start, end):
                    break
                busy, closes, _ = measure(index, start, end)
                following.setdefault(end, []).extend(
                    _Prefix(
                        # Rounded, so that the order of a sum does not make equal splits differ.
                        round(each.total + busy, 12),
                        max(each.slowest, busy, slowest),
                        max(each.closing, closes, closing),
                        (*each.counts, end - start),
                    )
                    for each in prefixes
                )
        reached = {end: _unbeaten(prefixes) for end, prefixes in following.items()}
    splits = (
        LayerSplit(pipeline.step_seconds(*each[:3]), each.counts)
        for each in reached.get(pipeline.layers, ())
    )
    return min((split for split in splits if split.seconds < limit), default=None)


def _ends(pipeline: Pipeline, allowed: Callable[[int, int, int], bool]) -> list[range]:
    """Where each stage could end, or nothing if no split is allowed.

    Whatever is allowed stays so with fewer layers. Filling stages greedily from the front thus
    bounds the ends from above, and from the back bounds them from below.
    """
    layers, pp, fewest = pipeline.layers, pipeline.choice.pp, pipeline.choice.vpp

    def longest(index: int, edge: int, direction: int, most: int) -> int:
        def refused(count: int) -> bool:
            start, end = sorted((edge, edge + direction * count))
            return not allowed(index, start, end)

        if not refused(most):
            return most
        return bisect_left(range(1, most), True, key=refused)

    highest, edge = [], 0
    for index in range(pp):
        edge += longest(index, edge, 1, layers - (pp - 1 - index) * fewest - edge)
        highest.append(edge)
    if edge < layers:
        return []
    lowest = [layers]
    for index in range(pp - 1, 0, -1):
        edge -= longest(index, edge, -1, edge - index * fewest)
        lowest.append(edge)
    return [range(low, high + 1) for low, high in zip(reversed(lowest), highest, strict=True)]


def _unbeaten(prefixes: list[_Prefix]) -> list[_Prefix]:
    """Of equals, the most even is kept."""
    kept: list[_Prefix] = []
    for each in sorted(prefixes, key=lambda each: (each[:3], sum(n * n for n in each.counts))):
        if not any(o.slowest <= each.slowest and o.closing <= each.closing for o in kept):
            kept.append(each)
    return kept
