"""`quantize`: choose each layer's scheme, round its weights, and write a model folder."""

import math
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

from snugfit import hardware, ops
from snugfit.checkpoints.hub import WEIGHTS
from snugfit.commands.cli.check import describe_check
from snugfit.commands.cli.tables import table
from snugfit.data import Examples
from snugfit.hardware import format_duration, format_size
from snugfit.inference.fidelity import Check
from snugfit.ops.formats.grouped import Grouped
from snugfit.options.quantize import QuantizeOptions
from snugfit.options.scheme import Scheme
from snugfit.progress import log
from snugfit.quantization.job import SENSITIVITY_BATCHES, Job
from snugfit.quantization.qat import Checkpoints, settings_of, trained
from snugfit.quantization.recipe import size_of
from snugfit.quantization.writing import write_model


@dataclass(frozen=True)
class QuantizeResult:
    output: str
    method: str
    bytes: int  # of the weights' file
    original_bytes: int
    bits_per_weight: float  # of the blocks' linear layers, scales counted
    schemes: dict[str, int]  # how many of those layers have each scheme
    embeddings: dict[str, int]  # the same for the embedding and head, where they can be packed
    calibration_tokens: int
    check: Check | None  # of a fine-tuned model
    seconds: float
    peak_memory_bytes: int


@ops.releasing_buffers()
def quantize(options: QuantizeOptions) -> QuantizeResult:
    started, job = time.perf_counter(), Job(options)
    source, method = job.source, job.method
    checkpoints = Checkpoints(job) if method == "qat" else None
    examples, batches = Examples.of([]), []
    if job.calibrates or job.mixes:
        text = checkpoints.text(job) if checkpoints else job.text
        examples, batches = text.examples, text.batches()
    elif options.data is not None:
        log.warning("--method rtn does not calibrate on the data; gptq would give a better model.")
    if not job.calibrates:
        batches = batches[:SENSITIVITY_BATCHES]

    packed: Iterable[tuple[str, Grouped]]
    if checkpoints:
        schemes = checkpoints.schemes(settings_of(job, examples)) or job.choose_schemes(batches)
        # A list, so that training is over before the output folder is begun.
        packed = list(trained(job, examples, schemes, partial(job.rounded, batches), checkpoints))
    else:
        schemes = job.choose_schemes(batches)
        packed = job.rounded(batches, schemes)
    check = write_model(job, schemes, examples, packed)
    if checkpoints:
        checkpoints.remove()

    linear_bytes = sum(size_of(schemes.get(name), shape) for name, shape in source.linears.items())
    return QuantizeResult(
        output=str(options.output),
        method=method,
        bytes=(job.output.path / WEIGHTS).stat().st_size,
        original_bytes=sum(tensor.nbytes for tensor in source.layout.values()),
        bits_per_weight=8 * linear_bytes / sum(map(math.prod, source.linears.values())),
        schemes=_counted(schemes, source.linears),
        embeddings=_counted(schemes, source.tables),
        calibration_tokens=sum(batch.tokens for batch in batches),
        check=check,
        seconds=time.perf_counter() - started,
        peak_memory_bytes=hardware.peak_memory(),
    )


def _counted(schemes: Mapping[str, Scheme], names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(str(schemes.get(name, 16)) for name in names).most_common())


def summary(result: QuantizeResult) -> Iterator[str]:
    method, share = result.method, result.bytes / result.original_bytes
    if result.calibration_tokens:
        method += f", calibrated on {result.calibration_tokens:,} tokens"
    size = f"{format_size(result.bytes)}, {share:.0%} of {format_size(result.original_bytes)}"
    schemes = (f"{count} in {_named(scheme)}" for scheme, count in result.schemes.items())
    yield from table(
        [
            ("output", result.output),
            ("method", method),
            ("size", size),
            ("bits per weight", f"{result.bits_per_weight:.3f}"),
            ("layers", ", ".join(schemes)),
            ("embeddings", ", ".join(map(_named, result.embeddings)) or "unchanged"),
            ("time", format_duration(result.seconds)),
            ("peak memory", format_size(result.peak_memory_bytes)),
            ("what it cost", f"snugfit eval ORIGINAL {shlex.quote(result.output)} --data FILE"),
        ]
    )
    if result.check:
        yield from describe_check(result.check)


def _named(scheme: str) -> str:
    return "16 bits" if scheme == "16" else scheme
