"""`quantize`: choose each layer's scheme, round its weights, and write a model folder."""

import math
import shlex
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from snugfit import hardware, ops
from snugfit.checkpoints.hub import NAMED_TEMPLATES, WEIGHTS
from snugfit.checkpoints.quantization_config import QuantizationConfig
from snugfit.commands.cli.check import describe_check
from snugfit.commands.cli.tables import table
from snugfit.data import Examples
from snugfit.hardware import format_duration, format_size
from snugfit.inference.fidelity import Check, compare, divergence, logits_of
from snugfit.model import Batch
from snugfit.model.opening import open_model
from snugfit.ops.formats.grouped import Grouped
from snugfit.options.quantize import QuantizeOptions
from snugfit.options.scheme import Scheme
from snugfit.progress import log
from snugfit.quantization.allocation import choose_schemes
from snugfit.quantization.job import Job, make_job
from snugfit.quantization.qat import Checkpoints, settings_of, trained
from snugfit.quantization.recipe import size_of
from snugfit.quantization.rounding import round_to_nearest
from snugfit.quantization.writing import write_model, write_quantization

_SENSITIVITY_BATCHES = 16
_MOST_INT8_KL = 0.05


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
    started, job = time.perf_counter(), make_job(options)
    source, method = job.source, job.method
    checkpoints = Checkpoints(job) if method == "qat" else None
    examples, batches = Examples.of([]), []
    if job.calibrates or job.mixes:
        text = checkpoints.text(job) if checkpoints else job.text
        examples, batches = text.examples, text.batches()
    elif options.data is not None:
        log.warning("--method rtn does not calibrate on the data; gptq would give a better model.")
    if not job.calibrates:
        batches = batches[:_SENSITIVITY_BATCHES]

    schemes = checkpoints.schemes(settings_of(job, examples)) if checkpoints else None
    if schemes is None:
        sample = batches[:_SENSITIVITY_BATCHES]
        measure = partial(source.costs, sample, compensated=job.calibrates, seed=options.seed)
        schemes = choose_schemes(job.choices, job.shapes, job.budget, measure, job.recipe.bundle_of)
    rounded = partial(_rounded, job, batches)
    packed = (
        trained(job, examples, schemes, rounded, checkpoints) if checkpoints else rounded(schemes)
    )
    if checkpoints:
        packed = iter(list(packed))  # so that training is over before the folder is begun
    # What is not packed is counted as 16 bits, so it must not stay in 32.
    narrowed = {name: torch.float16 for name in job.choices if source.layout[name].itemsize > 2}
    with job.output.writing() as folder:
        quantization = _quantization(job, schemes, examples)
        quantization = write_model(folder, source, job.copied, quantization, packed, narrowed)
        check = _check(job, folder, quantization)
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


def _check(job: Job, folder: Path, quantization: QuantizationConfig) -> Check | None:
    """Not after training on the data, which is meant to change the model."""
    if not job.stored.is_fine_tuned or job.options.verify is False or job.options.loss == "data":
        return None
    batch = job.text.sample()
    log.info("Reading the model back.")
    small = open_model(folder)
    logits = logits_of(small, batch)
    if (
        job.method != "dynamic"
        and ops.choose_precision("auto", job.device, small.suits_int8) == "int8"
        and divergence(logits, logits_of(small, batch, precision="int8")) > _MOST_INT8_KL
    ):
        log.info("This model's activations do not bear int8, so it will run in floats.")
        write_quantization(folder, job.source, replace(quantization, float_activations=True))
    check = compare(job.stored, lambda _: logits, batch)
    remedy = "more bits" if job.calibrates else "--method gptq"
    check.refuse_loss(job.stored, f"try {remedy}, with its training data as --data")
    return check


def _rounded(
    job: Job, batches: Sequence[Batch], schemes: Mapping[str, Scheme]
) -> Iterator[tuple[str, Grouped]]:
    left = dict(schemes)
    if job.calibrates and left.keys() & job.source.linears.keys():
        for name, weight in job.source.calibrated(batches, schemes):
            del left[name]
            yield name, weight
    for name, scheme in left.items():
        yield name, round_to_nearest(job.source.matrix(name).to(job.device), scheme)


def _counted(schemes: Mapping[str, Scheme], names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(str(schemes.get(name, 16)) for name in names).most_common())


def _quantization(
    job: Job, schemes: Mapping[str, Scheme], examples: Examples
) -> QuantizationConfig:
    usage, method, tokenizer = job.stored.usage, job.method, job.tokenizer
    columns, length = (usage.columns, usage.max_length) if usage else (None, None)
    # A model that has learnt answers must be prompted as it was for them, like a run.
    if taught := job.options.loss == "data" and examples.kind == "chat":
        tokenizer = tokenizer.suited_to(examples)
        columns, length = asdict(job.text.columns), job.options.max_length
    # Choosing a prompt format looks at the adapter, the embedding and a folder of templates, any
    # of which may now be gone.
    tables = schemes.keys() & job.source.tables.keys()
    has_templates = (tokenizer.backend.folder / NAMED_TEMPLATES).is_dir()
    stated = any((usage, taught, job.stored.adapter, tables, has_templates))
    return QuantizationConfig(
        method,
        {name: job.source.packed_as(name, scheme) for name, scheme in schemes.items()},
        dynamic=method == "dynamic",
        prompt_format=tokenizer.format.to_json() if stated else None,
        columns=columns,
        max_length=length,
        licences=list(job.stored.licences),
        fine_tuned=job.stored.is_fine_tuned or job.options.loss == "data",
    )


def summary(result: QuantizeResult) -> Iterator[str]:
    tokens = f", calibrated on {result.calibration_tokens:,} tokens" * bool(
        result.calibration_tokens
    )
    share = result.bytes / result.original_bytes
    schemes = (f"{count} in {_named(scheme)}" for scheme, count in result.schemes.items())
    yield from table(
        [
            ("output", result.output),
            ("method", result.method + tokens),
            (
                "size",
                f"{format_size(result.bytes)}, {share:.0%} of {format_size(result.original_bytes)}",
            ),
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
