"""`quantize`: choose each layer's scheme, round its weights, and write a model folder."""

import math
import time
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

import torch

from snugfit import hardware, ops
from snugfit.files.description import Description
from snugfit.files.hub import NAMED_TEMPLATES, WEIGHTS
from snugfit.formats.grouped import Grouped
from snugfit.formats.scheme import Scheme
from snugfit.model import Batch
from snugfit.model.fidelity import Check, compare, divergence, logits_of
from snugfit.model.opening import open_model
from snugfit.options.quantize import QuantizeOptions
from snugfit.progress import log
from snugfit.quantization.allocation import choose_schemes
from snugfit.quantization.recipe import size_of
from snugfit.quantization.rounding import round_to_nearest
from snugfit.text import Examples
from snugfit.verbs.quantize.job import Job, make_job
from snugfit.verbs.quantize.training import Checkpoints, settings_of, trained
from snugfit.verbs.quantize.writing import write_description, write_model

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
        description = _description(job, schemes, examples)
        description = write_model(folder, source, job.copied, description, packed, narrowed)
        check = _check(job, folder, description)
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


def _check(job: Job, folder: Path, description: Description) -> Check | None:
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
        write_description(folder, job.source, replace(description, float_activations=True))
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


def _description(job: Job, schemes: Mapping[str, Scheme], examples: Examples) -> Description:
    usage, method, codec = job.stored.usage, job.method, job.codec
    columns, length = (usage.columns, usage.max_length) if usage else (None, None)
    # A model that has learnt answers must be prompted as it was for them, like a run.
    if taught := job.options.loss == "data" and examples.kind == "chat":
        codec = codec.suited_to(examples)
        columns, length = asdict(job.text.columns), job.options.max_length
    # Choosing a prompt format looks at the adapter, the embedding and a folder of templates, any
    # of which may now be gone.
    tables = schemes.keys() & job.source.tables.keys()
    has_templates = (codec.tokenizer.folder / NAMED_TEMPLATES).is_dir()
    stated = any((usage, taught, job.stored.adapter, tables, has_templates))
    return Description(
        method,
        {name: job.source.packed_as(name, scheme) for name, scheme in schemes.items()},
        dynamic=method == "dynamic",
        prompt_format=codec.format.to_json() if stated else None,
        columns=columns,
        max_length=length,
        licences=list(job.stored.licences),
        fine_tuned=job.stored.is_fine_tuned or job.options.loss == "data",
    )
