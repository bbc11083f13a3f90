"""Time and memory to prepare a large data set, and to reuse its tokens.

    python benchmarks/prepare.py [--examples 1000000]

Writes synthetic JSON Lines of about 500 bytes an example, then loads a tenth of them, all of them,
and all of them again, each in a process of its own. Exits with 1 if a target is missed.
"""

import argparse
import json
import logging
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

WORDS = """the a of to and in is that for on with as by at from this it be are was have not account
balance card transfer payment customer refund order delivery weather garden window morning river
number question answer because between without tomorrow quickly important different calculate
München café 12 2024 3.5 450 yes, no. why? however,"""


def write_data(path: Path, examples: int) -> None:
    words, draw = WORDS.split(), random.Random(0)
    with path.open("w", encoding="utf-8") as file:
        for number in range(examples):
            prompt = " ".join(draw.choices(words, k=draw.randint(10, 50)))
            response = " ".join(draw.choices(words, k=draw.randint(20, 86)))
            record = {"prompt": f"{number}: {prompt}", "response": response}
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def peak_bytes() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def load(model: str, data: str) -> None:
    """What `finetune` does with its data before it loads weights."""
    from snugfit.data import Tokenizer, hold_out, load_examples

    logging.basicConfig(level=logging.INFO, format="  %(message)s")
    tokenizer = Tokenizer.load(model)
    idle, started = peak_bytes(), time.perf_counter()
    examples = load_examples(data, tokenizer)
    hold_out(examples, 0.01, seed=0)
    found = {key: getattr(examples, key) for key in ("tokens", "duplicates", "fingerprint")}
    cost = {"seconds": time.perf_counter() - started, "memory": peak_bytes() - idle}
    print(json.dumps({"examples": len(examples), **found, **cost}))


def measure(label: str, model: str, data: Path) -> dict:
    command = [sys.executable, __file__, "--model", model, "--load", str(data)]
    environment = {**os.environ, "SNUGFIT_CACHE": str(data.parent / "cache")}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, check=True).stdout
    result = json.loads(output)
    print(
        f"{label:8} {result['examples']:>10,} examples {data.stat().st_size / 1e6:7.1f} MB "
        f"{result['tokens']:>12,} tokens {result['seconds']:8.2f} s "
        f"{result['memory'] / 2**20:6.0f} MiB beyond idle",
        flush=True,
    )
    return result


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--examples", type=int, default=1_000_000)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--load", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    model = arguments.model
    if arguments.load:
        load(model, arguments.load)
        return 0
    if not Path(model).is_dir():
        from huggingface_hub import snapshot_download

        model = snapshot_download(model, allow_patterns=["*config.json", "tokenizer.json"])

    with tempfile.TemporaryDirectory() as folder:
        small, large = Path(folder, "tenth.jsonl"), Path(folder, "whole.jsonl")
        write_data(small, arguments.examples // 10)
        write_data(large, arguments.examples)
        tenth = measure("a tenth", model, small)
        first = measure("whole", model, large)
        again = measure("again", model, large)

    growth = first["seconds"] / tenth["seconds"]
    targets = {
        "under 1 GiB beyond idle": max(first["memory"], again["memory"]) < 2**30,
        f"linear: ten times the data took {growth:.1f} times as long": growth < 13,
        "the second run reuses the same tokens": again["seconds"] < first["seconds"] / 5
        and again["fingerprint"] == first["fingerprint"],
    }
    for target, met in targets.items():
        print("met   " if met else "MISSED", target)
    return 0 if all(targets.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
