"""`snugfit eval`: score models on the same data, one in memory at a time."""

import dataclasses
import gc
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass

import torch

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.model import Batch, LanguageModel, Sampling
from snugfit.model.comparison import Reference
from snugfit.model.generation import complete_with_progress
from snugfit.model.layers import Linear
from snugfit.model.opening import StoredModel, open_model
from snugfit.options import DEFAULT_MAX_LENGTH
from snugfit.options.evaluate import EvalOptions
from snugfit.progress import log, progress
from snugfit.text import Codec, Columns, Examples, load_examples
from snugfit.text.columns import PreferredColumns

_TOKENS_AT_ONCE = 1024
_SPARE_ANSWER_TOKENS = 8


@dataclass(frozen=True)
class Score:
    model: str
    loss: float  # mean cross-entropy of the scored tokens, in nats
    perplexity: float
    tokens: int  # that were scored
    examples: int
    bytes: int  # of the weights as loaded, adapter included
    bits_per_weight: float | None  # of the blocks' linear layers, scales counted
    tokens_per_second: float  # all tokens read, scored or not
    precision: str
    kernels: str
    # Against the first model; None where the two do not share their tokens.
    kl: float | None
    top1_agreement: float | None
    # With `generate`: the share of answers that match exactly, and of those that ended themselves.
    accuracy: float | None = None
    stopped: float | None = None


@dataclass(frozen=True)
class EvalResult:
    models: list[Score]


@ops.releasing_buffers()
def evaluate(options: EvalOptions) -> EvalResult:
    names = [options.models] if isinstance(options.models, str | os.PathLike) else options.models
    stored = [open_model(name) for name in names]
    data = _read_data(options, stored)  # every fault in the input shows before any work is done
    scores = []
    reference: Reference | None = None
    with ExitStack() as stack, torch.no_grad():
        for index, (each, (codec, examples)) in enumerate(zip(stored, data, strict=True)):
            model = each.load(options.precision, options.device)
            comparable = (
                examples.fingerprint == data[0][1].fingerprint
                and each.outline.vocabulary == stored[0].outline.vocabulary
            )
            if index == 0 and len(stored) > 1:
                reference = Reference(model, stack.enter_context(tempfile.TemporaryFile()))
            if not comparable:
                log.warning(
                    "%s and %s read the data as different tokens: their losses do not compare",
                    stored[0].name,
                    each.name,
                )
            score = _score(
                each.name, model, examples, reference if comparable else None, index == 0
            )
            if options.generate:
                accuracy, stopped = _match_answers(model, codec, examples, options)
                score = dataclasses.replace(score, accuracy=accuracy, stopped=stopped)
            scores.append(score)
            del model
            if not each.outline.native:
                gc.collect()  # a Transformers model refers to itself
    return EvalResult(scores)


def _read_data(options: EvalOptions, stored: list[StoredModel]) -> list[tuple[Codec, Examples]]:
    """The first run supplies the defaults for all models, so that all see the same examples."""
    record = next((each.record for each in stored if each.record), None)
    columns = Columns(options.prompt_column, options.response_column, options.text_column)
    if record and columns == Columns():
        columns = PreferredColumns(**record.columns)
    if options.header is not None:
        columns = dataclasses.replace(columns, header=options.header)
    length = options.max_length or (record.max_length if record else DEFAULT_MAX_LENGTH)
    for each in stored:
        context = each.outline.context_length or length
        if options.max_length and length > context:
            raise SnugfitError(
                f"--max-length {length:,} is past the context length of {each.name}, {context:,}"
            )
        length = min(length, context)
    sources = [options.data] * len(stored)
    if isinstance(options.data, Iterator):  # it can be read only once
        sources = list(itertools.tee(options.data, len(stored)))
    data = []
    for each, source in zip(stored, sources, strict=True):
        codec = each.codec()
        examples = load_examples(
            source, codec, columns, length, options.skip_bad_rows, options.limit
        )
        if options.generate and examples.kind == "text":
            raise SnugfitError("--generate needs prompts with answers, and this data is raw text")
        data.append((codec.suited_to(examples), examples))
    return data


def _score(
    name: str, model: LanguageModel, examples: Examples, reference: Reference | None, first: bool
) -> Score:
    total = seconds = divergence = 0.0
    count = agreed = 0
    if reference:
        reference.rewind()
    with progress("Scoring", examples.tokens, "token") as advance:
        for batch in _batches(examples, model.device):
            started = time.perf_counter()
            model.check_ids(batch.ids)
            hidden = model.hidden(batch)[batch.loss_rows]
            total += float(model.head_losses(hidden, batch.targets).sum())
            seconds += time.perf_counter() - started
            count += batch.trained_tokens
            if not math.isfinite(total):
                raise SnugfitError(f"the loss of {name} is NaN or Inf; try --precision fp32")
            if reference and first:
                reference.record(hidden)
            elif reference and len(hidden):
                batch_divergence, batch_agreed = reference.compare(model, hidden)
                divergence, agreed = divergence + batch_divergence, agreed + batch_agreed
            advance(batch.tokens, f"loss {total / max(count, 1):.4f}")
    if first:
        agreed = count  # with itself
    return Score(
        model=name,
        loss=total / count,
        perplexity=math.exp(min(total / count, 700)),  # JSON has no infinity
        tokens=count,
        examples=len(examples),
        bytes=sum(parameter.nbytes for parameter in model.parameters()),
        bits_per_weight=_bits_per_weight(model),
        tokens_per_second=examples.tokens / seconds,
        precision=model.precision,
        kernels=ops.kernels(model.device),
        kl=max(divergence / count, 0.0) if reference or first else None,
        top1_agreement=agreed / count if reference or first else None,
    )


def _batches(examples: Examples, device: torch.device) -> Iterator[Batch]:
    start = tokens = 0
    for end, length in enumerate(examples.lengths, 1):
        tokens += length
        if end == len(examples) or tokens + examples.lengths[end] > _TOKENS_AT_ONCE:
            yield Batch.pack((examples[index] for index in range(start, end)), device)
            start, tokens = end, 0


def _bits_per_weight(model: LanguageModel) -> float | None:
    weights = [each.base_weight() for each in model.modules() if isinstance(each, Linear)]
    values = sum(math.prod(weight.shape) for weight in weights)
    return 8 * sum(weight.nbytes for weight in weights) / values if values else None


def _match_answers(
    model: LanguageModel, codec: Codec, examples: Examples, options: EvalOptions
) -> tuple[float, float]:
    """Answer each example's last prompt greedily; space around an answer does not count."""
    prompts, answers = zip(*map(codec.prompt_and_answer, examples), strict=True)
    longest = max(n - len(prompt) for n, prompt in zip(examples.lengths, prompts, strict=True))
    sampling = Sampling(options.max_new_tokens or int(longest) + _SPARE_ANSWER_TOKENS)
    completions = complete_with_progress(
        model, prompts, codec.stop_ids, sampling, options.batch_size
    )
    matches = sum(
        codec.decode(completion.ids).strip() == answer.strip()
        for completion, answer in zip(completions, answers, strict=True)
    )
    return matches / len(prompts), sum(each.stopped for each in completions) / len(prompts)
