"""Each result as lines for people to read."""

from __future__ import annotations

import shlex
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from snugfit.cli.terminal import highlighted, one_line, printable
from snugfit.hardware import format_duration, format_size

if TYPE_CHECKING:
    from snugfit.verbs.evaluate import EvalResult
    from snugfit.verbs.finetune.results import DryRun, FinetuneResult
    from snugfit.verbs.generate import GenerateResult
    from snugfit.verbs.info import InfoResult

Summary = Callable[[Any], Iterator[str]]

_LONGEST_EXCERPT = 400


def finetune(result: FinetuneResult) -> Iterator[str]:
    for sample in result.samples:
        parts = ("prompt", "before", "after", "expected")
        yield ""
        yield from _table((part, _excerpt(getattr(sample, part).strip())) for part in parts)
    steps = f"{result.steps:,} in {format_duration(result.seconds)}"
    steps += f", {result.skipped_steps} skipped" * bool(result.skipped_steps)
    steps += f"; kept step {result.best_step}, the best" * bool(result.best_step)
    held_out = f"{_number(result.eval_loss_before)} -> {_number(result.eval_loss_after)}"
    path = f"{result.precision}, {result.kernels} kernels"
    yield ""
    yield from _table(
        [
            ("held-out loss", "nothing held out" if result.eval_loss_after is None else held_out),
            ("training loss", _number(result.train_loss)),
            ("steps", steps),
            ("speed", f"{result.tokens_per_second:,.0f} tokens/s ({path})"),
            ("peak memory", format_size(result.peak_memory_bytes)),
            ("report", str(Path(result.output) / "report.html")),
            ("try it", f"snugfit generate {shlex.quote(result.output)}"),
        ]
    )


def dry_run(result: DryRun) -> Iterator[str]:
    columns = ", ".join(result.columns) or "none"
    if result.unused_columns:
        columns += f" (not used: {', '.join(result.unused_columns)})"
    faults = (
        f"{result.skipped:,} skipped, {result.truncated:,} cut, {result.duplicates:,} duplicates"
    )
    memory = format_size(result.predicted_peak_bytes) + ", with recomputation" * result.recompute
    yield from _table(
        [
            ("shape", result.shape),
            ("columns", columns),
            ("prompt format", result.prompt_format),
            ("examples", f"{result.examples:,} ({faults})"),
            ("tokens", f"{result.tokens:,}, of which {result.trained_tokens:,} are trained"),
            ("lengths", ", ".join(f"{name} {n:,}" for name, n in result.lengths.items())),
            ("held out", f"{result.held_out_examples:,} ({result.overlap:,} overlap training)"),
            ("fingerprint", result.fingerprint),
            ("steps", f"{result.steps:,}, in {result.precision}"),
            ("memory", f"about {memory}"),
        ]
    )
    for number, pieces in enumerate(result.previews, 1):
        yield f"\n--- example {number}, with the trained tokens {highlighted('marked')} ---"
        shown = ((printable(_excerpt(piece.text)), piece.trained) for piece in pieces)
        yield "".join(highlighted(text) if trained else text for text, trained in shown)


def evaluation(result: EvalResult) -> Iterator[str]:
    rows = []
    for score in result.models:
        row = {
            "model": score.model,
            "loss": _number(score.loss, ".4f"),
            "perplexity": _number(score.perplexity, ".5g"),
            "tokens": f"{score.tokens:,}",
            "size": format_size(score.bytes),
            "bits": _number(score.bits_per_weight, ".2f"),
            "tokens/s": f"{score.tokens_per_second:,.0f}",
        }
        if len(result.models) > 1:
            row |= {"KL": _number(score.kl, ".4f"), "top-1": _number(score.top1_agreement, ".1%")}
        if score.accuracy is not None:
            row |= {"accuracy": f"{score.accuracy:.1%}", "stopped": _number(score.stopped, ".1%")}
        rows.append(row)
    yield from _table([list(rows[0]), *(list(row.values()) for row in rows)])


def answers(result: GenerateResult) -> Iterator[str]:
    """One line for each prompt, so that the output lines up with the input."""
    return (one_line(output.text) for output in result.outputs)


def info(result: InfoResult) -> Iterator[str]:
    rows = [
        ("snugfit", f"{result.version} (Python {result.python}, PyTorch {result.torch})"),
        ("cpu", result.cpu),
        ("free memory", format_size(result.free_memory_bytes)),
        ("device", result.device),
        ("kernels", result.kernels_detail),
        ("precision", f"{result.precision} for a 4-bit base"),
    ]
    if model := result.model:
        sizes = (f"{format_size(size)} with {name}" for name, size in model.weight_bytes.items())
        rows += [
            ("model", model.name + (f" at {model.revision[:12]}" if model.revision else "")),
            ("architecture", f"{model.architecture}, run by {model.runs_on}"),
            ("parameters", f"{model.parameters:,} in {model.dtype}"),
            ("shape", f"{model.layers} layers, width {model.width}, {model.vocabulary:,} tokens"),
            ("context", _number(model.context_length, ",")),
            ("targets", ", ".join(model.targets)),
            ("weights", ", ".join(sizes)),
        ]
    if adapter := result.adapter:
        size = f"{adapter.parameters:,} parameters in {adapter.layers} layers"
        rows.append(("adapter", f"rank {adapter.rank}, alpha {adapter.alpha:g}, {size}"))
    if run := result.run:
        state = f"{run.results['steps']:,} steps" if run.results else "unfinished (see --resume)"
        rows.append(("run", f"{run.method} on {run.base} in {run.precision}, {state}"))
        if run.results and run.results["eval_loss_after"] is not None:
            losses = (_number(run.results[f"eval_loss_{when}"]) for when in ("before", "after"))
            rows.append(("held-out loss", " -> ".join(losses)))
    yield from _table(rows)


def _table(rows: Iterable[Sequence[str]]) -> Iterator[str]:
    cells = [[one_line(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        yield "  ".join(map(str.ljust, row, widths)).rstrip()


def _number(value: float | None, style: str = ".3f") -> str:
    return "-" if value is None else format(value, style)


def _excerpt(text: str) -> str:
    half = _LONGEST_EXCERPT // 2
    if len(text) <= _LONGEST_EXCERPT:
        return text
    return f"{text[:half]} (... {len(text) - 2 * half:,} more characters ...) {text[-half:]}"
