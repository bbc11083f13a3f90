"""Predicted against real `finetune` runs on this machine.

    python benchmarks/plan_local.py TEXT PAIRS [--part times|cpu_times|budgets] [--model NAME]

TEXT is raw text, and PAIRS has prompts and answers of many lengths. `times` compares the step time
and peak memory of each run with `finetune --dry-run`, and with `plan` given a profile and given
none. `cpu_times` repeats the dry run's comparison on one thread and by the process's CPU clock,
which other programs disturb far less. `budgets` lets `finetune` choose its own passes within a
`--memory`.
"""

import json
import tempfile
import time
from collections import defaultdict
from functools import partial
from itertools import groupby
from pathlib import Path
from statistics import median
from unittest import mock

import harness
from harness import MEDIUM, SMALL, row, snugfit, table

MODELS = {"small": SMALL, "medium": MEDIUM, "gpt2": "openai-community/gpt2"}
STEPS, MIB = 4, 2**20
SLACK_MIB = 2  # no two processes start at quite the same size
# Model, method, length, micro-batch, batch, recomputed layers.
RUNS = [
    ("small", "qlora", 128, 1, 4, 0),
    ("small", "qlora", 128, 4, 4, 0),
    ("small", "qlora", 128, 4, 4, 30),
    ("small", "qlora", 512, 1, 2, 0),
    ("small", "qlora", 512, 1, 1, 15),
    ("small", "qlora", 1024, 1, 1, 30),
    ("small", "lora", 256, 1, 2, 0),
    ("small", "lora", 256, 2, 2, 10),
    ("small", "lora", 512, 2, 2, 0),
    ("small", "lora", 512, 1, 1, 30),
    ("small", "full", 128, 2, 2, 0),
    ("small", "full", 256, 1, 2, 30),
    ("small", "full", 256, 2, 2, 15),
    ("medium", "qlora", 128, 1, 2, 0),
    ("medium", "qlora", 128, 4, 4, 0),
    ("medium", "qlora", 128, 4, 4, 32),
    ("medium", "qlora", 512, 1, 1, 0),
    ("medium", "qlora", 512, 1, 1, 16),
    ("medium", "lora", 128, 1, 2, 0),
    ("medium", "lora", 128, 2, 2, 32),
    ("medium", "lora", 256, 2, 2, 0),
    ("medium", "lora", 256, 1, 1, 8),
]
# Model, data, --memory as a multiple of the leanest estimate, other flags.
BUDGETS = [
    ("small", "text", 1.05, "--max-length 512 --batch-size 2"),
    ("small", "text", 1.0, "--max-length 1024 --batch-size 1"),
    ("small", "text", 1.1, "--max-length 2048 --batch-size 1"),
    ("small", "pairs", 1.0, ""),
    ("small", "pairs", 1.3, ""),
    ("small", "pairs", 1.05, "--method lora --rank 64"),
    ("small", "pairs", 1.3, "--dropout 0.1 --batch-size 4"),
    ("small", "text", 1.15, "--method full --max-length 512 --batch-size 1"),
    ("medium", "pairs", 1.05, "--batch-size 4"),
    ("medium", "text", 1.1, "--method lora --max-length 512 --batch-size 1"),
    ("gpt2", "pairs", 1.15, "--batch-size 4"),
]


def chosen(arguments):
    return [run for run in RUNS if arguments.model in (None, run[0])]


def step_seconds(run):
    """The median after the first."""
    lines = (run / "metrics.jsonl").read_text().splitlines()
    return median(json.loads(line)["seconds"] for line in lines[1:])


def real_run(folder, *words):
    """The seconds of a step, the peak, and how it was run."""
    run = folder / "run"
    result = snugfit("finetune", *words, "-o", run, "--overwrite")
    execution = json.loads((run / "snugfit_run.json").read_text())["execution"]
    return step_seconds(run), result["peak_memory_bytes"], execution


