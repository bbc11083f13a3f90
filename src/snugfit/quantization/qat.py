"""Quantization-aware training, from calibrated weights. Checkpoints lie beside the output."""

import math
import statistics
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from snugfit import hardware, ops
from snugfit.checkpoints.atomic import PARTIAL, explaining_failure
from snugfit.checkpoints.hub import model_identity
from snugfit.checkpoints.run_folder import RunFolder
from snugfit.data import Examples
from snugfit.errors import SnugfitError
from snugfit.model import Batch, LanguageModel
from snugfit.ops.formats.grouped import Grouped, blank
from snugfit.ops.specs import ACTIVATION_DTYPES
from snugfit.options.scheme import Scheme
from snugfit.progress import log, progress
from snugfit.quantization.distillation import divergences
from snugfit.quantization.fake import FakeQuantized, fake_quantize
from snugfit.quantization.job import Job
from snugfit.quantization.text import CalibrationText
from snugfit.signals import Interrupted, deferred_signals
from snugfit.training import checkpoint
from snugfit.training.batches import passes_by_examples, passes_by_tokens, shuffled_batches
from snugfit.training.trainer import Trainer

Packed = Iterable[tuple[str, Grouped]]

_TOKENS_AT_ONCE = 2048
_WARMUP = 0.05
_BYTES_A_WEIGHT = 20  # at least, without --rank
_LAST_LOSSES = 5
_DIVERGED_NATS = 1.0
# These change neither the start nor the updates. The model and the data are known by content.
_INERT = {"model", "output", "data", "config", "overwrite", "resume", "save_minutes"}
_INERT |= {"micro_batch", "device", "verify", "max_length"}  # the last shows in the fingerprint


class Checkpoints:
    def __init__(self, job: Job) -> None:
        target = job.output.path.resolve()
        self.folder = RunFolder(target.with_name(f"{target.name}.qat"))
        with explaining_failure(self.folder.path):
            saved, is_ours = self.folder.saved_steps(), self._is_ours()
        if not is_ours:
            raise SnugfitError(
                f"Checkpoints would go in {self.folder.path}, which holds something else; "
                "move it, or choose another output."
            )
        self.last = self.folder.checkpoint(saved[-1]) if saved else None
        if self.last and not (job.options.resume or job.options.overwrite):
            raise SnugfitError(
                f"{self.folder.path} holds an unfinished training; add --resume to continue it, "
                "or --overwrite to start again."
            )
        if not job.options.resume:
            self.last = None
        elif not self.last:
            log.warning(f"{self.folder.path} has no checkpoint, so training starts afresh.")

    def text(self, job: Job) -> CalibrationText:
        """That of the training to resume. Without `own_text`, it took any model for untuned."""
        if not self.last or job.options.data is not None:
            return job.text
        if "own_text" in checkpoint.read_state(self.last)["extra"]:
            return job.text
        precision = job.stored.precision if job.stored.adapter else "auto"
        untuned = replace(job.stored, record=None, is_fine_tuned=False, precision=precision)
        return CalibrationText(untuned, job.tokenizer, job.options, job.device)

    def schemes(self, settings: Mapping[str, Any]) -> dict[str, Scheme] | None:
        """Those of the training to resume, if there is one."""
        if self.last is None:
            return None
        extra = checkpoint.read_state(self.last)["extra"]
        for key, value in extra["settings"].items():  # an option that is newer had no part in it
            if key in settings and settings[key] != value:
                raise SnugfitError(
                    f"Cannot resume: the training in {self.folder.path} had another "
                    f"{key.replace('_', '-')}; repeat its command, or use --overwrite instead."
                )
        return {name: Scheme.parse(text) for name, text in extra["schemes"].items()}

    def remove(self) -> None:
        self.folder.tidy()
        self.folder.remove_if_empty()

    def _is_ours(self) -> bool:
        """Whether `remove` would lose nothing but checkpoints of this kind."""
        outer, inner = self.folder.path, self.folder.checkpoint(0).parent
        saved = [self.folder.checkpoint(step) for step in self.folder.saved_steps()]
        if any(each.exists() and not each.is_dir() for each in (outer, inner)):
            return False
        others = {*outer.glob("*"), *inner.glob("*")} - {inner, *saved}
        if any(each.suffix != PARTIAL and each.name != ".DS_Store" for each in others):
            return False
        return all("schemes" in checkpoint.read_state(each).get("extra", ()) for each in saved)


def settings_of(job: Job, examples: Examples) -> dict[str, Any]:
    options = {key: str(value) for key, value in vars(job.options).items() if key not in _INERT}
    adapter = job.stored.adapter.matrices.values() if job.stored.adapter else ()
    tuned = sum(float(part.double().abs().sum()) for pair in adapter for part in pair)
    identity = f"{model_identity(job.stored.base.folder)} {tuned:.9g}"
    return options | {"model": identity, "data": examples.fingerprint}


