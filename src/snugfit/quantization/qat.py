"""Quantization-aware training, from calibrated weights. Checkpoints lie beside the output."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import fields, replace
from pathlib import Path
from typing import Any

import torch

from snugfit import hardware, ops
from snugfit.checkpoints.atomic import PARTIAL, explaining_failure
from snugfit.checkpoints.hub import model_identity
from snugfit.checkpoints.run_folder import RunFolder
from snugfit.data import Examples
from snugfit.errors import SnugfitError
from snugfit.model import LanguageModel
from snugfit.ops.formats.grouped import Grouped, blank
from snugfit.ops.specs import ACTIVATION_DTYPES
from snugfit.options.quantize import QuantizeOptions
from snugfit.options.scheme import Scheme
from snugfit.progress import log, progress
from snugfit.quantization.fake import FakeQuantized, fake_quantize
from snugfit.quantization.job import Job
from snugfit.quantization.text import CalibrationText
from snugfit.training.loop import Checkpointing, Hyperparameters, TrainingLoop
from snugfit.training.micro_batches import MicroBatching
from snugfit.training.objectives import Objective
from snugfit.training.objectives.distillation import Distillation
from snugfit.training.objectives.supervised import Supervised
from snugfit.training.trainer_checkpoint import read_state

NamedWeights = Iterable[tuple[str, Grouped]]

_TOKENS_AT_ONCE = 2048
_WARMUP = 0.05
_BYTES_A_WEIGHT = 20  # at least, without --rank
_LAST_LOSSES = 5
_DIVERGED_NATS = 1.0
# These change neither the start nor the updates. The model and the data are known by content.
_INERT = {"model", "output", "data", "config", "overwrite", "resume", "save_minutes"}
_INERT |= {"micro_batch", "device", "verify"}
_INERT |= {"max_length", "encoding", "special_tokens"}  # these show in the data's fingerprint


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
        if saved and not (job.options.resume or job.options.overwrite):
            raise SnugfitError(
                f"{self.folder.path} holds an unfinished training; add --resume to continue it, "
                "or --overwrite to start again."
            )
        if job.options.resume and not saved:
            log.warning(f"{self.folder.path} has no checkpoint, so training starts afresh.")
        self.step = saved[-1] if saved and job.options.resume else 0  # to resume after
        self.notes = _read_notes(self.folder.checkpoint(self.step)) if self.step else {}

    def text(self, job: Job) -> CalibrationText:
        """The text to train on. A training without `own_text` takes any model for untuned."""
        if not self.step or self.notes["own_text"] or job.options.data is not None:
            return job.text
        precision = job.stored.precision if job.stored.adapter else "auto"
        untuned = replace(job.stored, record=None, is_fine_tuned=False, precision=precision)
        return CalibrationText(untuned, job.tokenizer, job.options, job.device)

    def schemes(self, settings: Mapping[str, Any]) -> dict[str, Scheme] | None:
        """Those of the training to resume, if there is one. It must have had these `settings`."""
        if not self.step:
            return None
        if changed := [key for key in settings if settings[key] != self.notes["settings"][key]]:
            raise SnugfitError(
                f"Cannot resume: the training in {self.folder.path} had another "
                f"{changed[0].replace('_', '-')}; repeat its command, or use --overwrite instead."
            )
        return {name: Scheme.parse(text) for name, text in self.notes["schemes"].items()}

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
        return all("schemes" in read_state(each).get("extra", ()) for each in saved)


def _read_notes(checkpoint: Path) -> dict[str, Any]:
    """What `trained` keeps in a checkpoint. An option that it lacks counts as its default."""
    notes = {"own_text": False} | read_state(checkpoint)["extra"]
    defaults = {field.name: str(field.default) for field in fields(QuantizeOptions)}
    return notes | {"settings": defaults | notes["settings"]}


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
    start: Callable[[Mapping[str, Scheme]], NamedWeights],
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
        for name, weight in blanks if checkpoints.step else start(linears):
            starts[name] = weight
            advance()
    student = source.whole(without=set(schemes))
    student.precision = ops.choose_precision(options.precision, job.device, False, trains_base=True)
    for name, weight in tables.items():
        source.layers[name].hold(weight.to(job.device))
    torch.manual_seed(options.seed)
    fakes = {
        name: FakeQuantized(each.to(job.device), None, options.rank)
        for name, each in starts.items()
    }
    for name, fake in fakes.items():
        fake_quantize(source.layers[name], fake, ACTIVATION_DTYPES[student.precision])
    notes = checkpoints.notes or {
        "settings": settings_of(job, examples),
        "own_text": True,
        "schemes": {name: str(scheme) for name, scheme in schemes.items()},
        "lr": options.lr or statistics.median(fake.usual_rate() for fake in fakes.values()),
    }
    _train(job, student, examples, checkpoints, notes)
    yield from tables.items()
    yield from ((name, fake.packed()) for name, fake in fakes.items())


def _train(
    job: Job, student: LanguageModel, examples: Examples, saved: Checkpoints, notes: dict[str, Any]
) -> None:
    options = job.options
    objective: Objective = Supervised()
    if options.loss == "distill":
        objective = Distillation(job.stored.load(student.precision, options.device))
    hyper = Hyperparameters(
        steps=options.steps,
        batch_size=options.batch_size,
        lr=notes["lr"],
        schedule="cosine",
        warmup=math.ceil(_WARMUP * options.steps),
        weight_decay=0.0,
        clip=1.0,
        seed=options.seed,
    )
    batching = MicroBatching(options.micro_batch, _TOKENS_AT_ONCE, options.rank is not None)
    checkpointing = Checkpointing(saved.folder, options.save_minutes)
    loop = TrainingLoop(student, job.device, objective, examples, hyper, batching, checkpointing)
    if saved.step:
        loop.resume(saved.step)
    else:
        saved.remove()  # of an earlier training, now that this one is sure to start
    log.info(f"Training for {hyper.steps:,} steps at a peak rate of {hyper.lr:.2g}.")
    history: list[dict[str, Any]] = []
    loop.run(notes, lambda metrics, _: history.append(metrics))
    losses = [metrics["loss"] for metrics in history if metrics["loss"] is not None]
    if losses and (last := statistics.fmean(losses[-_LAST_LOSSES:])) > 2 * losses[0]:
        rise = f"The loss rose from {losses[0]:.3g} to {last:.3g}"
        if last > losses[0] + _DIVERGED_NATS:
            raise SnugfitError(f"{rise}, so no model was written; start again with a lower --lr.")
        log.warning("%s; check the model with `snugfit eval`, and try a lower --lr.", rise)
