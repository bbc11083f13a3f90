"""What the bits of the frozen base cost: `finetune` and `generate` with 4, 8 and 16, in turns.

    python benchmarks/base_bits.py TEXT [--rounds 3] [--steps 4]

A step is 2 x 512 tokens of TEXT. Speeds are medians over the rounds.
"""

import tempfile
from pathlib import Path
from statistics import median

import harness
from harness import SMALL, row, snugfit, table


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("text")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--steps", type=int, default=4)
    arguments = parser.parse_args()
    harness.start(arguments)
    job = f"--max-length 512 --batch-size 2 --steps {arguments.steps} --limit 32 --eval-fraction 0"
    job += " --samples 0 --overwrite"
    runs: dict[int, list[dict]] = {4: [], 8: [], 16: []}
    with tempfile.TemporaryDirectory() as folder:
        for bits in [*runs] * arguments.rounds:
            run = Path(folder, str(bits))
            tuned = snugfit(
                "finetune", SMALL, arguments.text, "-o", run, "--base-bits", bits, *job.split()
            )
            scored = snugfit("eval", run, "--data", arguments.text, "--limit", 1)["models"][0]
            runs[bits].append(tuned | {"decoding": scored["generated_tokens_per_second"]})
    table(["bits", "precision", "tokens/s", "over 4 bits", "peak MiB", "new tokens/s"])
    for bits, own in runs.items():
        speeds = [each["tokens_per_second"] for each in own]
        ratios = (x / y["tokens_per_second"] for x, y in zip(speeds, runs[4], strict=True))
        row(
            bits,
            own[0]["precision"],
            f"{median(speeds):,.0f}",
            f"{median(ratios):.2f}",
            f"{max(each['peak_memory_bytes'] for each in own) / 2**20:,.0f}",
            f"{median(each['decoding'] for each in own):.0f}",
        )


if __name__ == "__main__":
    main()