def times(arguments, folder):
    errors = defaultdict(list)
    names = "dry run", "profile", "analytic", "dry run's memory", "plan's memory"
    table(["run", "step, s", "peak, MiB", *names])
    for (name, method, length), alike in groupby(chosen(arguments), lambda run: run[:3]):
        model, runs, profile = MODELS[name], list(alike), folder / "profile.json"
        job = [model, "--method", method, "--max-length", length]
        sizes = {run[3] for run in runs}
        snugfit("profile", *job, "--micro-batch", *sizes, "-o", profile, "--overwrite")
        for *_, micro_batch, batch, layers in runs:
            flags = [*job, "--micro-batch", micro_batch, "--batch-size", batch]
            some = ["--recompute-layers", layers]
            tune = [*flags, arguments.text, *(some if layers else ["--no-recompute"])]
            tune += ["--steps", STEPS, "--limit", 32, "--eval-fraction", 0, "--samples", 0]
            dry = snugfit("finetune", *tune, "--dry-run")
            seconds, peak, _ = real_run(folder, *tune)
            flags += some if layers else ["--recompute", "none"]
            profiled, analytic = (
                snugfit("plan", *flags, *more)["strategies"][0]
                for more in (["--profile", profile], ["--device", "cpu"])
            )
            ratios = (
                dry["predicted_step_seconds"] / seconds,
                profiled["step_seconds"] / seconds,
                analytic["step_seconds"] / seconds,
                dry["predicted_peak_bytes"] / peak,
                profiled["peak_memory_bytes"] / peak,
            )
            for key, ratio in zip(names, ratios, strict=True):
                errors[key].append(abs(ratio - 1))
            title = f"{harness.short(model)} {method}, {batch} x {length} by {micro_batch}"
            shown = (f"{ratio - 1:+.1%}" for ratio in ratios)
            row(f"{title}, {layers} recomputed", f"{seconds:.2f}", peak // MIB, *shown)
    for title, figure in ("median", median), ("worst", max):
        row(f"{title} error", "", "", *(f"{figure(errors[key]):.1%}" for key in names))


def cpu_times(arguments, folder):
    import torch

    from snugfit import finetune

    torch.set_num_threads(1)
    table(["run", "step, CPU s", "dry run"])
    errors = []
    for name, method, length, micro_batch, batch, layers in chosen(arguments):
        options = {"recompute_layers": layers} if layers else {"recompute": False}
        options |= {"method": method, "max_length": length, "micro_batch": micro_batch}
        options |= {"batch_size": batch, "steps": 3, "limit": 32, "eval_fraction": 0, "samples": 0}
        tune = partial(finetune, MODELS[name], arguments.text, folder / "run", **options)
        with mock.patch("time.perf_counter", time.process_time):
            predicted = tune(dry_run=True).predicted_step_seconds
            tune(overwrite=True)
        seconds = step_seconds(folder / "run")
        errors.append(abs(predicted / seconds - 1))
        title = f"{harness.short(MODELS[name])} {method}, {batch} x {length} by {micro_batch}"
        row(f"{title}, {layers} recomputed", f"{seconds:.2f}", f"{predicted / seconds - 1:+.1%}")
    for title, figure in ("median", median), ("worst", max):
        row(f"{title} error", "", f"{figure(errors):.1%}")


def budgets(arguments, folder):
    table(["run", "--memory, MiB", "pass, tokens", "recomputed", "predicted", "peak", "within"])
    for name, data, factor, flags in BUDGETS:
        if arguments.model in (None, name):
            words = [MODELS[name], getattr(arguments, data), *flags.split()]
            words += ["--steps", 2, "--limit", 60]
            leanest = snugfit("finetune", *words, "--dry-run", "--memory", "1MB")
            budget = int(factor * leanest["predicted_peak_bytes"]) // MIB + SLACK_MIB
            _, peak, how = real_run(folder, *words, "--memory", f"{budget}MiB")
            layers = how["recompute_layers"] or ("all" if how["recompute"] else 0)
            figures = how["pass_tokens"], layers, how["predicted_peak_bytes"] // MIB, peak // MIB
            title = f"{harness.short(MODELS[name])}, {data} {flags}"
            row(title, budget, *figures, "yes" if peak <= budget * MIB else "NO")


def main():
    parser = harness.parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("pairs")
    parser.add_argument("--part", choices=["times", "cpu_times", "budgets"])
    parser.add_argument("--model", choices=MODELS)
    arguments = parser.parse_args()
    harness.start(arguments)
    for part in times, cpu_times, budgets:
        if arguments.part in (None, part.__name__):
            with tempfile.TemporaryDirectory() as folder:
                part(arguments, Path(folder))


if __name__ == "__main__":
    main()
