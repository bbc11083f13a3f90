"""Score models on the same data and compare each with the first, one in memory at a time."""

import math
import tempfile
from dataclasses import dataclass, field, replace
from typing import IO, NamedTuple

import torch

from snugfit import ops
from snugfit.data import Examples, Tokenizer
from snugfit.errors import SnugfitError
from snugfit.inference import resources
from snugfit.inference.comparison import Reference, block_errors, block_outputs
from snugfit.inference.engine import Sampling, complete_with_progress
from snugfit.inference.eval_data import read_data
from snugfit.inference.scoring import Ranks, Sums, batches, bits_per_byte, score
from snugfit.model import Batch, LanguageModel, choose_device
from snugfit.model.opening import StoredModel
from snugfit.options.evaluate import EvalOptions
from snugfit.progress import log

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
    kl: float | None = None
    top1_agreement: float | None = None
    # With `generate`: the share of answers that match exactly, and of those that ended themselves.
    accuracy: float | None = None
    stopped: float | None = None
    loss_error: float | None = None  # a standard error, as are the other errors
    bits_per_byte: float | None = None
    generated_tokens_per_second: float | None = None
    peak_memory_bytes: int = 0
    # Against the first model again.
    kl_error: float | None = None
    loss_change: float | None = None
    loss_change_error: float | None = None
    perplexity_change: float | None = None  # as a share of the first model's
    block_errors: list[float] = field(default_factory=list)  # how far each block's output is off
    # Examples that were left out, examples that were cut, and a sentence for each reason.
    skipped: int = 0
    truncated: int = 0
    left_out: list[str] = field(default_factory=list)


def score_models(options: EvalOptions, stored: list[StoredModel], group: Ranks) -> list[Score]:
    data = read_data(options, stored)  # every fault in the input shows before any work is done
    if len(set(group.all_gather(tuple(examples.fingerprint for _, examples in data)))) > 1:
        raise SnugfitError("The processes read different data; give every machine the same files.")
    with tempfile.TemporaryFile() as file, torch.no_grad():
        comparison = _Comparison(options, group, file if len(stored) > 1 else None)
        return [comparison.add(each, *own) for each, own in zip(stored, data, strict=True)]


class _Baseline(NamedTuple):
    """What is kept of the first model, for later ones to be compared with."""

    stored: StoredModel
    fingerprint: str
    reference: Reference | None
    losses: Sums
    block_outputs: list[torch.Tensor]

    def is_comparable(self, stored: StoredModel, examples: Examples) -> bool:
        if examples.fingerprint != self.fingerprint:
            fault = "read the data as different tokens: only their bits per byte compare"
        elif stored.info.vocab_size != self.stored.info.vocab_size:
            fault = "have vocabularies of different sizes: only their losses compare"
        else:
            return True
        log.warning("%s and %s %s.", self.stored.name, stored.name, fault)
        return False


class _Comparison:
    def __init__(self, options: EvalOptions, group: Ranks, file: IO[bytes] | None) -> None:
        """`file` takes the first model's hidden states, if there are other models."""
        self.options, self.group, self.file = options, group, file
        self.device = choose_device(options.device)
        self.idle_bytes = resources.memory_in_use(self.device)
        self.baseline: _Baseline | None = None

    def add(self, stored: StoredModel, tokenizer: Tokenizer, examples: Examples) -> Score:
        # What is kept of the first model does not count as a later one's memory.
        kept = resources.memory_in_use(self.device) - self.idle_bytes
        model = stored.load(self.options.precision, self.options.device)
        sample = Batch.pack(examples[next(batches(examples))], model.device)
        memory = resources.memory_at_work(model, sample) - kept
        if first := self.baseline:
            comparable = first.is_comparable(stored, examples)
            reference = first.reference if comparable else None
        else:
            comparable, reference = True, Reference(model, self.file) if self.file else None
        scored = score(stored.name, model, examples, reference, first is None, self.group)
        outputs = block_outputs(model, sample) if reference else []
        self.baseline = first or _Baseline(
            stored, examples.fingerprint, reference, scored.losses, outputs
        )
        result = Score(
            model=stored.name,
            loss=scored.losses.mean,
            loss_error=scored.losses.error,
            perplexity=_exp(scored.losses.mean),
            bits_per_byte=bits_per_byte(scored.losses.mean, tokenizer, examples),
            tokens=examples.trained_tokens,
            examples=len(examples),
            skipped=examples.skipped,
            truncated=examples.truncated,
            left_out=examples.summary.left_out(),
            bytes=resources.stored_bytes(model),
            bits_per_weight=resources.bits_per_weight(model),
            tokens_per_second=examples.tokens / scored.seconds,
            generated_tokens_per_second=resources.generation_speed(model, sample),
            peak_memory_bytes=memory,
            precision=model.precision,
            kernels=ops.kernels(model.device),
        )
        if comparable:
            change = scored.losses - self.baseline.losses
            result = replace(
                result,
                kl=max(scored.divergences.mean, 0.0),
                kl_error=scored.divergences.error,
                top1_agreement=scored.agreed / examples.trained_tokens,
                loss_change=change.mean,
                loss_change_error=change.error,
                perplexity_change=_exp(change.mean) - 1,
                block_errors=block_errors(outputs, first.block_outputs) if first else [],
            )
        if self.options.generate:
            accuracy, stopped = self._match_answers(model, tokenizer, examples)
            result = replace(result, accuracy=accuracy, stopped=stopped)
        return result

    def _match_answers(
        self, model: LanguageModel, tokenizer: Tokenizer, examples: Examples
    ) -> tuple[float, float]:
        """Answer each example's last prompt greedily; space around an answer does not count."""
        prompts, answers = zip(*map(tokenizer.prompt_and_answer, examples), strict=True)
        longest = max(n - len(prompt) for n, prompt in zip(examples.lengths, prompts, strict=True))
        sampling = Sampling(self.options.max_new_tokens or int(longest) + _SPARE_ANSWER_TOKENS)
        own = slice(self.group.rank, None, self.group.size)
        completions = complete_with_progress(
            model, prompts[own], tokenizer.stop_ids, sampling, self.options.batch_size
        )
        texts = [tokenizer.decode(each.ids).strip() for each in completions]
        same = sum(text == answer.strip() for text, answer in zip(texts, answers[own], strict=True))
        matches = sum(self.group.all_gather(same))
        stopped = sum(self.group.all_gather(sum(each.stopped for each in completions)))
        return matches / len(prompts), stopped / len(prompts)


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # JSON has no infinity
