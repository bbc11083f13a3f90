"""`finetune`: check everything that can be checked, then load the weights and train."""

import shlex
from collections.abc import Iterator
from contextlib import ExitStack, nullcontext
from pathlib import Path

import torch

from snugfit import ops
from snugfit.checkpoints.output import refuse_to_replace
from snugfit.checkpoints.run import RunRecord, is_run, read_record
from snugfit.checkpoints.run_folder import RunFolder
from snugfit.commands.cli.tables import excerpt, number, table
from snugfit.commands.cli.terminal import highlighted, printable
from snugfit.commands.dry_run import preview
from snugfit.data.examples import counted
from snugfit.hardware import format_duration, format_size
from snugfit.model import choose_device
from snugfit.options.finetune import FinetuneOptions
from snugfit.progress import log
from snugfit.training.distributed.launch import launch, needs_launching
from snugfit.training.distributed.process_group import ProcessGroup, expected_group, joined
from snugfit.training.events import require_tensorboard
from snugfit.training.job import agreed, make_plan
from snugfit.training.loop import Training
from snugfit.training.record import (
    make_record,
    refuse_differences,
    refuse_other_jobs,
    warn_of_new_machine,
)
from snugfit.training.results import DryRun, FinetuneResult, Piece
from snugfit.training.start import with_harmless_base

_REMEDY = "repeat the command with --resume to go on from the last checkpoint"


@ops.releasing_buffers()
def finetune(options: FinetuneOptions) -> FinetuneResult | DryRun:
    device = choose_device(options.device)
    group = expected_group(options.processes, device)
    if options.dry_run:
        # torchrun's processes all come here, and each must time its own GPU.
        with nullcontext() if needs_launching(group) else joined(group, device, "try again"):
            return preview(make_plan(options, group))
    if options.log == "tensorboard":
        require_tensorboard()
    if needs_launching(group):
        return launch(group, finetune, options.with_listed_rows(), _REMEDY)
    with joined(group, device, _REMEDY), ExitStack() as lock:
        return _run(options, group, lock)


def _run(options: FinetuneOptions, group: ProcessGroup, lock: ExitStack) -> FinetuneResult:
    assert options.output is not None
    folder = RunFolder(Path(options.output))
    previous, replaces = group.on_rank_0(lambda: _claim(folder, options, lock))
    # NCCL takes its buffers at first use: the plan must count them, and a pass may leave no room.
    group.all_reduce([torch.zeros(1, device=choose_device(options.device))])
    plan = agreed(make_plan(options, group, previous))
    if replaces:
        refuse_to_replace(folder.path, [*options.inputs, *plan.start.folders])
    record, own_folder = make_record(plan), folder.replacement if replaces else folder
    refuse_other_jobs(group.all_gather(record))
    if previous:
        refuse_differences(previous, record, own_folder.path)
    elif options.resume:
        log.info("There is no run in %s yet, so it starts from the beginning.", folder.path)

    if previous and previous.results is not None:
        log.info("The run in %s has already finished.", folder.path)
        result = FinetuneResult.from_json({**previous.results, "output": str(folder.path)})
    else:
        if previous:
            warn_of_new_machine(previous, record)
        else:
            plan = with_harmless_base(plan)
        result = Training(plan, record, own_folder).run(resume=previous is not None)
    group.on_rank_0(folder.take_replacement if replaces else folder.tidy)
    return result


def _claim(
    folder: RunFolder, options: FinetuneOptions, lock: ExitStack
) -> tuple[RunRecord | None, bool]:
    """Lock the folder. Returns the run to resume, and whether it is to replace another."""
    folder.existing(options.resume, options.overwrite)  # before a lock file is put there
    folder.refuse_to_lie_in(options.files)
    lock.enter_context(folder.locked())
    previous = folder.existing(options.resume, options.overwrite)
    if previous and options.overwrite:
        refuse_to_replace(folder.path, options.inputs)
        return None, True
    if is_run(folder.replacement.path):
        return read_record(folder.replacement.path), True
    return previous, False


def summary(result: FinetuneResult | DryRun) -> Iterator[str]:
    return _dry_run(result) if isinstance(result, DryRun) else _finished(result)


def _finished(result: FinetuneResult) -> Iterator[str]:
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
