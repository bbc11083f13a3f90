"""A run from its loaded weights to its finished folder."""

import dataclasses
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import torch

from snugfit import hardware, ops
from snugfit.checkpoints.run import RunRecord
from snugfit.checkpoints.run_folder import EVENTS, RunFolder
from snugfit.checkpoints.weights import Whole
from snugfit.errors import SnugfitError
from snugfit.hardware import format_size
from snugfit.model import Batch
from snugfit.progress import log, progress
from snugfit.signals import Interrupted, deferred_signals
from snugfit.training.batches import shuffled_batches, steps_per_epoch
from snugfit.training.events import EventLog
from snugfit.training.job import Plan
from snugfit.training.learner import Learner
from snugfit.training.outputs import write_outputs
from snugfit.training.record import make_record
from snugfit.training.results import FinetuneResult
from snugfit.training.samples import Samples

_DIVERGED_NATS = 1.0


@dataclass
class Tally:
    """What a checkpoint holds besides the trainer's own state."""

    loss_before: float | None = None
    answers_before: list[str] = field(default_factory=list)
    tokens: int = 0
    trained_tokens: int = 0
    seconds: float = 0.0
    peak_memory_bytes: int = 0
    first_loss: float | None = None  # of the first step
    last_loss: float | None = None
    best_loss: float | None = None
    best_step: int | None = None
    evaluations_since_best: int = 0


