"""The peak memory of exporting a QLoRA run of Llama 3 8B's shape, with the check that follows.

    python benchmarks/export_memory.py [--layers 32] [--formats hf gguf:q8_0 ...]

The weights are random. With all 32 layers, TMPDIR needs 16 GB for them and as much for an export.
"""

import json
import shutil
import tempfile
from pathlib import Path

import harness
import torch
from harness import SMALL, isolated, row, snugfit, table

from snugfit.checkpoints.adapter import LoraAdapter, LoraSettings, write_adapter
from snugfit.checkpoints.hub import find_model, model_identity
from snugfit.checkpoints.run import Base, RunRecord, write_record
from snugfit.checkpoints.weights import safetensors_writer
from snugfit.data import Tokenizer
from snugfit.families import read_spec
from snugfit.model.decoder import Decoder

CONFIG = {
    "model_type": "llama",
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "dtype": "bfloat16",
}
FORMATS = ["hf", "hf:fp32", "pytorch", "peft", "bitsandbytes", "gguf", "gguf:q8_0"]


def make_run(folder: str, layers: int) -> dict[str, int]:
    base, run = Path(folder, "base"), Path(folder, "run")
    base.mkdir()
    run.mkdir()
    config = CONFIG | {"num_hidden_layers": layers}
    (base / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copyfile(find_model(SMALL, weights=False).folder / name, base / name)
    model = Decoder(read_spec(config, "the shape"))
    layout = {name: each.bfloat16() for name, each in model.named_parameters()}
    noise = torch.randn(CONFIG["vocab_size"] * CONFIG["hidden_size"] + 4096, dtype=torch.bfloat16)
    noise *= 0.01
    with safetensors_writer(base / "model.safetensors", layout) as write:
        for start, (name, like) in enumerate(layout.items()):
            values = noise[start:][: like.numel()].view(like.shape)
            write(name, values + 1 if like.ndim == 1 else values)
    matrices = {
        name: (0.01 * torch.randn(16, inputs), 0.01 * torch.randn(outputs, 16))
        for name, (outputs, inputs) in model.info.linears.items()
    }
    write_adapter(run, LoraAdapter(LoraSettings(), matrices, str(base)))
    origin, prompts = (
        Base(str(base), None, model_identity(base)),
        Tokenizer.load(base).format.to_json(),
    )
    write_record(run, RunRecord(origin, "qlora", 4, "fp32", prompts, {}, 512, results={}))
    return {"parameters": model.info.parameters}


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--formats", nargs="+", default=FORMATS)
    arguments = parser.parse_args()
    harness.start(arguments)
    with tempfile.TemporaryDirectory() as folder:
        made = isolated(make_run, folder=folder, layers=arguments.layers)
        table([f"{made['parameters'] / 1e9:.2f}B parameters", "GiB written", "peak GiB", "KL"])
        for each in arguments.formats:
            kind, _, dtype = each.partition(":")
            options = "-o", f"{folder}/out", "--format", kind, "--dtype", dtype or "auto"
            result = snugfit("export", f"{folder}/run", *options)
            sizes = (f"{result[key] / 2**30:.2f}" for key in ("bytes", "peak_memory_bytes"))
            row(each, *sizes, f"{result['check']['kl']:.1e}")
            shutil.rmtree(f"{folder}/out")


if __name__ == "__main__":
    main()
