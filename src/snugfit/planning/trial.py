"""One block on one input: its times and its memory."""

import time
from collections.abc import Callable
from statistics import median, quantiles
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from snugfit.blocks.adapter import Block, Values
from snugfit.training.adamw import AdamW

Result = TypeVar("Result")

_ENOUGH_SECONDS = 5.0  # past this, a slow block is not repeated more than twice
_CACHE_BYTES = 64 << 20
_MOST_ROUNDS = 8  # times as many as were asked for
_OPTIMIZED_VALUES = 1 << 23  # the optimizer's time is proportional, so this many values suffice


class Trial:
    def __init__(self, model: nn.Module, block: Block, inputs: Values, device: torch.device):
        self._model, self._block, self._inputs, self._device = model, block, inputs, device
        self._parameters = list(block.parameters(model).values())
        self._trained = [each for each in self._parameters if each.requires_grad]
        self._seeds: list[Tensor] = []
        # In a model, the other blocks push this one's weights and gradients out of the cache.
        # Frozen weights are read too slowly for that to matter.
        sweeps = device.type == "cpu" and len(self._trained) == len(self._parameters)
        sweeps = sweeps and sum(each.nbytes for each in self._trained) > _CACHE_BYTES // 64
        self._ballast = torch.zeros(_CACHE_BYTES if sweeps else 0, dtype=torch.uint8)

    def memory(self, limit: float) -> Values:
        """Raises MemoryError if the block needs more than `limit` bytes besides its weights."""
        from snugfit.planning.tracking import LiveBytes  # which takes a second to start

        weights, saved = {each.untyped_storage().data_ptr() for each in self._parameters}, {}

        def note(tensor: Tensor) -> Tensor:
            storage = tensor.untyped_storage()
            if storage.data_ptr() not in weights:
                saved[storage.data_ptr()] = storage.nbytes()
            return tensor

        given = [value for value in self._inputs.values() if isinstance(value, Tensor)]
        for parameter in self._trained:  # as in every micro-batch after the first
            parameter.grad = torch.zeros_like(parameter)
        sums = [each.grad for each in self._trained if each.grad is not None]
        with LiveBytes([*self._parameters, *sums, *given], limit) as live:
            with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
                outputs = self.forward()
            self._backward(outputs)
        kept = sum(saved.values())
        made = kept - sum(saved.get(each.untyped_storage().data_ptr(), 0) for each in given)
        return {"saved_bytes": kept, "transient_bytes": max(live.peak - made, 0)}

    def times(self, repeats: int, least_seconds: float) -> Values:
        """Medians, after a warm-up. A quick block goes on until `least_seconds` are spent."""
        self._rounds(1, least_seconds / 3)
        rounds = self._rounds(repeats, least_seconds)
        for parameter in self._trained:
            parameter.grad = None
        low, middle, high = quantiles([f + b for f, b, _ in rounds], n=4, method="inclusive")
        names = "forward_seconds", "backward_seconds", "recompute_seconds"
        return dict(zip(names, map(median, zip(*rounds, strict=True)), strict=True)) | {
            "optimizer_seconds": self._optimizer_seconds(),
            "spread": (high - low) / middle,
        }

    def _rounds(self, count: int, least_seconds: float) -> list[tuple[float, float, float]]:
        rounds: list[tuple[float, float, float]] = []
        spent = 0.0
        while len(rounds) < count or (spent < least_seconds and len(rounds) < _MOST_ROUNDS * count):
            with torch.no_grad():
                again = self._timed(self.forward)[1]
            outputs, forward = self._timed(self.forward)
            rounds.append((forward, self._timed(self._backward, outputs)[1], again))
            del outputs
            spent += sum(rounds[-1])
            if len(rounds) >= 2 and spent > _ENOUGH_SECONDS:
                break
        return rounds

    def forward(self) -> Values:
        """In the middle of a model, the hidden state always needs its gradient."""
        inputs = dict(self._inputs)
        for name, source in self._block.inputs.items():
            if source.endswith(".hidden"):
                inputs[name] = inputs[name].detach().requires_grad_()
        return self._block(self._model, inputs)

    def _backward(self, outputs: Values) -> None:
        ends = [each for each in outputs.values() if getattr(each, "requires_grad", False)]
        self._seeds = self._seeds or [torch.randn_like(each) for each in ends]
        if ends:
            torch.autograd.backward(ends, self._seeds)

    def _optimizer_seconds(self) -> float:
        """As training steps: the gradients' norm, their scaling, and AdamW."""
        if not self._trained:
            return 0.0
        most = _OPTIMIZED_VALUES // len(self._trained)
        weights = {
            str(index): each.detach().flatten()[:most].to(torch.float32, copy=True)
            for index, each in enumerate(self._trained)
        }
        gradients = {name: weight.clone() for name, weight in weights.items()}
        optimizer, listed = AdamW(weights, 0.01), list(gradients.values())
        one = listed[0].new_ones(())

        def step() -> None:
            torch._foreach_norm(listed)
            optimizer.step(gradients, one, one < 0, 1e-6)

        share = sum(map(len, listed)) / sum(each.numel() for each in self._trained)
        return median(self._timed(step)[1] for _ in range(3)) / share

    def _timed(self, work: Callable[..., Result], *arguments: Any) -> tuple[Result, float]:
        synchronize = torch.get_device_module(self._device).synchronize
        self._ballast.add_(1)
        synchronize()
        started = time.perf_counter()
        result = work(*arguments)
        synchronize()
        return result, time.perf_counter() - started
