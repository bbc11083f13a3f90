"""`snugfit eval`: score models on the same data, one in memory at a time."""

import dataclasses
import math
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO, NamedTuple

import torch

from snugfit import ops
from snugfit.checkpoints.output import Output
from snugfit.commands.cli.tables import number, table
from snugfit.commands.report.comparison import render_comparison
from snugfit.commands.report.kinds import is_comparison
from snugfit.commands.report.page import shareable
from snugfit.data import Examples, Tokenizer
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size
from snugfit.inference import resources
from snugfit.inference.comparison import Reference, block_errors, block_outputs
from snugfit.inference.engine import Sampling, complete_with_progress
from snugfit.inference.eval_data import read_data
from snugfit.inference.results import EvalResult, Score
from snugfit.inference.scoring import Sums, batches, score, scored_bytes
from snugfit.model import Batch, LanguageModel, choose_device
from snugfit.model.opening import StoredModel, open_model
from snugfit.options.evaluate import EvalOptions
from snugfit.progress import log
from snugfit.training.distributed.launch import launch, needs_launching
from snugfit.training.distributed.process_group import ProcessGroup, expected_group, joined

_SPARE_ANSWER_TOKENS = 8
_REMEDY = "try again, with fewer processes if memory was short"

__all__ = ["EvalResult", "evaluate"]


@ops.releasing_buffers()
def evaluate(options: EvalOptions) -> EvalResult:
    device = choose_device(options.device)
    group = expected_group(options.processes, device)
    if needs_launching(group):
        return launch(group, evaluate, options.with_listed_rows(), _REMEDY)
    with joined(group, device, _REMEDY):
        return group.broadcast(_evaluate(options, group))


def _evaluate(options: EvalOptions, group: ProcessGroup) -> EvalResult:
    names = [options.models] if isinstance(options.models, str | os.PathLike) else options.models
    files = (
        [each for each in options.data if isinstance(each, str)]
        if isinstance(options.data, tuple)
        else []
    )
    report = None
    if options.report and group.is_rank_0:
        report = Output(Path(options.report), options.overwrite, is_comparison)
        report.check(options.inputs)
    if not options.generate:
        options.warn_of_unused(["max_new_tokens", "batch_size"], "without --generate")
    stored = [open_model(name) for name in names]
    data = read_data(options, stored)  # every fault in the input shows before any work is done
    if len(set(group.all_gather(tuple(examples.fingerprint for _, examples in data)))) > 1:
        raise SnugfitError("The processes read different data; give every machine the same files.")
    with tempfile.TemporaryFile() as file, torch.no_grad():
        comparison = _Comparison(options, group, file if len(stored) > 1 else None)
        scores = [comparison.add(each, *own) for each, own in zip(stored, data, strict=True)]
    if report:
        rows, quantizations = (
            list(map(dataclasses.asdict, scores)),
            [e.quantization for e in stored],
        )
        page = render_comparison(
            rows, quantizations, ", ".join(map(shareable, files)) or "the given rows"
        )
        with report.writing() as path:
            path.write_text(page, encoding="utf-8", errors="replace")
    return EvalResult(scores)


class _First(NamedTuple):
    """What later models are compared with."""

    stored: StoredModel
    fingerprint: str
    reference: Reference | None
    losses: Sums
    block_outputs: list[torch.Tensor]


