"""Calibrating layers whose model we do not know, by hooks that watch them as it runs."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.errors import SnugfitError
from snugfit.ops.formats.grouped import Grouped, pack
from snugfit.options.scheme import Scheme
from snugfit.progress import log
from snugfit.quantization.gptq import Curvature, compensate, kept_together
from snugfit.quantization.moments import Moments
from snugfit.quantization.rounding import round_to_nearest
from snugfit.quantization.sensitivity import Costs, Sensitivity

_MOMENT_BYTES = 1 << 30  # layers are watched together until their Hessians take this


def matrix_of(layer: Any) -> Tensor:
    """`[outputs, inputs]`. Transformers' `Conv1D` holds the transpose."""
    return layer.weight.detach().T if hasattr(layer, "nf") else layer.weight.detach()


def calibrated(
    layers: Mapping[str, nn.Module],
    schemes: Mapping[str, Scheme],
    run: Callable[[Any], object],
    batches: Sequence[Any],
) -> Iterator[tuple[str, Grouped]]:
    """`run(batch)` must call the layers. Put each result in place, and later ones allow for it."""
    for names in _rounds({name: layers[name] for name in schemes}):
        seen = {name: _watcher(Moments, layers[name]) for name in names}

        def take(moments: Moments, _layer: nn.Module, given: Any, named: Any) -> None:
            moments.add(_input_rows(given, named))

        with ExitStack() as hooks, torch.no_grad():
            for name, moments in seen.items():
                hook = partial(take, moments)
                hooks.enter_context(layers[name].register_forward_pre_hook(hook, with_kwargs=True))
            for batch in batches:
                run(batch)
        for name in names:
            moments, weight, scheme = seen.pop(name), matrix_of(layers[name]), schemes[name]
            if moments.rows:
                curvature = Curvature.of(moments.inputs(), kept_together(scheme), moments.rows)
                yield name, pack(compensate(weight, scheme, curvature))
            else:
                log.warning("The data never reached %s, which is rounded to nearest.", name)
                yield name, round_to_nearest(weight, scheme)


def watched_costs(
    layers: Mapping[str, nn.Module],
    choices: Mapping[str, Sequence[Scheme]],
    loss: Callable[[Any], Tensor],
    batches: Sequence[Any],
    compensated: bool,
) -> Costs:
    """`loss(batch)` is a sum whose gradient has the curvature of what is to be kept small."""
    costs: Costs = {}
    for names in _rounds({name: layers[name] for name in choices}):
        seen = {name: _watcher(Sensitivity, layers[name]) for name in names}
        calls: list[tuple[Sensitivity, Tensor, Tensor]] = []

        def take(
            into: Sensitivity, calls: list[Any], _layer: nn.Module, given: Any, named: Any, y: Any
        ) -> Tensor:
            # Copies, since the model may go on to change either in place.
            y = y if y.requires_grad else y.detach().requires_grad_()
            calls.append((into, _input_rows(given, named).clone(), y))
            return y.clone()

        with ExitStack() as hooks, torch.enable_grad():
            for name, into in seen.items():
                hook = partial(take, into, calls)
                hooks.enter_context(layers[name].register_forward_hook(hook, with_kwargs=True))
            for batch in batches:
                total = loss(batch)
                if calls and total.requires_grad:
                    outputs = [y for *_, y in calls]
                    gradients = torch.autograd.grad(total, outputs, allow_unused=True)
                    for (into, x, y), dy in zip(calls, gradients, strict=True):
                        if dy is not None:
                            into.observe(x, dy.reshape(-1, y.shape[-1]))
                calls.clear()
        for name, into in seen.items():
            [costs[name]] = into.costs([matrix_of(layers[name])], [choices[name]], compensated)
    return _with_guesses(costs, {name: matrix_of(layers[name]).numel() for name in costs})


def _with_guesses(costs: Costs, sizes: Mapping[str, int]) -> Costs:
    """A layer that no gradient reached counts as a typical one, or it would get the fewest bits."""
    unseen = [name for name, own in costs.items() if not any(own.values())]
    if not unseen:
        return costs
    if len(unseen) == len(costs):
        raise SnugfitError(
            "No gradient flows from the output to the linear layers, so their sensitivity cannot "
            "be measured; quantize to one type rather than to a size."
        )
    log.warning(
        f"The output does not depend on {len(unseen)} layers, such as {unseen[0]}, for this data; "
        "they are given the bits of a typical layer."
    )
    # Each further bit leaves a quarter of the squared error.
    typical = statistics.median(
        cost * 4**scheme.bits / sizes[name]
        for name, own in costs.items()
        if name not in unseen
        for scheme, cost in own.items()
    )
    return costs | {
        name: {scheme: typical * sizes[name] / 4**scheme.bits for scheme in costs[name]}
        for name in unseen
    }


def _input_rows(given: Sequence[Tensor], named: Mapping[str, Tensor]) -> Tensor:
    x, *_ = *given, *named.values()
    if x.is_nested:  # as `nn.TransformerEncoder` makes of a padded batch
        x = torch.cat(x.unbind())
    return x.detach().reshape(-1, x.shape[-1])


def _watcher(kind: Any, layer: nn.Module) -> Any:
    weight = matrix_of(layer)
    return kind(weight.shape[1], weight.device)


def _rounds(layers: Mapping[str, nn.Module]) -> Iterable[list[str]]:
    rounds: list[list[str]] = []
    room = 0
    for name, layer in layers.items():
        size = 4 * matrix_of(layer).shape[1] ** 2
        if size > room:
            rounds.append([])
            room = _MOMENT_BYTES
        rounds[-1].append(name)
        room -= size
    return rounds
