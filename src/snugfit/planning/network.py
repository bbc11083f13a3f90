"""How long a collective takes: from the links' rates, or from a profile's measurements."""

import math
from bisect import bisect
from collections.abc import Sequence
from typing import NamedTuple

from snugfit.checkpoints.profile import Collective, Operation
from snugfit.planning.cluster import Cluster

# Traffic between so many nodes already crosses a network's top tier of switches.
_MOST_CROWDED_NODES = 32


class Group(NamedTuple):
    """`size` ranks that lie `stride` apart."""

    size: int
    stride: int


class Network:
    def __init__(self, cluster: Cluster, measured: Sequence[Collective] = ()) -> None:
        self._cluster = cluster
        self._measured: dict[Operation, dict[int, list[tuple[int, float]]]] = {}
        for each in sorted(measured, key=lambda each: each.bytes):
            by_size = self._measured.setdefault(each.operation, {})
            by_size.setdefault(each.processes, []).append((each.bytes, each.seconds))

    def seconds(self, operation: Operation, size: float, group: Group) -> float:
        """`size` is the bytes of the whole tensor, as one rank holds it before or after."""
        if group.size == 1 or not size:
            return 0.0
        calculated = self._calculated(operation, size, group)
        if operation not in self._measured:
            return calculated
        # The measured group of the nearest size, scaled as the links' rates would have it.
        by_size = self._measured[operation]
        ranks = min(by_size, key=lambda ranks: abs(math.log(ranks / group.size)))
        scale = calculated / self._calculated(operation, size, Group(ranks, 1))
        return scale * _interpolated(by_size[ranks], size)

    def _calculated(self, operation: Operation, size: float, group: Group) -> float:
        cluster, efficiency, ranks = self._cluster, self._cluster.efficiency, group.size
        link = cluster.device.link * efficiency.links
        span = min(max(cluster.devices / cluster.per_node, 2), _MOST_CROWDED_NODES)
        crowding = (span / 2) ** efficiency.congestion
        network = cluster.device.network * efficiency.links / crowding
        local = min(max(cluster.per_node // group.stride, 1), ranks)  # members on one node
        nodes = math.ceil(ranks / local)
        wait = efficiency.startup + (nodes - 1) * efficiency.latency
        if operation == "send":
            return wait + size / (link if nodes == 1 else network)
        if operation == "all_to_all":
            near, far = size * (local - 1) / ranks, size * (ranks - local) / ranks
            return wait + max(near / link, far / network)
        # Within each node, and then between nodes through the cards of all its members.
        ring = size * (1 - 1 / local) / link + size / local * (1 - 1 / nodes) / network
        if operation == "all_reduce":  # which can also go by a tree
            return efficiency.startup + 2 * (ring + math.log2(nodes) * efficiency.latency)
        return wait + ring


def _interpolated(points: list[tuple[int, float]], size: float) -> float:
    after = bisect(points, size, key=lambda point: point[0])
    if after == 0:
        return points[0][1]
    if after == len(points):
        return points[-1][1] * size / points[-1][0]
    (low, quick), (high, slow) = points[after - 1 : after + 1]
    return quick + (slow - quick) * (size - low) / (high - low)