class _Comparison:
    def __init__(self, options: EvalOptions, group: ProcessGroup, file: IO[bytes] | None) -> None:
        """`file` takes the first model's predictions, if there are others."""
        self.options, self.file, self.device = options, file, choose_device(options.device)
        self.group = group
        self.idle_bytes = resources.memory_in_use(self.device)
        self.first: _First | None = None

    def add(self, stored: StoredModel, tokenizer: Tokenizer, examples: Examples) -> Score:
        # What is kept of the first model is no part of a later one's memory.
        kept = resources.memory_in_use(self.device) - self.idle_bytes
        model = stored.load(self.options.precision, self.options.device)
        sample = Batch.pack(examples[next(batches(examples))], model.device)
        memory = resources.memory_at_work(model, sample) - kept
        comparable = self._is_comparable(stored, examples)
        if self.first:
            reference = self.first.reference if comparable else None
        else:
            reference = Reference(model, self.file) if self.file else None
        scored = score(stored.name, model, examples, reference, self.first is None, self.group)
        outputs = block_outputs(model, sample) if reference else []
        first = self.first or _First(
            stored, examples.fingerprint, reference, scored.losses, outputs
        )
        loss, text_bytes = scored.losses.mean, scored_bytes(tokenizer, examples)
        result = Score(
            model=stored.name,
            loss=loss,
            loss_error=scored.losses.error,
            perplexity=_exp(loss),
            bits_per_byte=loss * examples.trained_tokens / math.log(2) / text_bytes
            if text_bytes
            else None,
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
            kl=None,
            top1_agreement=None,
        )
        if comparable:
            change = scored.losses - first.losses
            result = dataclasses.replace(
                result,
                kl=max(scored.divergences.mean, 0.0),
                kl_error=scored.divergences.error,
                top1_agreement=scored.agreed / examples.trained_tokens,
                loss_change=change.mean,
                loss_change_error=change.error,
                perplexity_change=_exp(change.mean) - 1,
                block_errors=block_errors(outputs, first.block_outputs) if self.first else [],
            )
        self.first = first
        if not self.options.generate:
            return result
        accuracy, stopped = _match_answers(model, tokenizer, examples, self.options, self.group)
        return dataclasses.replace(result, accuracy=accuracy, stopped=stopped)

    def _is_comparable(self, stored: StoredModel, examples: Examples) -> bool:
        if not (first := self.first):
            return True
        same_size = stored.info.vocab_size == first.stored.info.vocab_size
        same_tokens = examples.fingerprint == first.fingerprint
        if same_size and same_tokens:
            return True
        fault = "read the data as different tokens: only their bits per byte compare"
        if same_tokens:
            fault = "have vocabularies of different sizes: only their losses compare"
        log.warning("%s and %s %s.", first.stored.name, stored.name, fault)
        return False


def _exp(loss: float) -> float:
    return math.exp(min(loss, 700))  # JSON has no infinity


def _match_answers(
    model: LanguageModel,
    tokenizer: Tokenizer,
    examples: Examples,
    options: EvalOptions,
    group: ProcessGroup,
) -> tuple[float, float]:
    """Answer each example's last prompt greedily; space around an answer does not count."""
    prompts, answers = zip(*map(tokenizer.prompt_and_answer, examples), strict=True)
    longest = max(n - len(prompt) for n, prompt in zip(examples.lengths, prompts, strict=True))
    sampling = Sampling(options.max_new_tokens or int(longest) + _SPARE_ANSWER_TOKENS)
    own = slice(group.rank, None, group.size)
    completions = complete_with_progress(
        model, prompts[own], tokenizer.stop_ids, sampling, options.batch_size
    )
    matches = sum(
        tokenizer.decode(completion.ids).strip() == answer.strip()
        for completion, answer in zip(completions, answers[own], strict=True)
    )
    stopped = sum(each.stopped for each in completions)
    return sum(group.all_gather(matches)) / len(prompts), sum(group.all_gather(stopped)) / len(
        prompts
    )


def summary(result: EvalResult) -> Iterator[str]:
    quality = []
    for scored in result.models:
        row = {"model": scored.model, "loss": _with_error(scored.loss, ".4f", scored.loss_error)}
        row["perplexity"] = number(scored.perplexity, ".5g")
        if len(result.models) > 1:
            row |= {
                "loss change": _with_error(scored.loss_change, "+.4f", scored.loss_change_error),
                "perplexity change": number(scored.perplexity_change, "+.2%"),
                "KL": number(scored.kl, ".4f"),
                "top-1": number(scored.top1_agreement, ".1%"),
            }
        if any(each.kl is None for each in result.models):
            row["bits/byte"] = number(scored.bits_per_byte, ".4f")
        if scored.accuracy is not None:
            row |= {"accuracy": f"{scored.accuracy:.1%}", "stopped": number(scored.stopped, ".1%")}
        if any(each.left_out for each in result.models):
            row["examples"] = f"{scored.examples:,} ({scored.truncated:,} cut)"
            row["left out"] = f"{scored.skipped:,}"
        row |= {
            "tokens": f"{scored.tokens:,}",
            "size": format_size(scored.bytes),
            "bits": number(scored.bits_per_weight, ".2f"),
            "memory": format_size(scored.peak_memory_bytes),
            "prompt tokens/s": f"{scored.tokens_per_second:,.0f}",
            "new tokens/s": number(scored.generated_tokens_per_second, ",.1f"),
        }
        quality.append(row)
    # A column for each model: there are more figures than a terminal has room for side by side.
    yield from table([key, *(row[key] for row in quality)] for key in quality[0])


def _with_error(value: float | None, style: str, error: float | None) -> str:
    return number(value, style) + (f" +/- {error:.4f}" if error else "")
