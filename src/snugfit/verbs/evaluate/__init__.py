"""`snugfit eval`: score models on the same data, one in memory at a time."""

import dataclasses
import math
import os
import tempfile
from pathlib import Path
from typing import IO, NamedTuple

import torch

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.files.output import Output
from snugfit.model import Batch, LanguageModel, Sampling, choose_device
from snugfit.model.comparison import Reference, block_errors, block_outputs
from snugfit.model.generation import complete_with_progress
from snugfit.model.opening import StoredModel, open_model
from snugfit.options.evaluate import EvalOptions
from snugfit.parallel.launch import launch, needs_launching
from snugfit.parallel.team import Team, expected_team, joined
from snugfit.progress import log
from snugfit.report.comparison import render_comparison
from snugfit.report.kinds import is_comparison
from snugfit.report.page import shareable
from snugfit.text import Codec, Examples
from snugfit.verbs.evaluate import resources
from snugfit.verbs.evaluate.data import read_data
from snugfit.verbs.evaluate.results import EvalResult, Score
from snugfit.verbs.evaluate.scoring import Sums, batches, score, scored_bytes

_SPARE_ANSWER_TOKENS = 8
_REMEDY = "try again, with fewer processes if memory was short"

__all__ = ["EvalResult", "evaluate"]


@ops.releasing_buffers()
def evaluate(options: EvalOptions) -> EvalResult:
    device = choose_device(options.device)
    team = expected_team(options.processes, device)
    if needs_launching(team):
        return launch(team, evaluate, options.with_listed_rows(), _REMEDY)
    with joined(team, device, _REMEDY):
        return team.share(_evaluate(options, team))


def _evaluate(options: EvalOptions, team: Team) -> EvalResult:
    names = [options.models] if isinstance(options.models, str | os.PathLike) else options.models
    files = (
        [each for each in options.data if isinstance(each, str)]
        if isinstance(options.data, tuple)
        else []
    )
    report = None
    if options.report and team.leads:
        report = Output(Path(options.report), options.overwrite, is_comparison)
        report.check(options.inputs)
    if not options.generate:
        options.warn_of_unused(["max_new_tokens", "batch_size"], "without --generate")
    stored = [open_model(name) for name in names]
    data = read_data(options, stored)  # every fault in the input shows before any work is done
    if len(set(team.gather(tuple(examples.fingerprint for _, examples in data)))) > 1:
        raise SnugfitError("The processes read different data; give every machine the same files.")
    with tempfile.TemporaryFile() as file, torch.no_grad():
        comparison = _Comparison(options, team, file if len(stored) > 1 else None)
        scores = [comparison.add(each, *own) for each, own in zip(stored, data, strict=True)]
    if report:
        rows, descriptions = list(map(dataclasses.asdict, scores)), [e.description for e in stored]
        page = render_comparison(
            rows, descriptions, ", ".join(map(shareable, files)) or "the given rows"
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
    def __init__(self, options: EvalOptions, team: Team, file: IO[bytes] | None) -> None:
        """`file` takes the first model's predictions, if there are others."""
        self.options, self.file, self.device = options, file, choose_device(options.device)
        self.team = team
        self.idle_bytes = resources.memory_in_use(self.device)
        self.first: _First | None = None

    def add(self, stored: StoredModel, codec: Codec, examples: Examples) -> Score:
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
        scored = score(stored.name, model, examples, reference, self.first is None, self.team)
        outputs = block_outputs(model, sample) if reference else []
        first = self.first or _First(
            stored, examples.fingerprint, reference, scored.losses, outputs
        )
        loss, text_bytes = scored.losses.mean, scored_bytes(codec, examples)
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
        accuracy, stopped = _match_answers(model, codec, examples, self.options, self.team)
        return dataclasses.replace(result, accuracy=accuracy, stopped=stopped)

    def _is_comparable(self, stored: StoredModel, examples: Examples) -> bool:
        if not (first := self.first):
            return True
        same_size = stored.outline.vocabulary == first.stored.outline.vocabulary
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
    model: LanguageModel, codec: Codec, examples: Examples, options: EvalOptions, team: Team
) -> tuple[float, float]:
    """Answer each example's last prompt greedily; space around an answer does not count."""
    prompts, answers = zip(*map(codec.prompt_and_answer, examples), strict=True)
    longest = max(n - len(prompt) for n, prompt in zip(examples.lengths, prompts, strict=True))
    sampling = Sampling(options.max_new_tokens or int(longest) + _SPARE_ANSWER_TOKENS)
    own = slice(team.rank, None, team.size)
    completions = complete_with_progress(
        model, prompts[own], codec.stop_ids, sampling, options.batch_size
    )
    matches = sum(
        codec.decode(completion.ids).strip() == answer.strip()
        for completion, answer in zip(completions, answers[own], strict=True)
    )
    stopped = sum(each.stopped for each in completions)
    return sum(team.gather(matches)) / len(prompts), sum(team.gather(stopped)) / len(prompts)
