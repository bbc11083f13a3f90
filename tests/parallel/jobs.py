"""Runs a JSON list of calls in each of torchrun's processes, which are slow to start."""

import dataclasses
import json
import os
import sys
from pathlib import Path

import torch.distributed as dist

import snugfit
from snugfit import Trainer
from snugfit.model import Batch

RANK, SIZE = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def call(command, stop_after=None, of_last=None, **options):
    """`stop_after` steps, all processes fail. The last process has the options `of_last` too."""
    step, pack, packed, trained_on = Trainer.step, Batch.pack, [], []

    def failing(trainer, batches):
        if trainer.steps_done == stop_after:
            raise snugfit.SnugfitError("stopped")
        before, result = len(packed), step(trainer, batches)
        trained_on.extend(packed[before:])
        return result

    def noting(examples, device):
        examples = list(examples)
        packed.extend(example.ids.tolist() for example in examples)
        return pack(examples, device)

    Trainer.step, Batch.pack = failing, noting
    try:
        options |= of_last if of_last and RANK == SIZE - 1 else {}
        result = getattr(snugfit, command)(**options, processes=SIZE)
        return dataclasses.asdict(result) | {"saw": packed, "trained_on": trained_on}
    except snugfit.SnugfitError as error:
        return {"error": str(error)}
    finally:
        Trainer.step, Batch.pack = step, pack


folder = Path(sys.argv[1])
dist.init_process_group("gloo")
jobs = json.loads((folder / "jobs.json").read_text())
results = {name: call(**job) for name, job in jobs.items()}
(folder / f"{RANK}.json").write_text(json.dumps(results))
dist.destroy_process_group()
