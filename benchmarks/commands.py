"""A whole `snugfit finetune` beside TRL's `SFTTrainer`, from start to exit, by wall clock.

    python benchmarks/commands.py DATA_FOLDER [--avx2]

DATA_FOLDER has gsm8k/train.jsonl and banking77/train.csv. Both sides train one epoch on the same
first examples, with the same tokens and settings. TRL takes the fastest of a few settings, found in
a trial that is not counted. Snugfit runs before and after it, with an empty cache each time.
"""

import csv
import json
import os
import tempfile
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import mean
from typing import Any

import harness
from contestants import RATE, folder_of, pair_example, peer_dtypes, peer_lora, peer_model
from harness import SMALL, isolated, row, seconds, table

FILES = {"gsm8k/train.jsonl": 160, "banking77/train.csv": 800}
BATCH = 8


def tokenize(file: str, count: int) -> list[dict[str, list[int]]]:
    with Path(file).open(newline="", encoding="utf-8") as lines:
        records = csv.DictReader(lines) if file.endswith(".csv") else map(json.loads, lines)
        examples = [pair_example(*record.values()) for record in islice(records, count)]
    return [
        {"input_ids": ids.tolist(), "completion_mask": trained.astype(int).tolist()}
        for ids, trained in examples
    ]


def trl(file: str, count: int, dtype: str, nf4: bool, micro_batch: int) -> dict[str, Any]:
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl import SFTConfig, SFTTrainer

    examples = tokenize(file, count)
    with tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(
            folder,
            per_device_train_batch_size=micro_batch,
            gradient_accumulation_steps=BATCH // micro_batch,
            num_train_epochs=1,
            learning_rate=RATE,
            lr_scheduler_type="constant",
            weight_decay=0.01,
            completion_only_loss=True,
            gradient_checkpointing=False,
            bf16=dtype == "bfloat16",
            use_cpu=True,
            save_strategy="no",
            report_to="none",
        )
        trainer = SFTTrainer(
            peer_model(SMALL, dtype, nf4),
            config,
            train_dataset=Dataset.from_list(examples),
            processing_class=AutoTokenizer.from_pretrained(folder_of(SMALL)),
            peft_config=peer_lora(),
        )
        training = seconds(trainer.train)
        trainer.save_model()
    return {"training": training, "tokens": sum(len(each["input_ids"]) for each in examples)}


def fastest_setting(file: str, count: int) -> dict[str, Any]:
    """Larger passes pad more, and smaller ones make smaller products. The type is step.py's."""

    def fastest(*settings: dict[str, Any]) -> dict[str, Any]:
        return min(settings, key=lambda each: trl(file, count, **each)["training"])

    start = {"dtype": peer_dtypes()[-1], "nf4": True, "micro_batch": BATCH}
    trl(file, BATCH, **start)
    best = fastest(*(start | {"micro_batch": size} for size in (8, 4, 2, 1)))
    return {"best": fastest(best, best | {"nf4": False})}


def ours(file: str, count: int, tokens: list[int]) -> None:
    with tempfile.TemporaryDirectory() as folder:
        os.environ["SNUGFIT_CACHE"] = f"{folder}/cache"
        options = f"--limit {count} --epochs 1 --batch-size {BATCH} --lr {RATE} --warmup 0"
        options += " --method qlora --schedule constant --eval-fraction 0 --samples 0"
        run = harness.snugfit("finetune", SMALL, file, "-o", f"{folder}/run", *options.split())
    tokens.append(run["tokens"])


def race(file: str, count: int) -> list[str]:
    best = isolated(fastest_setting, file=file, count=count // 10)["best"]
    tokens: list[int] = []
    our_run = partial(ours, file, count, tokens)
    first = seconds(our_run)
    theirs = seconds(lambda: tokens.append(isolated(trl, file=file, count=count, **best)["tokens"]))
    last = seconds(our_run)
    assert len(set(tokens)) == 1, f"the contestants read different tokens: {tokens}"
    setting = (
        f"{'NF4' if best['nf4'] else 'LoRA'}, {best['dtype']}, passes of {best['micro_batch']}"
    )
    ratio = theirs / mean([first, last])
    return [f"{tokens[0]:,}", setting, f"{theirs:.0f}", f"{first:.1f}, {last:.1f}", f"{ratio:.2f}"]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data", type=Path)
    arguments = parser.parse_args()
    harness.start(arguments, "trl", "transformers", "peft", "bitsandbytes")
    table(["data", "tokens", "TRL's setting", "seconds", "Snugfit's", "ratio"])
    for name, count in FILES.items():
        row(f"{name}, {count} examples", *race(str(arguments.data / name), count))


if __name__ == "__main__":
    main()
