"""Time and memory of `convert` beside `cp`, on a model of Llama-3-8B's shape with random bits.

    python benchmarks/convert.py FOLDER [--layers 32] [--layout legacy torch_dist]

FOLDER needs room for three copies of the model (48 GB). The model is made once and kept there.
Every step starts with its source out of the page cache. `convert` flushes its output to the disk
and `cp` does not, so `cp` is timed both with and without a `sync`.
"""

import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import harness

WIDTH, MLP, KEYS, VOCABULARY = 4096, 14336, 1024, 128256
LAYER = {
    "input_layernorm": (WIDTH,),
    "post_attention_layernorm": (WIDTH,),
    "self_attn.q_proj": (WIDTH, WIDTH),
    "self_attn.k_proj": (KEYS, WIDTH),
    "self_attn.v_proj": (KEYS, WIDTH),
    "self_attn.o_proj": (WIDTH, WIDTH),
    "mlp.gate_proj": (MLP, WIDTH),
    "mlp.up_proj": (MLP, WIDTH),
    "mlp.down_proj": (WIDTH, MLP),
}


def make_model(folder: str, layers: int) -> dict:
    import numpy as np
    import torch
    from safetensors.torch import save_file

    ends = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,)}
    shards = [ends, {"lm_head": (VOCABULARY, WIDTH)}]
    shards[1:1] = [{f"model.layers.{n}.{k}": LAYER[k] for k in LAYER} for n in range(layers)]
    bits, places = np.random.SFC64(0), {}
    Path(folder).mkdir(parents=True)
    for number, shapes in enumerate(shards, 1):
        tensors = {}
        for name, shape in shapes.items():
            raw = bits.random_raw(int(np.prod(shape)) // 4).view(np.int16)
            tensors[f"{name}.weight"] = torch.from_numpy(raw).view(torch.bfloat16).view(shape)
        file = f"model-{number:05}-of-{len(shards):05}.safetensors"
        save_file(tensors, Path(folder, file))
        places |= dict.fromkeys(tensors, file)
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    config = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": VOCABULARY}
    config |= {"hidden_size": WIDTH, "intermediate_size": MLP}
    config |= {"num_attention_heads": 32, "num_key_value_heads": 8}
    Path(folder, "config.json").write_text(json.dumps(config))
    return {}


def measured(source: Path, *command: object) -> tuple[float, float]:
    """Seconds, and the peak resident MiB."""
    os.sync()
    for path in filter(Path.is_file, source.rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    started = time.perf_counter()
    child = subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"failed: {command}")
    return time.perf_counter() - started, usage.ru_maxrss / 1024


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--layout", nargs="+", default=["torch_dist", "legacy"])
    arguments = parser.parse_args()
    harness.start(arguments)
    model = arguments.folder / f"llama-{arguments.layers}"
    there, back = arguments.folder / "there", arguments.folder / "back"
    if not model.exists():
        harness.isolated(make_model, folder=str(model), layers=arguments.layers)

    copying, _ = measured(model, "cp", "-r", "--reflink=never", model, there)
    flushing = harness.seconds(os.sync)
    shutil.rmtree(there)
    harness.table(["step", "seconds", "against cp", "peak MiB"])
    harness.row("`cp`", f"{copying:.1f}", "1.00", "")
    harness.row("`cp` and `sync`", f"{copying + flushing:.1f}", f"{1 + flushing / copying:.2f}", "")

    def step(title: str, source: Path, *words: object) -> None:
        seconds, peak = measured(source, sys.executable, "-m", "snugfit", *words)
        harness.row(title, f"{seconds:.1f}", f"{seconds / copying:.2f}", f"{peak:.0f}")

    for layout in arguments.layout:
        parallel = ["--tp", 4, "--pp", 2, "--layout", layout, "--names", "te"]
        step(f"to {layout}", model, "convert", model, "-o", there, "--to", "megatron", *parallel)
        step(f"from {layout}", there, "convert", there, "-o", back, "--to", "hf")
        shutil.rmtree(there)
        step("`diff` with the original", back, "diff", model, back)
        shutil.rmtree(back)


if __name__ == "__main__":
    main()
