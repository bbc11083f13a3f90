"""A run's data as tokens, split into what is trained on and what is held out."""

from dataclasses import dataclass

from snugfit.errors import SnugfitError
from snugfit.files.run import RunRecord
from snugfit.model.opening import StoredModel
from snugfit.options import DEFAULT_MAX_LENGTH, Data
from snugfit.options.finetune import FinetuneOptions
from snugfit.progress import log
from snugfit.text import Codec, Columns, Examples, hold_out, load_examples, overlap

_HELD_OUT_FRACTION, _HELD_OUT_EXAMPLES, _HELD_OUT_TOKENS = 0.05, 200, 16_384


@dataclass(frozen=True)
class TrainingData:
    codec: Codec  # with the prompt format that the run stores
    columns: Columns
    max_length: int
    examples: Examples  # all of `options.data`
    train: Examples
    held_out: Examples
    overlap: int  # held-out examples whose prompt is also trained on


def load_data(
    options: FinetuneOptions, start: StoredModel, resumed: RunRecord | None
) -> TrainingData:
    max_length = _max_length(options, start.outline.context_length)
    codec, columns = start.codec(download=not options.dry_run), Columns.from_options(options)

    def load(data: Data, limit: int | None = None) -> Examples:
        return load_examples(data, codec, columns, max_length, options.skip_bad_rows, limit)

    examples = load(options.data, options.limit)
    if options.eval_data is None:
        train, held_out = hold_out(examples, _eval_fraction(options, examples), options.seed)
    else:
        train, held_out = examples, load(options.eval_data)
    if shared := overlap(train, held_out):
        log.warning(
            "%d of %d held-out examples share a prompt with the training data, so the held-out "
            "loss will look better than it is.",
            shared,
            len(held_out),
        )
    codec = codec.suited_to(examples)
    return TrainingData(codec, columns, max_length, examples, train, held_out, shared)


def _max_length(options: FinetuneOptions, context_length: int | None) -> int:
    if options.max_length and context_length and options.max_length > context_length:
        raise SnugfitError(
            f"--max-length must be at most {context_length}, the longest input of "
            f"{options.model}, not {options.max_length}."
        )
    return options.max_length or min(DEFAULT_MAX_LENGTH, context_length or DEFAULT_MAX_LENGTH)


def _eval_fraction(options: FinetuneOptions, examples: Examples) -> float:
    if options.eval_fraction is not None:
        return options.eval_fraction
    caps = _HELD_OUT_EXAMPLES / len(examples), _HELD_OUT_TOKENS / examples.tokens
    return min(_HELD_OUT_FRACTION, *caps)
