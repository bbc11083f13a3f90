"""How long the `plan` command takes, from its start to its exit.

python benchmarks/plan_search.py
"""

import json
import tempfile
from functools import partial
from pathlib import Path

import harness
from harness import row, table

KEYS = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads"
LLAMA = dict(zip(KEYS.split(), (126, 16384, 53248, 128, 8), strict=True))
MIXTRAL = dict(zip(KEYS.split(), (56, 6144, 16384, 48, 8), strict=True))
MIXTRAL |= {"num_local_experts": 8, "num_experts_per_tok": 2}
CONFIGS = {
    "Llama 3.1 405B": LLAMA | {"model_type": "llama", "vocab_size": 128256},
    "Mixtral 8x22B": MIXTRAL | {"model_type": "mixtral", "vocab_size": 32768},
}
JOBS = [
    ("Llama 3.1 405B", "--gpu h100 --gpus 16384 --batch-size 2048 --max-length 8192"),
    ("Llama 3.1 405B", "--gpu h100 --gpus 16384 --batch-size 16384 --max-length 8192"),
    ("Llama 3.1 405B", "--gpu a100-40gb --gpus 16384 --batch-size 2048 --max-length 131072"),
    ("Llama 3.1 405B", "--gpu h100 --gpus 64 --batch-size 2048 --max-length 8192"),
    ("Mixtral 8x22B", "--gpu h100 --gpus 1024 --batch-size 2048 --max-length 4096"),
]


def main():
    harness.start(harness.parser(__doc__).parse_args())
    table(["job", "seconds", "first choice", "step, s"])
    for name, flags in JOBS:
        with tempfile.TemporaryDirectory() as folder:
            config, plan = Path(folder) / "config.json", Path(folder) / "plan.json"
            config.write_text(json.dumps(CONFIGS[name] | {"max_position_embeddings": 131072}))
            command = partial(harness.snugfit, "plan", folder, *flags.split(), "-o", plan)
            seconds = harness.seconds(command)
            best = json.loads(plan.read_text())["strategies"][0]
        sizes = ", ".join(f"{key} {best[key]}" for key in ("tp", "pp", "vpp", "cp", "ep", "zero"))
        choice = sizes if best["fits"] else "nothing fits"
        row(f"{name} {flags}", f"{seconds:.1f}", choice, f"{best['step_seconds']:.1f}")


if __name__ == "__main__":
    main()
