"""The commands as functions: fine-tune on rows held in memory, quantize, and see what that cost."""

import csv
import tempfile
from pathlib import Path

import snugfit

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

with Path(__file__).with_name("tickets.csv").open(newline="", encoding="utf-8") as file:
    rows = list(csv.DictReader(file))
train, test = rows[:100], rows[100:]

with tempfile.TemporaryDirectory() as folder:
    run, small = Path(folder, "run"), Path(folder, "small")
    snugfit.finetune(MODEL, train, run, steps=30, samples=0)
    snugfit.quantize(run, small, data=train)  # a run remembers files, but not rows
    for score in snugfit.eval([run, small], test, generate=True).models:
        name, size = Path(score.model).name, score.bytes / 2**20
        print(f"{name}: {size:.0f} MiB, KL {score.kl:.3f}, {score.accuracy:.0%} exactly right")
    print(snugfit.generate(small, "My parcel is lost and I need order 3141 today!").outputs[0].text)
