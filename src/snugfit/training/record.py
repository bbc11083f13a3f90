"""Recording a plan, and telling whether a recorded run may be resumed with it."""

import dataclasses
import hashlib
import os
from pathlib import Path

import torch

from snugfit import __version__, hardware, ops
from snugfit.checkpoints.adapter import Adapter
from snugfit.checkpoints.hub import find_model, model_identity
from snugfit.checkpoints.run import Base, RunRecord
from snugfit.errors import SnugfitError
from snugfit.options.declared import flag
from snugfit.progress import log
from snugfit.training.job import Plan

# A change in any of these changes how sums are rounded.
_ROUNDING = ("kernels", "threads", "processes", "micro_batch", "pass_tokens", "torch", "snugfit")


def make_record(plan: Plan) -> RunRecord:
    """Downloads the weights if need be, since the base is known by their digest."""
    options, lora = plan.options, plan.lora
    assert options.output is not None
    source = find_model(plan.source.name, plan.source.revision)
    return RunRecord(
        base=Base(source.name, source.revision, model_identity(source.folder)),
        method=plan.method,
        base_bits=plan.base_bits,
        precision=plan.precision,
        prompt_format=plan.tokenizer.format.to_json(),
        columns=dataclasses.asdict(plan.columns),
        max_length=plan.max_length,
        settings={
            "method": plan.method,
            "rank": lora and lora.rank,
            "alpha": lora and lora.alpha,
            "dropout": lora and lora.dropout,
            "targets": lora and (_joined(lora.targets) or None),
            "precision": plan.precision,
            "max_length": plan.max_length,
            "steps": plan.steps,
            "batch_size": options.batch_size,
            "lr": plan.lr,
            "schedule": options.schedule,
            "warmup": plan.warmup,
            "weight_decay": options.weight_decay,
            "clip": options.clip,
            "seed": options.seed,
            "eval_every": plan.eval_every,
            "keep_best": plan.keep_best,
            "patience": options.patience,
        },
        data={
            "files": options.files,
            "files_from_run": [_seen_from(Path(options.output), each) for each in options.files],
            "starting_adapter": plan.adapter and _digest(plan.adapter),
            "shape": plan.examples.summary.shape,
            "columns": list(plan.examples.summary.used),
            "skipped": plan.examples.skipped,
            "truncated": plan.examples.truncated,
            "training_examples": len(plan.train),
            "held_out_examples": len(plan.held_out),
            "fingerprint": plan.examples.fingerprint,
            "held_out_fingerprint": plan.held_out.fingerprint,
        },
        execution={
            "device": str(plan.device),
            "cpu": hardware.cpu_name(),
            "kernels": ops.describe_kernels(plan.device),
            "threads": torch.get_num_threads(),
            "processes": plan.group.size,
            "shard": options.shard,
            **dataclasses.asdict(plan.passes),
            "memory": options.memory_bytes,
            "predicted_peak_bytes": plan.predicted_peak_bytes,
            "torch": str(torch.__version__),
            "snugfit": __version__,
        },
    )


def refuse_differences(was: RunRecord, now: RunRecord, folder: Path) -> None:
    if differences := _differences(was, now):
        raise SnugfitError(
            f"Cannot resume {folder}: {'; '.join(differences)}. Repeat its first command, or "
            "start a new run in another folder."
        )


def refuse_other_jobs(records: list[RunRecord]) -> None:
    """`records` are those of all processes, whose machines may hold other files by one name."""
    for rank, record in enumerate(records):
        differences = _differences(records[0], record)
        differences += ["--shard differs"] * (
            records[0].execution["shard"] != record.execution["shard"]
        )
        if differences:
            raise SnugfitError(
                f"Process {rank} was given another job than process 0: {'; '.join(differences)}. "
                "Give every machine the same command and files."
            )


def _differences(was: RunRecord, now: RunRecord) -> list[str]:
    differences = [
        f"{flag(key)} was {_shown(was.settings.get(key))}, now {_shown(value)}"
        for key, value in now.settings.items()
        if was.settings.get(key) != value
    ]
    if was.method == now.method == "lora" and was.base_bits != now.base_bits:
        differences.append(f"--base-bits was {was.base_bits}, now {now.base_bits}")
    if was.base.identity != now.base.identity:
        differences.insert(0, f"the base model is not the {was.base.name} that it started from")
    elif was.data["starting_adapter"] != now.data["starting_adapter"]:
        differences.insert(0, "it did not start from this adapter")
    elif was.data["fingerprint"] != now.data["fingerprint"]:
        files = ", ".join(was.data["files"]) or "the rows given"
        differences.insert(0, f"the data gives other tokens than {files} did")
    elif any(
        was.data[key] != now.data[key] for key in ("held_out_fingerprint", "training_examples")
    ):
        differences.append("the held-out data differs")
    return differences


def warn_of_new_machine(was: RunRecord, now: RunRecord) -> None:
    changes = [
        f"{key.replace('_', ' ')}: {_shown(was.execution[key])}, now {_shown(now.execution[key])}"
        for key in _ROUNDING
        if was.execution[key] != now.execution[key]
    ]
    if changes:
        log.warning(
            "The run goes on, but will not equal an unbroken one bit for bit (%s).",
            "; ".join(changes),
        )


def _seen_from(run: Path, file: str) -> str:
    """So that the data is found from any working directory, also after both have moved."""
    try:
        return Path(os.path.relpath(Path(file).resolve(), run.resolve())).as_posix()
    except ValueError:  # on another drive
        return file


def _digest(adapter: Adapter) -> str:
    digest = hashlib.sha256()
    for _, pair in sorted(adapter.matrices.items()):
        for matrix in pair:
            digest.update(matrix.numpy().tobytes())
    for _, tensor in sorted(adapter.tensors.items()):
        digest.update(tensor.float().numpy().tobytes())
    return digest.hexdigest()[:32]


def _joined(targets: tuple[str, ...] | str) -> str:
    return targets if isinstance(targets, str) else ",".join(targets)


def _shown(value: object) -> str:
    return "not set" if value is None else str(value)
