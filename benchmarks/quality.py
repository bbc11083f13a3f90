"""Whether Snugfit learns what PEFT + bitsandbytes learn: same start, same batches of GSM8K.

    python benchmarks/quality.py GSM8K_FOLDER [--avx2] [--peer-curve FILE]

Nothing here is timed, so the peer's slow run may be kept in a file and used again.
"""

import json
from pathlib import Path
from statistics import mean
from typing import Any

import harness
import torch
from contestants import Example, Ours, Peer, pair_example, peer_dtypes
from harness import SMALL, isolated, row, table

STEPS, BATCH, HELD_OUT, COSINE_BATCHES = 200, 2, 48, 6


def read(file: Path, count: int) -> list[Example]:
    records = map(json.loads, file.read_text().splitlines()[:count])
    return [pair_example(record["question"], record["answer"]) for record in records]


def batches(file: Path, count: int) -> list[list[Example]]:
    examples = read(file, count * BATCH)
    return [examples[i : i + BATCH] for i in range(0, len(examples), BATCH)]


def train(data: str, precision: str | None, steps: int) -> dict[str, Any]:
    contestant = Ours(SMALL, precision) if precision else Peer(SMALL)
    curve = [contestant.step(batch) for batch in batches(Path(data, "train.jsonl"), steps)]
    held_out = read(Path(data, "test.jsonl"), HELD_OUT)
    return {"curve": curve, "held_out": contestant.loss(held_out) if steps == STEPS else None}


def cosines(data: str) -> dict[str, Any]:
    """Of LoRA's gradient, to the peer's in fp32. B is random, or A's gradient would be zero."""
    some = batches(Path(data, "test.jsonl"), COSINE_BATCHES)
    contestants = {f"Snugfit {name}": Ours(SMALL, name) for name in ("fp32", "bf16", "int8")}
    if "bfloat16" in peer_dtypes():
        contestants["PEFT + bitsandbytes bf16"] = Peer(SMALL, "bfloat16")
    oracle = Peer(SMALL)
    for contestant in oracle, *contestants.values():
        contestant.reset(b_bound=0.005)
    exact = list(map(oracle.gradient, some))
    return {
        name: mean(
            torch.cosine_similarity(contestant.gradient(batch), wanted, dim=0).item()
            for batch, wanted in zip(some, exact, strict=True)
        )
        for name, contestant in contestants.items()
    }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data", help="a folder with GSM8K's train.jsonl and test.jsonl")
    parser.add_argument("--peer-curve", type=Path, help="written if missing, else read")
    arguments = parser.parse_args()
    harness.start(arguments, "transformers", "peft", "bitsandbytes")
    data, kept = arguments.data, arguments.peer_curve
    if kept and kept.exists():
        peer = json.loads(kept.read_text())
    else:
        peer = isolated(train, data=data, precision=None, steps=STEPS)
        if kept:
            kept.write_text(json.dumps(peer))

    table(["measure", "value"])
    curve = isolated(train, data=data, precision="fp32", steps=20)["curve"]
    gap = max(abs(ours / theirs - 1) for ours, theirs in zip(curve, peer["curve"], strict=False))
    row("largest gap in loss over 20 steps in fp32", f"{gap:.5%}")
    ours = isolated(train, data=data, precision="int8", steps=STEPS)["held_out"]
    row(f"held-out loss after {STEPS} steps, the peer in fp32", f"{peer['held_out']:.4f}")
    row("the same, Snugfit in int8", f"{ours:.4f} ({ours / peer['held_out'] - 1:+.2%})")
    for name, cosine in isolated(cosines, data=data).items():
        if name != "peak_mib":
            row(f"gradient cosine, {name}", f"{cosine:.4f}")


if __name__ == "__main__":
    main()
