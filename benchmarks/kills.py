"""Kill `snugfit finetune` at random moments, resume it, and compare with an unbroken run.

    python benchmarks/kills.py --kills 20

The model is a tiny random Llama made here. The run has dropout, several epochs and frequent
checkpoints, so that kills also land inside a checkpoint and while the run is finishing.
"""

import argparse
import hashlib
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

WIDTH, HIDDEN, LAYERS = 64, 128, 2
SETTINGS = "--batch-size 4 --micro-batch 3 --dropout 0.1 --save-every 3 --eval-every 10 --json"
VARYING = ("seconds", "memory_bytes")


def make_model(folder: Path) -> None:
    folder.mkdir()
    tokens = ["<|endoftext|>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({token: i for i, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(tokens[:1])
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": tokens[0]}))
    config = {
        "model_type": "llama",
        "hidden_size": WIDTH,
        "intermediate_size": HIDDEN,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 2,
        "vocab_size": len(tokens),
        "max_position_embeddings": 256,
        "tie_word_embeddings": True,
        "eos_token_id": 0,
    }
    (folder / "config.json").write_text(json.dumps(config))
    block = {f"self_attn.{name}_proj": (WIDTH, WIDTH) for name in "qkvo"}
    block |= {"mlp.gate_proj": (HIDDEN, WIDTH), "mlp.up_proj": (HIDDEN, WIDTH)}
    block |= {"mlp.down_proj": (WIDTH, HIDDEN)}
    block |= {"input_layernorm": (WIDTH,), "post_attention_layernorm": (WIDTH,)}
    shapes = {f"layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in block.items()}
    shapes |= {"embed_tokens": (len(tokens), WIDTH), "norm": (WIDTH,)}
    draw = np.random.default_rng(0)
    weights = {
        f"model.{name}.weight": draw.normal(len(shape) == 1, 0.1, shape).astype(np.float32)
        for name, shape in shapes.items()
    }
    save_file(weights, folder / "model.safetensors")


def make_data(path: Path) -> None:
    rows = ({"prompt": f"Count to {n}.", "response": str([*range(n)])} for n in range(1, 31))
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def start(command: list[str], run: Path) -> subprocess.Popen[str]:
    """Return once the run folder exists. Before that Python is importing, with nothing to lose."""
    process = subprocess.Popen(
        [*command, "-o", str(run)], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    )
    while not run.exists() and process.poll() is None:
        time.sleep(0.001)
    return process


def finish(process: subprocess.Popen[str]) -> None:
    _, notes = process.communicate()
    if process.returncode:
        sys.exit(f"The run failed:\n{notes}")


def outcome(run: Path) -> tuple[str, list[dict[str, object]]]:
    digest = hashlib.sha256((run / "adapter_model.safetensors").read_bytes()).hexdigest()
    rows = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return digest, [{key: row[key] for key in row if key not in VARYING} for row in rows]


def describe(run: Path) -> str:
    record, metrics = run / "snugfit_run.json", run / "metrics.jsonl"
    if not record.exists():
        return "before the first step"
    if json.loads(record.read_text())["results"]:
        return "after the results were recorded"
    steps = metrics.read_text().count("\n") if metrics.exists() else 0
    return f"after step {steps}" + ", in mid-write" * any(run.rglob("*.partial"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--kills", type=int, default=20)
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0, help="of the moments")
    arguments = parser.parse_args()
    moments = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        work = Path(scratch)
        make_model(work / "model")
        make_data(work / "data.jsonl")
        command = [sys.executable, "-m", "snugfit", "finetune", str(work / "model")]
        command += [str(work / "data.jsonl"), "--steps", str(arguments.steps), *SETTINGS.split()]

        process = start(command, work / "unbroken")
        started = time.time()
        finish(process)
        duration = (work / "unbroken").stat().st_mtime - started  # until its last change
        expected = outcome(work / "unbroken")
        print(f"unbroken: {duration:.2f} s, weights {expected[0][:12]}")

        kills = identical = 0
        while kills < arguments.kills:
            run = Path(tempfile.mkdtemp(dir=work)) / "run"
            process, moment = start(command, run), moments.uniform(0, duration)
            time.sleep(moment)
            missed = process.poll() is not None
            process.kill()
            process.communicate()
            if missed:
                continue
            where = describe(run)
            finish(start([*command, "--resume"], run))
            same = outcome(run) == expected
            kills, identical = kills + 1, identical + same
            print(f"kill {kills:2} at {moment:5.2f} s, {where}: {'same' if same else 'DIFFERENT'}")
    print(f"{identical} of {kills} resumed runs have identical weights and metrics")
    sys.exit(identical != kills)


if __name__ == "__main__":
    main()
