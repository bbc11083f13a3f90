"""Mixed precision: a scheme for each layer, for the least total cost within a budget of bytes."""

import heapq
import math
from collections.abc import Callable, Hashable, Mapping
from typing import NamedTuple, TypeVar

from snugfit.errors import SnugfitError
from snugfit.options.scheme import Scheme
from snugfit.quantization.recipe import Choices, Shape, size_of

Choice = TypeVar("Choice", bound=Hashable)


class Offer(NamedTuple):
    nbytes: int
    cost: float


def choose_schemes(
    choices: Choices,
    shapes: Mapping[str, Shape],
    budget: float,
    measure: Callable[[dict[str, list[Scheme]]], Mapping[str, Mapping[Scheme, float]]],
    bundle_of: Callable[[str], str] = str,
) -> dict[str, Scheme]:
    """A scheme for each layer, except those that stay in 16 bits. `budget` is their total bytes.

    Layers of one bundle that have the same choices get the same scheme.
    """
    choices = settled(choices, shapes, budget)
    undecided = {name: list(filter(None, each)) for name, each in choices.items() if len(each) > 1}
    if not undecided:
        return {name: only for name, [only] in choices.items() if only}
    costs = measure(undecided)
    bundles: dict[Hashable, list[str]] = {}
    for name, own in choices.items():
        bundles.setdefault((bundle_of(name), *own), []).append(name)
    offers = {
        names[0]: {
            each: Offer(
                sum(size_of(each, shapes[name]) for name in names),
                sum(costs[name][each] for name in names if each and name in undecided),
            )
            for each in choices[names[0]]
        }
        for names in bundles.values()
    }
    chosen = allocate(offers, int(budget))
    schemes = {name: chosen[names[0]] for names in bundles.values() for name in names}
    return {name: each for name in choices if (each := schemes[name])}


def settled(choices: Choices, shapes: Mapping[str, Shape], budget: float) -> Choices:
    """Only each layer's best choice, if the budget covers them all."""
    best = sum(size_of(own[-1], shapes[name]) for name, own in choices.items())
    return {name: own[-1:] for name, own in choices.items()} if best <= budget else choices


def least_bytes(choices: Choices, shapes: Mapping[str, Shape]) -> int:
    return sum(
        min(size_of(each, shape) for each in choices[name]) for name, shape in shapes.items()
    )


def budget_for_bits(bits: float, choices: Choices, shapes: Mapping[str, Shape]) -> int:
    """The bytes of the layers in `shapes`, if they can be made that small."""
    weights, least = sum(map(math.prod, shapes.values())), least_bytes(choices, shapes)
    if (budget := int(bits * weights / 8)) < least:
        raise SnugfitError(
            f"{bits:g} bits a weight cannot be reached; with these options the least is "
            f"{math.ceil(800 * least / weights) / 100:g}."
        )
    return budget


def allocate(offers: Mapping[str, Mapping[Choice, Offer]], budget: int) -> dict[str, Choice]:
    """A choice for each layer. The budget must cover the smallest of each.

    Upgrades are taken greedily by their gain per byte. That is optimal, except for the last few,
    which no longer fit.
    """
    chosen = {name: min(each, key=each.__getitem__) for name, each in offers.items()}
    spare = budget - sum(offers[name][choice].nbytes for name, choice in chosen.items())
    queue: list[tuple[float, str, int]] = []

    def consider(name: str) -> None:
        now = offers[name][chosen[name]]
        upgrades = [
            ((offer.cost - now.cost) / (offer.nbytes - now.nbytes), name, index)
            for index, offer in enumerate(offers[name].values())
            if 0 < offer.nbytes - now.nbytes <= spare and offer.cost < now.cost
        ]
        if upgrades:
            heapq.heappush(queue, min(upgrades))

    for name in offers:
        consider(name)
    while queue:
        _, name, index = heapq.heappop(queue)
        choice, offer = list(offers[name].items())[index]
        if (extra := offer.nbytes - offers[name][chosen[name]].nbytes) <= spare:
            chosen[name], spare = choice, spare - extra
        consider(name)
    return chosen