def trained(
    job: Job,
    examples: Examples,
    schemes: Mapping[str, Scheme],
    start: Callable[[Mapping[str, Scheme]], Packed],
    checkpoints: Checkpoints,
) -> Iterator[tuple[str, Grouped]]:
    """`start` quantizes the layers that it is given, for training to begin from."""
    options, source = job.options, job.source
    linears = {name: scheme for name, scheme in schemes.items() if name in source.linears}
    needed = _BYTES_A_WEIGHT * sum(math.prod(source.linears[name]) for name in linears)
    if job.device.type == "cpu" and not options.rank and needed > (free := hardware.free_memory()):
        log.warning(
            f"Training needs over {hardware.format_size(needed)}, and {hardware.format_size(free)} "
            "is free; --rank 32 takes far less."
        )
    tables = dict(start({name: each for name, each in schemes.items() if name not in linears}))
    blanks = ((name, blank(source.linears[name], each)) for name, each in linears.items())
    starts = {}
    with progress("Calibrating", len(linears), "tensor") as advance:
        for name, weight in blanks if checkpoints.last else start(linears):
            starts[name] = weight
            advance()
    student = source.whole(without=set(schemes))
    student.precision = ops.choose_precision(options.precision, job.device, False, trains_base=True)
    student.recompute = options.rank is not None
    for name, weight in tables.items():
        source.layers[name].hold(weight.to(job.device))
    torch.manual_seed(options.seed)
    fakes = {
        name: FakeQuantized(each.to(job.device), None, options.rank)
        for name, each in starts.items()
    }
    for name, fake in fakes.items():
        fake_quantize(source.layers[name], fake, ACTIVATION_DTYPES[student.precision])
    extra = {
        "settings": settings_of(job, examples),
        "own_text": True,
        "schemes": {name: str(scheme) for name, scheme in schemes.items()},
        "lr": options.lr or statistics.median(fake.usual_rate() for fake in fakes.values()),
    }
    if checkpoints.last:
        extra = checkpoint.read_state(checkpoints.last)["extra"]
    _train(job, student, examples, checkpoints, extra)
    yield from tables.items()
    yield from ((name, fake.packed()) for name, fake in fakes.items())


def _train(
    job: Job, student: LanguageModel, examples: Examples, saved: Checkpoints, extra: dict[str, Any]
) -> None:
    options = job.options
    loss: Callable[[Batch], torch.Tensor] = student.token_losses
    if options.loss == "distill":
        loss = partial(divergences, student, job.stored.load(student.precision, options.device))
    trainer = Trainer(
        student,
        loss,
        lr=extra["lr"],
        steps=options.steps,
        schedule="cosine",
        warmup=math.ceil(_WARMUP * options.steps),
        weight_decay=0.0,
        precision=student.precision,
    )
    if saved.last:
        trainer.load(saved.last)
        log.info("Resuming after step %d.", trainer.steps_done)
    else:
        saved.remove()  # of an earlier training, now that this one is sure to start
    log.info(f"Training for {options.steps:,} steps at a peak rate of {extra['lr']:.2g}.")
    done, saved_at, losses = trainer.steps_done, time.monotonic(), []
    batches = shuffled_batches(len(examples), options.batch_size, options.seed, done)
    with deferred_signals() as signals, progress("Training", options.steps, "step", done) as bar:
        while trainer.steps_done < options.steps:
            batch = examples.subset(next(batches))
            passes = passes_by_tokens(batch.lengths.tolist(), _TOKENS_AT_ONCE)
            if options.micro_batch:
                passes = passes_by_examples(len(batch), options.micro_batch)
            step = trainer.step(Batch.pack(batch.subset(each), job.device) for each in passes)
            losses += [] if step.loss is None else [step.loss]
            bar(1, "step skipped" if step.loss is None else f"loss {step.loss:.4f}")
            if stop := list(signals) or time.monotonic() - saved_at >= 60 * options.save_minutes:
                trainer.save(saved.folder.checkpoint(trainer.steps_done), extra)
                saved.folder.keep_checkpoints(trainer.steps_done)
                saved_at = time.monotonic()
            if stop and signals:
                raise Interrupted(
                    f"Stopped and saved after step {trainer.steps_done} of {options.steps}; "
                    "repeat the command with --resume to go on.",
                    signals[0],
                )
    if trainer.steps_skipped:
        log.warning(f"{trainer.steps_skipped} steps were not finite, and were skipped.")
    if losses and (last := statistics.fmean(losses[-_LAST_LOSSES:])) > 2 * losses[0]:
        rise = f"The loss rose from {losses[0]:.3g} to {last:.3g}"
        if last > losses[0] + _DIVERGED_NATS:
            raise SnugfitError(f"{rise}, so no model was written; start again with a lower --lr.")
        log.warning("%s; check the model with `snugfit eval`, and try a lower --lr.", rise)
