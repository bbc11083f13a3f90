"""The text to calibrate and train on: the user's, or what the model writes itself."""

import math

import numpy as np

from snugfit.errors import SnugfitError
from snugfit.model import Batch, Sampling, load_model
from snugfit.model.generation import complete_with_progress
from snugfit.ops import choose_precision
from snugfit.options.quantize import CALIBRATION_LENGTH, FEWEST_CALIBRATION_TOKENS
from snugfit.progress import log
from snugfit.text import Codec, Columns, Example, Examples, load_examples
from snugfit.training.batches import passes_by_tokens
from snugfit.verbs.quantize.job import Job

_TOKENS_AT_ONCE = 1024
_WRITTEN_LENGTH, _WRITTEN_AT_ONCE = 256, 64


def read_text(job: Job) -> Examples:
    options, codec, length = job.options, job.codec, length_of(job)
    if options.data is None:
        return _written(job, codec, min(length, _WRITTEN_LENGTH))
    examples = load_examples(
        options.data,
        codec,
        columns_of(job),
        options.max_length,
        options.skip_bad_rows,
        options.limit,
        window=length,
    )
    if examples.tokens < FEWEST_CALIBRATION_TOKENS:
        raise SnugfitError(
            f"The data has {examples.tokens} tokens, too few to calibrate on; give at least "
            f"{FEWEST_CALIBRATION_TOKENS}, or leave out --data and the model will write its own."
        )
    if examples.tokens < options.calibration_tokens / 4:
        log.warning(
            f"The data has only {examples.tokens:,} tokens; nearer {options.calibration_tokens:,} "
            "would give a better model."
        )
    return examples


def length_of(job: Job) -> int:
    given, context = job.options.max_length, job.stored.outline.context_length or math.inf
    if given and given > context:
        raise SnugfitError(f"--max-length is past the context length of the model, {context:,}.")
    return given or int(min(CALIBRATION_LENGTH, context))


def columns_of(job: Job) -> Columns:
    usage = job.stored.usage
    return Columns.from_options(job.options, usage.columns if usage else None)


def calibration_batches(job: Job, examples: Examples) -> list[Batch]:
    """A seeded draw from the whole of the data."""
    order = np.random.RandomState(np.random.PCG64(job.options.seed)).permutation(len(examples))
    enough = np.searchsorted(examples.lengths[order].cumsum(), job.options.calibration_tokens)
    drawn = examples.subset(order[: enough + 1])
    passes = passes_by_tokens(drawn.lengths.tolist(), _TOKENS_AT_ONCE)
    return [Batch.pack(drawn.subset(each), job.device) for each in passes]


def _written(job: Job, codec: Codec, length: int) -> Examples:
    """Each text starts from a random token. A 4-bit copy writes them, to save memory."""
    stored, wanted = job.stored, job.options.calibration_tokens
    log.info("There is no --data, so the model writes its own calibration text.")
    if stored.adapter:
        model = stored.load(device=str(job.device))
    else:
        precision = choose_precision("auto", job.device, quantized=True)
        model = load_model(stored.base.folder, "qlora", precision, job.device)
    random = np.random.RandomState(np.random.PCG64(job.options.seed))
    # Tokenizers put their commonest words early.
    firsts = random.randint(min(codec.vocab_size, 8192), size=math.ceil(wanted / length))
    prompts = [codec.tokenizer.with_bos([int(first)]) for first in firsts]
    sampling = Sampling(max(length - len(prompts[0]), 1), temperature=1.0, seed=job.options.seed)
    written = complete_with_progress(model, prompts, (), sampling, _WRITTEN_AT_ONCE)
    texts = (np.array(p + each.ids, np.int32) for p, each in zip(prompts, written, strict=True))
    return Examples.of(Example(ids, np.arange(len(ids)) > 0) for ids in texts)