class Training:
    """Every process runs this. All see the same losses, and rank 0 alone keeps the folder."""

    def __init__(self, plan: Plan, record: RunRecord, folder: RunFolder) -> None:
        if plan.lora:
            log.info("The frozen base is held in %d bits, %s.", plan.base_bits, plan.why_these_bits)
        if plan.is_sharded:
            from snugfit.training.sharded_learner import ShardedLearner

        self.learner = ShardedLearner(plan) if plan.is_sharded else Learner(plan)
        plan = self.learner.plan
        if (plan.base_bits, plan.precision) != (record.base_bits, record.precision):
            record = make_record(plan)  # the weights turned out to need finer ones
        self.plan, self.record, self.folder, self.group = plan, record, folder, plan.group
        each = f" in each of {self.group.size} processes" if self.group.size > 1 else ""
        log.info("Using %s%s, in %s.", ops.describe_kernels(plan.device), each, plan.precision)
        self.model, self.trainer = self.learner.model, self.learner.trainer
        self.events: EventLog | None = None
        self.tally = Tally()

    def run(self, resume: bool) -> FinetuneResult:
        self._announce()
        torch.manual_seed(self.plan.options.seed)
        if saved := self.group.broadcast(resume and self.folder.saved_steps()):
            self.tally = Tally(**self.trainer.load(self.folder.checkpoint(saved[-1])))
            samples = self._samples(len(self.tally.answers_before))
            log.info("Resuming after step %d.", saved[-1])
        else:
            samples = self._samples(self.plan.options.shown_samples)
            self.tally = Tally(self._held_out_loss(), samples.answers(self.model))
        if self.group.is_rank_0:
            self._begin(resume)
        self._train()
        return self._finish(samples)

    def _samples(self, count: int) -> Samples:
        """A sharded model would have to be gathered for every token of an answer."""
        return Samples(self.plan, count if self.group.is_rank_0 and not self.plan.is_sharded else 0)

    def _begin(self, resume: bool) -> None:
        self.folder.begin(self.record, resume)
        history = self.folder.rewind_metrics(self.trainer.steps_done)
        if self.plan.options.log:
            self.events = EventLog(self.folder.path / EVENTS)
            for row in [{"step": 0, "eval_loss": self.tally.loss_before}, *history]:
                self.events.add(row)

    def _announce(self) -> None:
        plan = self.plan
        trained = sum(p.numel() for p in self.model.parameters() if p.requires_grad)
        log.info(
            f"Training {trained:,} parameters ({plan.method}) for {plan.steps:,} steps on "
            f"{len(plan.train):,} examples, with {len(plan.held_out):,} held out."
        )
        peak = format_size(plan.predicted_peak_bytes)
        peak += " in each process" * (self.group.size > 1)
        log.info(f"Memory should peak near {peak}, in {plan.passes.describe()}.")

    def _train(self) -> None:
        plan, options, trainer = self.plan, self.plan.options, self.trainer
        done = trainer.steps_done
        batches = shuffled_batches(len(plan.train), options.batch_size, options.seed, done)
        saved_at = time.monotonic()
        with deferred_signals() as signals, progress("Training", plan.steps, "step", done) as bar:
            while not self._is_over():
                row = self._step(next(batches))
                # Clocks and signals differ between processes, and all must act alike.
                wishes = self.group.all_gather((list(signals), self._checkpoint_is_due(saved_at)))
                stops = [number for received, _ in wishes for number in received]
                save = bool(stops) or wishes[0][1]
                if self.group.is_rank_0:
                    self.folder.append_metrics(row, durable=save)
                if self.events:
                    self.events.add(row)
                if save:
                    self._save()
                    saved_at = time.monotonic()
                    stops += [number for each in self.group.all_gather(signals) for number in each]
                bar(1, self._status(row))
                if stops:
                    instead = " in place of --overwrite" if options.overwrite else ""
                    raise Interrupted(
                        f"Stopped and saved after step {trainer.steps_done} of {plan.steps}; "
                        f"repeat the command with --resume{instead} to go on.",
                        stops[0],
                    )

    def _step(self, indices: list[int]) -> dict[str, Any]:
        """Train on these examples, evaluate if it is time to, and return a row of metrics."""
        plan, tally = self.plan, self.tally
        started = time.perf_counter()
        step = self.learner.step(indices)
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
        if done == 1:
            tally.first_loss = step.loss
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

    def _held_out_loss(self) -> float | None:
        held_out = self.plan.held_out
        if not held_out:
            return None

        def batches() -> Iterator[Batch]:
            size = self.plan.options.batch_size  # so that no pass outgrows those of training
            with progress("Held-out loss", len(held_out), "example") as bar:
                for start in range(0, len(held_out), size):
                    indices = range(start, min(start + size, len(held_out)))
                    yield from self.learner.batches(held_out, indices)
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
        stored = self.tally
        if self.plan.options.samples is None:
            stored = dataclasses.replace(stored, answers_before=[])
        self.trainer.save(self.folder.checkpoint(done), dataclasses.asdict(stored))
        if self.group.is_rank_0:
            self.folder.keep_checkpoints(done, self.tally.best_step)

    def _peak_memory(self) -> int:
        if self.plan.device.type == "cuda":
            peak = torch.cuda.max_memory_reserved(self.plan.device)
        else:
            peak = hardware.peak_memory()
        return max(*self.group.all_gather(peak), self.tally.peak_memory_bytes)

    def _status(self, row: dict[str, Any]) -> str:
        loss = "step skipped" if row["skipped"] else f"loss {row['loss']:.3f}"
        speed = self.tally.tokens / self.tally.seconds
        return f"{loss}, {speed:,.0f} tokens/s, {format_size(row['memory_bytes'])}"

    def _refuse_divergence(self) -> None:
        """Overfitting raises only the held-out loss. Divergence raises that of the data too."""
        plan, before = self.plan, self.tally.first_loss
        first = next(shuffled_batches(len(plan.train), plan.options.batch_size, plan.options.seed))
        after = self.trainer.evaluate(self.learner.batches(plan.train, first))
        if before is not None and not after <= before + _DIVERGED_NATS:
            self._give_up(
                f"The training diverged, as the loss of its first batch rose from {before:.3g} to "
                f"{after:.3g}"
            )

    def _give_up(self, cause: str, other_remedy: str = "") -> NoReturn:
        if self.group.is_rank_0:
            self.folder.abandon_replacement()
        raise SnugfitError(
            f"{cause}, so no model was written; start again with --overwrite and a lower "
            f"--lr{other_remedy}."
        )

    def _finish(self, samples: Samples) -> FinetuneResult:
        plan, tally = self.plan, self.tally
        steps, skipped = self.trainer.steps_done, self.trainer.steps_skipped
        loss_after = tally.best_loss if plan.keep_best else tally.last_loss
        if skipped == steps or (plan.held_out and loss_after is None):
            self._give_up("The loss or its gradient is not finite", ", or --precision fp32")
        if skipped:
            log.warning(f"{skipped} of {steps} steps were not finite, and were skipped.")
        if steps < plan.steps:
            log.info(f"Stopped early after step {steps}: the held-out loss no longer fell.")
        if tally.best_step:
            self.trainer.load(self.folder.checkpoint(tally.best_step))
        rose = loss_after is not None and loss_after > (tally.loss_before or math.inf)
        if rose or loss_after is None:
            self._refuse_divergence()
        if rose:
            log.warning("The held-out loss rose; try a lower --lr, fewer steps or more data.")
        answers = samples.answers(self.model)
        metrics = list(self.folder.metrics()) if self.group.is_rank_0 else []
        result = FinetuneResult(
            output=str(Path(str(plan.options.output))),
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
            base_bits=plan.base_bits,
            precision=plan.precision,
            samples=samples.compare(tally.answers_before[: len(answers)], answers),
            processes=self.group.size,
            base_bytes=max(self.group.all_gather(self.learner.base_bytes())),
        )
        results = dataclasses.asdict(result)
        if plan.options.samples is None:
            results["samples"] = []  # they quote the data, and people upload run folders
        contents = self.model, plan.source.folder, self.record, results, metrics

        def write(whole: Whole) -> None:
            self.folder.finish(self.record, lambda to: write_outputs(to, *contents, whole), results)

        self.learner.lend_weights(write)
        return self.group.broadcast(result)


def _recent_loss(metrics: list[dict[str, Any]]) -> float | None:
    rows = [row for row in metrics if not row["skipped"]][-math.ceil(len(metrics) / 10) :]
    tokens = sum(row["trained_tokens"] for row in rows)
    return sum(row["loss"] * row["trained_tokens"] for row in rows) / tokens if tokens else None
