"""Has megatron-core load what `convert` wrote, predict a token, and save a checkpoint of its own.

    python examples/load_in_megatron.py MODEL CONVERT.json FOLDER

Megatron expects GPUs. The tests' oracle runs it on a CPU, and `scripts/test` installs it.
"""

import json
import sys
import tempfile
from pathlib import Path

import torch
from tokenizers import Tokenizer

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from megatron_oracle import run_megatron

TEXT = "The quick brown fox jumps over the lazy"

model, converted, output = sys.argv[1], json.loads(Path(sys.argv[2]).read_text()), Path(sys.argv[3])
tokenizer = Tokenizer.from_pretrained(model)
ids = [tokenizer.encode(TEXT).ids]
job = {"args": converted["megatron_args"], "ids": ids, "output": output, "save": ["torch_dist"]}
with tempfile.TemporaryDirectory() as folder:
    run_megatron([job], folder)
if (output / "error.txt").exists():
    sys.exit((output / "error.txt").read_text())
token = torch.load(output / "logits.pt")[0, -1].argmax().item()
print(f"megatron-core, with {converted['layers']} layers in its stages, continues:")
print(f"{TEXT}[{tokenizer.decode([token])}]")
