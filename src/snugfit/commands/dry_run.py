"""`--dry-run`: what a run would train on, and what it would take."""

from collections.abc import Iterator

import numpy as np

from snugfit.data import Example, Tokenizer
from snugfit.planning.duration import step_seconds
from snugfit.training.job import Plan
from snugfit.training.results import DryRun, Piece

_PREVIEWS = 3
_PERCENTILES = {"min": 0, "median": 50, "p95": 95, "max": 100}


def preview(plan: Plan) -> DryRun:
    examples, seconds = plan.examples, step_seconds(plan)
    spread = np.unique(np.linspace(0, len(examples) - 1, _PREVIEWS).astype(int))
    return DryRun(
        shape=examples.summary.shape,
        columns=list(examples.summary.used),
        unused_columns=list(examples.summary.unused),
        prompt_format=plan.tokenizer.format.kind,
        examples=len(examples),
        tokens=examples.tokens,
        trained_tokens=examples.trained_tokens,
        skipped=examples.skipped,
        truncated=examples.truncated,
        duplicates=examples.duplicates,
        lengths={name: int(np.percentile(examples.lengths, q)) for name, q in _PERCENTILES.items()},
        fingerprint=examples.fingerprint,
        held_out_examples=len(plan.held_out),
        overlap=plan.overlap,
        steps=plan.steps,
        base_bits=plan.base_bits,
        precision=plan.precision,
        recompute=plan.passes.recompute,
        recompute_layers=plan.passes.recomputed(plan.info.layers),
        predicted_peak_bytes=plan.predicted_peak_bytes,
        fits=plan.fits,
        predicted_step_seconds=seconds,
        predicted_seconds=seconds and seconds * plan.steps,
        special_tokens=examples.summary.special_tokens,
        quoted_tokens=examples.summary.quoted_tokens,
        previews=[list(_pieces(plan.tokenizer, examples[int(i)])) for i in spread],
    )


def _pieces(tokenizer: Tokenizer, example: Example) -> Iterator[Piece]:
    quotes, start = tokenizer.quotes(example), 0
    for text, trained in tokenizer.spans(example):
        end = start + len(text)
        yield Piece(text, trained, [(a - start, b - start) for a, b in quotes if start <= a < end])
        start = end
