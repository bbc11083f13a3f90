"""`finetune` in one and two processes of one thread each, plain and sharded: 4 x 512 tokens a step.

    python benchmarks/processes.py TEXT [--model NAME] [--method qlora] [--rounds 3] [--steps 4]

The settings take turns. A speed is the median over all rounds' steps, without each run's first.
"""

import json
import os
import tempfile
from pathlib import Path
from statistics import median

import harness
from harness import SMALL, row, table

SETTINGS = {
    "one process": [],
    "two": ["--processes", 2],
    "two, sharded": ["--processes", 2, "--shard"],
}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--method", default="qlora")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    harness.start(arguments)
    os.environ["OMP_NUM_THREADS"] = "1"
    job = "--batch-size 4 --max-length 512 --limit 64 --eval-fraction 0 --samples 0 --device cpu"
    job += f" --steps {arguments.steps} --method {arguments.method} --overwrite"
    speeds, runs, predicted = {name: [] for name in SETTINGS}, {}, {}
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        for name, flags in list(SETTINGS.items()) * arguments.rounds:
            words = arguments.model, arguments.text, "-o", run, *job.split(), *flags
            runs[name] = harness.snugfit("finetune", *words)
            steps = map(json.loads, (run / "metrics.jsonl").read_text().splitlines()[1:])
            speeds[name] += [step["tokens"] / step["seconds"] for step in steps]
            record = json.loads((run / "snugfit_run.json").read_text())
            predicted[name] = record["execution"]["predicted_peak_bytes"]

    table(
        [
            harness.short(arguments.model),
            "tokens/s",
            "ratio",
            "base MiB",
            "share",
            "peak MiB",
            "predicted",
            "loss",
        ]
    )
    for name, found in runs.items():
        speed, held = median(speeds[name]), found["base_bytes"]
        row(
            name,
            f"{speed:,.0f}",
            f"{speed / median(speeds['one process']):.2f}",
            f"{held / 2**20:,.1f}",
            f"{held / runs['one process']['base_bytes']:.1%}",
            *(f"{size / 2**20:,.0f}" for size in (found["peak_memory_bytes"], predicted[name])),
            f"{found['train_loss']:.4f}",
        )


if __name__ == "__main__":
    main()
