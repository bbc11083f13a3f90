"""A run from its loaded weights to its finished folder."""

import dataclasses
import math
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch

from snugfit import hardware, ops
from snugfit.errors import SnugfitError
from snugfit.files.run import RunRecord
from snugfit.files.run_folder import EVENTS, RunFolder
from snugfit.hardware import format_size
from snugfit.model import Batch, add_lora, apply_adapter, load_model
from snugfit.progress import log, progress
from snugfit.report.events import EventLog
from snugfit.text import Examples
from snugfit.training.batches import shuffled_batches, steps_per_epoch
from snugfit.training.signals import Interrupted, deferred_signals
from snugfit.training.trainer import Trainer
from snugfit.verbs.finetune.outputs import write_outputs
from snugfit.verbs.finetune.plan import Plan
from snugfit.verbs.finetune.results import FinetuneResult
from snugfit.verbs.finetune.samples import Samples


@dataclass
class Tally:
    """What a checkpoint holds besides the trainer's own state."""

    loss_before: float | None = None
    answers_before: list[str] = field(default_factory=list)
    tokens: int = 0
    trained_tokens: int = 0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    last_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0


class Training:
    def __init__(self, plan: Plan, record: RunRecord, folder: RunFolder) -> None:
        self.plan, self.record, self.folder = plan, record, folder
        options = plan.options
        log.info("Using %s, in %s.", ops.describe_kernels(plan.device), plan.precision)
        self.model = load_model(plan.source.folder, options.method, plan.precision, plan.device)
        if plan.lora and plan.adapter:
            apply_adapter(self.model, dataclasses.replace(plan.adapter, settings=plan.lora))
        elif plan.lora:
            add_lora(self.model, plan.lora, seed=options.seed)
        self.model.recompute = plan.passes.recompute
        self.model.recomputed_layers = plan.passes.recompute_layers
        self.trainer = Trainer(
            self.model,
            self.model.token_losses,
            lr=plan.lr,
            steps=plan.steps,
            schedule=options.schedule,
            warmup=plan.warmup,
            weight_decay=options.weight_decay,
            clip=options.clip,
            precision=plan.precision,
        )
        self.samples = Samples(plan, options.samples)
        self.tally = Tally()

    def run(self, resume: bool) -> FinetuneResult:
        self._announce()
        torch.manual_seed(self.plan.options.seed)
        if resume and (saved := self.folder.saved_steps()):
            self.tally = Tally(**self.trainer.load(self.folder.checkpoint(saved[-1])))
            self.samples = Samples(self.plan, len(self.tally.answers_before))
            log.info("Resuming after step %d.", saved[-1])
        else:
            self.tally = Tally(self._held_out_loss(), self.samples.answers(self.model))
        self.folder.begin(self.record, resume)
        self._train()
        return self._finish()

    def _announce(self) -> None:
        plan = self.plan
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        log.info(
            f"Training {trained:,} parameters ({plan.options.method}) for {plan.steps:,} steps on "
            f"{len(plan.train):,} examples, with {len(plan.held_out):,} held out."
        )
        peak = format_size(plan.predicted_peak_bytes)
        log.info(f"Memory should peak near {peak}, in {plan.passes.describe()}.")

    def _train(self) -> None:
        plan, options, trainer = self.plan, self.plan.options, self.trainer
        history = self.folder.rewind_metrics(trainer.steps_done)
        events = EventLog(self.folder.path / EVENTS) if options.log else None
        if events:
            for row in [{"step": 0, "eval_loss": self.tally.loss_before}, *history]:
                events.add(row)
        done = trainer.steps_done
        batches = shuffled_batches(len(plan.train), options.batch_size, options.seed, done)
        saved_at = time.monotonic()
        with deferred_signals() as signals, progress("Training", plan.steps, "step", done) as bar:
            while not self._is_over():
                row = self._step(next(batches))
                save = bool(signals) or self._checkpoint_is_due(saved_at)
                self.folder.append_metrics(row, durable=save)
                if events:
                    events.add(row)
                if save:
                    self._save()
                    saved_at = time.monotonic()
                bar(1, self._status(row))
                if signals and save:
                    raise Interrupted(
                        f"Stopped and saved after step {trainer.steps_done} of {plan.steps}; "
                        "repeat the command with --resume to go on.",
                        signals[0],
                    )

    def _step(self, indices: list[int]) -> dict[str, Any]:
        """Train on these examples, evaluate if it is time to, and return a row of metrics."""
        plan, tally = self.plan, self.tally
        started = time.perf_counter()
        step = self.trainer.step(self._micro_batches(plan.train, indices))
        seconds = time.perf_counter() - started
        done = self.trainer.steps_done
        row = {
            "step": done,
            "epoch": round(done / steps_per_epoch(len(plan.train), plan.options.batch_size), 4),
            **dataclasses.asdict(step),
            "tokens": int(plan.train.lengths[indices].sum()),
            "trained_tokens": int(plan.train.trained_lengths[indices].sum()),
            "seconds": seconds,
            "memory_bytes": hardware.resident_memory(),
        }
        tally.tokens += row["tokens"]
        tally.trained_tokens += row["trained_tokens"]
        tally.seconds += seconds
        if plan.held_out and (
            done == plan.steps or (plan.eval_every and done % plan.eval_every == 0)
        ):
            row["eval_loss"] = tally.last_loss = self._held_out_loss()
            self._rank(tally.last_loss)
        return row

    def _rank(self, loss: float | None) -> None:
        tally = self.tally
        tally.evaluations_since_best += 1
        best = math.inf if tally.best_loss is None else tally.best_loss
        if self.plan.keep_best and loss is not None and loss < best:
            tally.best_loss, tally.best_step = loss, self.trainer.steps_done
            tally.evaluations_since_best = 0

    def _micro_batches(self, examples: Examples, indices: Sequence[int]) -> Iterator[Batch]:
        for positions in self.plan.passes.split(examples.lengths[list(indices)].tolist()):
            yield Batch.pack([examples[indices[i]] for i in positions], self.plan.device)

    def _held_out_loss(self) -> float | None:
        held_out = self.plan.held_out
        if not held_out:
            return None

        def batches() -> Iterator[Batch]:
            size = self.plan.options.batch_size  # so that no pass outgrows those of training
            with progress("Held-out loss", len(held_out), "example") as bar:
                for start in range(0, len(held_out), size):
                    indices = range(start, min(start + size, len(held_out)))
                    yield from self._micro_batches(held_out, indices)
                    bar(len(indices))

        loss = self.trainer.evaluate(batches())
        return loss if math.isfinite(loss) else None

    def _is_over(self) -> bool:
        patience = self.plan.options.patience or math.inf
        return (
            self.trainer.steps_done >= self.plan.steps
            or self.tally.evaluations_since_best >= patience
        )

    def _checkpoint_is_due(self, saved_at: float) -> bool:
        options, done = self.plan.options, self.trainer.steps_done
        return (
            self._is_over()
            or done == self.tally.best_step
            or (options.save_every is not None and done % options.save_every == 0)
            or time.monotonic() - saved_at >= 60 * options.save_minutes
        )

    def _save(self) -> None:
        done = self.trainer.steps_done
        self.tally.peak_memory_bytes = self._peak_memory()
        self.trainer.save(self.folder.checkpoint(done), dataclasses.asdict(self.tally))
        self.folder.keep_checkpoints(done, self.tally.best_step)

    def _peak_memory(self) -> int:
        if self.plan.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self.plan.device)
        else:
            peak = hardware.peak_memory()
        return max(peak, self.tally.peak_memory_bytes)

    def _status(self, row: dict[str, Any]) -> str:
        loss = "step skipped" if row["skipped"] else f"loss {row['loss']:.3f}"
        speed = self.tally.tokens / self.tally.seconds
        return f"{loss}, {speed:,.0f} tokens/s, {format_size(row['memory_bytes'])}"

    def _finish(self) -> FinetuneResult:
        plan, tally = self.plan, self.tally
        steps, skipped = self.trainer.steps_done, self.trainer.steps_skipped
        loss_after = tally.best_loss if plan.keep_best else tally.last_loss
        if skipped == steps or (plan.held_out and loss_after is None):
            raise SnugfitError(
                "The loss or its gradient is not finite, so no model was written; start again "
                "with a lower --lr, or with --precision fp32."
            )
        if skipped:
            log.warning(f"{skipped} of {steps} steps were not finite, and were skipped.")
        if steps < plan.steps:
            log.info(f"Stopped early after step {steps}: the held-out loss no longer fell.")
        if loss_after and tally.loss_before and loss_after > tally.loss_before:
            log.warning("The held-out loss rose; try a lower --lr, fewer steps or more data.")
        if tally.best_step:
            self.trainer.load(self.folder.checkpoint(tally.best_step))
        samples = self.samples.compare(tally.answers_before, self.samples.answers(self.model))
        metrics = list(self.folder.metrics())
        result = FinetuneResult(
            output=str(self.folder.path),
            steps=steps,
            skipped_steps=skipped,
            best_step=tally.best_step,
            tokens=tally.tokens,
            trained_tokens=tally.trained_tokens,
            seconds=tally.seconds,
            tokens_per_second=tally.tokens / tally.seconds,
            peak_memory_bytes=self._peak_memory(),
            train_loss=_recent_loss(metrics),
            eval_loss_before=tally.loss_before,
            eval_loss_after=loss_after,
            kernels=ops.kernels(plan.device),
            precision=plan.precision,
            samples=samples,
        )
        results = dataclasses.asdict(result)

        def write(folder: Path) -> None:
            write_outputs(folder, self.model, plan.source.folder, self.record, results, metrics)

        self.folder.finish(self.record, write, results)
        return result


def _recent_loss(metrics: list[dict[str, Any]]) -> float | None:
    rows = [row for row in metrics if not row["skipped"]][-math.ceil(len(metrics) / 10) :]
    tokens = sum(row["trained_tokens"] for row in rows)
    return sum(row["loss"] * row["trained_tokens"] for row in rows) / tokens if tokens else None
