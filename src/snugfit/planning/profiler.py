"""Builds each distinct block of a model in turn, measures it, and lets it go."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.blocks.adapter import Adapter, Block, Setting, Values, from_batch
from snugfit.checkpoints.profile import Measurement
from snugfit.planning.trial import Trial
from snugfit.training.footprint import PACKED_BYTES

_PATTERN = 1_000_003  # random values, repeated: drawing billions would outlast the measuring
_LAYER_SECONDS = 0.5  # of timings, for a block whose error every layer repeats
_TOKENS = 32  # ids stay below this, so they suit any shard of any vocabulary

Skeleton = dict[str, nn.Parameter]  # a block's parameters, on the meta device


class Size(NamedTuple):
    micro_batch: int
    length: int
    trained_share: float = 1.0  # of the tokens, which carry loss


@dataclass(frozen=True)
class Profiler:
    adapter: Adapter
    folder: Path
    repeats: int
    memory: float  # bytes that a block may take
    layer_kinds: Sequence[Hashable] = ()  # tells apart layers that have the same weights' shapes
    times_only: bool = False

    def measure(self, setting: Setting, sizes: Sequence[Size]) -> Iterator[Measurement]:
        with self.adapter.context(setting), torch.random.fork_rng([]):
            model = self.adapter.build(self.folder, setting)
            blocks = self.adapter.blocks(model)
            skeletons = {block.name: block.parameters(model) for block in blocks}
            keys = [self._key(block, skeletons[block.name]) for block in blocks]
            known = [from_batch(self._batch(model, size, setting.device)) for size in sizes]
            given: dict[Hashable, list[Values]] = {}
            for block, key in zip(blocks, keys, strict=True):
                if key not in given:
                    twins = (each for each, other in zip(blocks, keys, strict=True) if other == key)
                    layers = [each.layer for each in twins if each.layer is not None]
                    bench = _BlockBench(self, model, block, skeletons[block.name], setting, layers)
                    found, given[key] = bench.run(sizes, known)
                    yield from found
                for values, outputs in zip(known, given[key], strict=True):
                    values |= block.give(outputs)

    def _key(self, block: Block, skeleton: Skeleton) -> Hashable:
        if block.layer is None:
            return block.name
        varies = block.kind in ("attention", "layer") and block.layer < len(self.layer_kinds)
        shapes = tuple(each.shape for each in skeleton.values())
        return block.kind, shapes, self.layer_kinds[block.layer] if varies else None

    def _batch(self, model: Any, size: Size, device: torch.device) -> Values:
        ids, targets = torch.randint(_TOKENS, (2, size.micro_batch, size.length), device=device)
        targets[:, max(round(size.length * size.trained_share), 1) :] = -100
        return self.adapter.batch(model, ids, targets)


@dataclass(frozen=True)
class _BlockBench:
    """One block, for as long as it has weights."""

    profiler: Profiler
    model: nn.Module
    block: Block
    skeleton: Skeleton
    setting: Setting
    layers: list[int]

    def run(
        self, sizes: Sequence[Size], known: list[Values]
    ) -> tuple[list[Measurement], list[Values]]:
        """At each size, the measurement and what later blocks get."""
        built = self._build()
        trained, frozen = self._weights() if built else self._calculated_weights()
        found, given = [], []
        for size, values in zip(sizes, known, strict=True):
            inputs = self.block.take(values)
            room = self.profiler.memory - 2 * trained - frozen
            figures, outputs = self._try(inputs, room) if built else ({}, None)
            given.append(outputs or self._stand_in(inputs, built))
            found.append(
                Measurement(
                    block=self.block.name,
                    kind=self.block.kind,
                    layers=self.layers,
                    micro_batch=size.micro_batch,
                    length=size.length,
                    tp=self.setting.tp,
                    precision=self.setting.precision,
                    fits=bool(figures),
                    trained_bytes=trained,
                    frozen_bytes=frozen,
                    **figures,
                )
            )
        self._release()
        return found, given

    def _build(self) -> bool:
        dense = sum(each.nbytes for each in self.skeleton.values())
        if dense * (2 if self.setting.method == "full" else 1) > self.profiler.memory:
            return False
        try:
            for path, empty in self.skeleton.items():
                self._put(path, _random(empty, self.setting.device))
            self.profiler.adapter.prepare(self.model, self.block, self.setting)
        except (MemoryError, torch.OutOfMemoryError):
            self._release()
            return False
        return True

    def _try(self, inputs: Values, room: float) -> tuple[Values, Values | None]:
        trial = Trial(self.model, self.block, inputs, self.setting.device)
        least_seconds = _LAYER_SECONDS if self.layers else 0.0
        try:
            with ops.releasing_buffers():
                figures = {} if self.profiler.times_only else trial.memory(room)
                figures |= trial.times(self.profiler.repeats, least_seconds)
                with torch.no_grad():
                    return figures, trial.forward()
        except (MemoryError, RuntimeError) as error:
            # On a CPU, PyTorch raises a plain RuntimeError.
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and (
                "allocate memory" not in str(error)
            ):
                raise
            return {}, None

    def _stand_in(self, inputs: Values, built: bool) -> Values:
        """The outputs of a block that did not fit, so that later ones can still be measured."""
        sources = {source.rpartition(".")[2]: name for name, source in self.block.inputs.items()}
        if self.block.kind != "embedding":
            return {name: inputs[sources[name]] for name in self.block.outputs if name in sources}
        if not built:  # a table whose rows are all one row
            for path, empty in self.skeleton.items():
                row = _random(empty[:1], self.setting.device)
                self._put(path, row.expand(empty.shape))
        with torch.no_grad():
            return self.block(self.model, inputs)

    def _weights(self) -> tuple[int, int]:
        held = self.block.parameters(self.model).values()
        trained = sum(each.nbytes for each in held if each.requires_grad)
        return trained, sum(each.nbytes for each in held) - trained

    def _calculated_weights(self) -> tuple[int, int]:
        """Of a block that could not be built. Adapters are left out."""
        method, dense = self.setting.method, sum(each.nbytes for each in self.skeleton.values())
        if (packed := PACKED_BYTES.get(self.setting.bits)) and self.layers:
            return 0, int(packed * sum(each.numel() for each in self.skeleton.values()))
        return (dense, 0) if method == "full" else (0, dense)

    def _put(self, path: str, tensor: Tensor) -> None:
        owner, _, name = path.rpartition(".")
        parameter = nn.Parameter(tensor, requires_grad=False)
        setattr(self.model.get_submodule(owner), name, parameter)

    def _release(self) -> None:
        for parameter in self.block.parameters(self.model).values():
            if not parameter.is_meta:
                parameter.grad, parameter.data = None, parameter.new_empty(0)


def _random(empty: Tensor, device: torch.device) -> Tensor:
    """Scaled so that activations keep their size: denormal numbers would be slow."""
    tensor = torch.empty(empty.shape, dtype=empty.dtype, device=device)
    pattern = torch.randn(min(tensor.numel(), _PATTERN), device=device)
    pattern = pattern / math.sqrt(tensor.shape[-1]) if tensor.ndim > 1 else 1 + pattern / 10
    pattern = pattern.to(tensor.dtype)
    for part in tensor.view(-1).split(_PATTERN):
        part.copy_(pattern[: len(part)])
    return tensor
