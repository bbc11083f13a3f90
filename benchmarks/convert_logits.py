"""A real model through `convert` and megatron-core, beside Transformers, in both disk formats.

    python benchmarks/convert_logits.py [MODEL] [--tp 3] [--pp 2]

It uses the tests' oracle, and so needs megatron-core where `scripts/test` puts it.
"""

import sys
import tempfile
from pathlib import Path

import harness
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import snugfit

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from megatron_oracle import run_megatron

TEXT = "The quick brown fox jumps over the lazy dog, and the capital of France is Paris."


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("model", nargs="?", default=harness.SMALL)
    parser.add_argument("--tp", type=int, default=3)
    parser.add_argument("--pp", type=int, default=2)
    arguments = parser.parse_args()
    harness.start(arguments, "transformers")
    model, parallel = arguments.model, {"tp": arguments.tp, "pp": arguments.pp}
    ids = AutoTokenizer.from_pretrained(model)(TEXT, return_tensors="pt").input_ids
    with torch.no_grad():
        wanted = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)(ids).logits

    harness.table(["format", "largest logit", "largest error", "values changed in its own save"])
    for layout, kind in {"legacy": "torch", "torch_dist": "torch_dist"}.items():
        with tempfile.TemporaryDirectory() as folder:
            ours, theirs = Path(folder, "ours"), Path(folder, "theirs")
            made = snugfit.convert(
                model, ours, to="megatron", layout=layout, names="local", **parallel
            )
            in_fp32 = [word for word in made.megatron_args if word not in ("--bf16", "--fp16")]
            job = {"args": in_fp32, "ids": ids.tolist(), "output": theirs, "save": [kind]}
            run_megatron([job], folder)
            if (theirs / "error.txt").exists():
                sys.exit((theirs / "error.txt").read_text())
            error = torch.load(theirs / "logits.pt")[..., : wanted.shape[-1]] - wanted
            differences = snugfit.diff(model, theirs / kind).differences
            changed = sum(each.differing_values for each in differences)
            harness.row(layout, f"{wanted.abs().max():.1f}", f"{error.abs().max():.1e}", changed)


if __name__ == "__main__":
    main()
