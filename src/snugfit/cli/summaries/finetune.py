"""What `finetune` prints."""

import shlex
from collections.abc import Iterator
from pathlib import Path

from snugfit.cli.summaries import excerpt, number, table
from snugfit.cli.terminal import highlighted, printable
from snugfit.hardware import format_duration, format_size
from snugfit.text.examples import counted
from snugfit.verbs.finetune.results import DryRun, FinetuneResult, Piece


def summary(result: FinetuneResult | DryRun) -> Iterator[str]:
    return _dry_run(result) if isinstance(result, DryRun) else _run(result)


def _run(result: FinetuneResult) -> Iterator[str]:
    for sample in result.samples:
        parts = ("prompt", "before", "after", "expected")
        yield ""
        yield from table((part, excerpt(getattr(sample, part).strip())) for part in parts)
    steps = f"{result.steps:,} in {format_duration(result.seconds)}"
    steps += f", {result.skipped_steps} skipped" * bool(result.skipped_steps)
    steps += f"; kept step {result.best_step}, the best" * bool(result.best_step)
    held_out = f"{number(result.eval_loss_before)} -> {number(result.eval_loss_after)}"
    path = f"{result.base_bits}-bit base, {result.precision}, {result.kernels} kernels"
    several = result.processes > 1
    path += f", {result.processes} processes" * several
    yield ""
    yield from table(
        [
            ("held-out loss", "nothing held out" if result.eval_loss_after is None else held_out),
            ("training loss", number(result.train_loss)),
            ("steps", steps),
            ("speed", f"{result.tokens_per_second:,.0f} tokens/s ({path})"),
            ("peak memory", format_size(result.peak_memory_bytes) + " in a process" * several),
            ("report", str(Path(result.output) / "report.html")),
            ("try it", f"snugfit generate {shlex.quote(result.output)}"),
        ]
    )


def _dry_run(result: DryRun) -> Iterator[str]:
    columns = ", ".join(result.columns) or "none"
    if result.unused_columns:
        columns += f" (not used: {', '.join(result.unused_columns)})"
    faults = (
        f"{result.skipped:,} skipped, {result.truncated:,} cut, {result.duplicates:,} duplicates"
    )
    memory = format_size(result.predicted_peak_bytes) + ", which does not fit" * (not result.fits)
    memory += f", with recomputation of {result.recompute_layers} layers" * result.recompute
    seconds = result.predicted_seconds
    special = {"special tokens": result.special_tokens, "quoted as text": result.quoted_tokens}
    yield from table(
        [
            ("shape", result.shape),
            ("columns", columns),
            ("prompt format", result.prompt_format),
            ("examples", f"{result.examples:,} ({faults})"),
            ("tokens", f"{result.tokens:,}, of which {result.trained_tokens:,} are trained"),
            *((name, counted(counts)) for name, counts in special.items() if counts),
            ("lengths", ", ".join(f"{name} {n:,}" for name, n in result.lengths.items())),
            ("held out", f"{result.held_out_examples:,} ({result.overlap:,} overlap training)"),
            ("fingerprint", result.fingerprint),
            ("steps", f"{result.steps:,}, in {result.precision}"),
            ("base", f"{result.base_bits} bits"),
            ("memory", f"about {memory}"),
            ("duration", f"about {format_duration(seconds)} in steps" if seconds else "not known"),
        ]
    )
    for index, pieces in enumerate(result.previews, 1):
        yield f"\n--- example {index}, with the trained tokens {highlighted('marked')} ---"
        shown = (
            (printable(excerpt(_with_quotes_marked(piece))), piece.trained) for piece in pieces
        )
        yield "".join(highlighted(text) if trained else text for text, trained in shown)


def _with_quotes_marked(piece: Piece) -> str:
    text = piece.text
    for start, end in reversed(piece.quoted):
        text = f"{text[:start]}(as text: {text[start:end]}){text[end:]}"
    return text
