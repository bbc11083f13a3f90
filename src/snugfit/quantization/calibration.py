"""GPTQ on our decoder, one block at a time.

The text runs through the original model and the quantized one side by side. Each layer is fitted
to give the original's output from the quantized model's input, so it also makes up for the errors
of the layers before it.
"""

from collections.abc import Mapping, Sequence
from functools import cache, partial

import torch
from torch import Tensor

from snugfit import ops
from snugfit.model.batch import Batch
from snugfit.model.decoder import Block
from snugfit.model.streamed import Stream, StreamedDecoder
from snugfit.model.sublayers import BoundSublayer, FusedLinear
from snugfit.ops.formats.grouped import Grouped, pack
from snugfit.ops.specs import Projection
from snugfit.options.scheme import Scheme
from snugfit.quantization.gptq import Curvature, compensate, kept_together
from snugfit.quantization.moments import Moments

# The share of the correction for earlier errors that is made. All of it would fit the text's noise.
_TRUST = 0.5


class Calibration:
    def __init__(
        self, decoder: StreamedDecoder, batches: Sequence[Batch], schemes: Mapping[str, Scheme]
    ) -> None:
        self._decoder, self._schemes = decoder, schemes
        self._streams = [(stream, stream.x.clone()) for stream in decoder.embed(batches)]
        # int8 would drown the errors of a fine grid, and 7 bits blur the original that is aimed at.
        coarse = any(scheme.bits < 6 for scheme in schemes.values())
        suits_int8 = coarse and not ops.int8_drops_a_bit(decoder.device)
        self._precision = ops.choose_precision("auto", decoder.device, quantized=suits_int8)
        self._project = partial(ops.project, precision=self._precision)
        self._packed: dict[str, Grouped] = {}

    @torch.no_grad()
    def quantize(self, block: Block) -> dict[str, Grouped]:
        """The next block's packed layers. The text moves on past it."""
        self._packed = {}
        with self._decoder.loaded(block):
            for sublayer in block.sublayers(self._precision):
                self._quantize_sublayer(sublayer)
        return self._packed

    def _quantize_sublayer(self, sublayer: BoundSublayer) -> None:
        def between(y: Tensor, stream: Stream) -> Tensor:
            return ops.prologue(sublayer.mix(y, stream.rotations, stream.spans), last.before)

        project, device, (first, last) = self._project, self._decoder.device, sublayer.fused
        moments = Moments(first.linears[0].shape[1], device)
        for stream, original in self._streams:
            x = ops.prologue(stream.x, first.before)
            moments.add(x, ops.prologue(original, first.before) - x)
        packed = self._fit(first, moments, misses_are_inputs=True)

        moments, inputs = Moments(last.linears[0].shape[1], device), []
        dense_first, dense_last = ([each.projection() for each in s.linears] for s in (first, last))
        for stream, original in self._streams:
            x = between(project(stream.x, packed, before=first.before), stream)
            exact = between(project(original, dense_first, before=first.before), stream)
            if sublayer.adds_directly:  # then this layer can also undo the residual stream's drift
                original.copy_(project(exact, dense_last, residual=original))
                miss = original - project(x, dense_last, residual=stream.x)
            else:
                wanted = project(exact, dense_last).float()
                original += sublayer.finish(wanted)
                miss = wanted - project(x, dense_last)
            # Later layers see a token divided by its size, and a few are thousands of times larger.
            weights = (
                torch.linalg.vector_norm(original, dim=1, keepdim=True).add_(1e-6).reciprocal_()
            )
            moments.add(x * weights.to(x.dtype), miss.mul_(weights))
            inputs.append(x)
        packed = self._fit(last, moments, misses_are_inputs=False)

        for (stream, _), x in zip(self._streams, inputs, strict=True):
            stream.x.add_(sublayer.finish(project(x, packed, residual=torch.zeros_like(stream.x))))

    def _fit(
        self, fused: FusedLinear, moments: Moments, misses_are_inputs: bool
    ) -> list[Projection]:
        curvature_for = cache(partial(Curvature.of, moments.inputs(), tokens=moments.rows))
        projections = []
        for linear in fused.linears:
            name, projection = self._decoder.weight_name(linear), linear.projection()
            if scheme := self._schemes.get(name):
                assert moments.misses is not None
                weight, curvature = linear.merged_weight(), curvature_for(kept_together(scheme))
                misses = weight @ moments.misses if misses_are_inputs else moments.misses
                weight = curvature.solve(misses).mul_(_TRUST).add_(weight)
                self._packed[name] = pack(compensate(weight, scheme, curvature))
                projection = projection._replace(weight=self._packed[name])
            projections.append(projection)
        return projections
