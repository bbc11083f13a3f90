"""Greedy decoding of one stream with SmolLM2-360M, beside Transformers and llama.cpp.

    python benchmarks/generate.py [--avx2] [--gguf FILE]

FILE is the same model in 4 bits, for `llama-bench` on the PATH, which --avx2 cannot cap. Neither
peer carries an adapter; Snugfit's 4-bit base does, as a run's would. Contestants take turns.
"""

import os
from collections.abc import Iterator
from statistics import median

import harness
import torch
from contestants import Ours, folder_of, peer_model
from harness import MEDIUM, row, seconds, table, turns

PROMPT, TOKENS, ROUNDS = [504], 64, 5


def ours(quantized: bool) -> Iterator[dict[str, float]]:
    from snugfit import ops
    from snugfit.inference.engine import Sampling, complete
    from snugfit.model import load_model

    precision = ops.choose_precision("auto", "cpu", quantized)
    model = Ours(MEDIUM).model if quantized else load_model(folder_of(MEDIUM), "lora", precision)
    while True:
        yield {"speed": TOKENS / seconds(lambda: complete(model, [PROMPT], (), Sampling(TOKENS)))}


def transformers(dtype: str, nf4: bool) -> Iterator[dict[str, float]]:
    model, ids = peer_model(MEDIUM, dtype, nf4, training=False), torch.tensor([PROMPT])
    options = {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS, "do_sample": False}
    while True:
        yield {"speed": TOKENS / seconds(lambda: model.generate(ids, **options))}


def llama_cpp(file: str) -> Iterator[dict[str, float]]:
    options = f"-p 0 -n {TOKENS} -r 1 -t {os.cpu_count()} -o json"
    while True:
        yield {
            "speed": harness.output_of(["llama-bench", "-m", file, *options.split()])[0]["avg_ts"]
        }


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--gguf")
    arguments = parser.parse_args()
    harness.start(arguments, "transformers", "bitsandbytes")
    contestants = {
        "Snugfit, NF4 and an adapter": turns(ours, quantized=True),
        "Snugfit, 16 bits": turns(ours, quantized=False),
        "Transformers, bf16": turns(transformers, dtype="bfloat16", nf4=False),
        "Transformers, fp32": turns(transformers, dtype="float32", nf4=False),
        "Transformers, NF4": turns(transformers, dtype="bfloat16", nf4=True),
    }
    if arguments.gguf:
        contestants["llama.cpp"] = llama_cpp(arguments.gguf)
    rounds = [[next(each)["speed"] for each in contestants.values()] for _ in range(1 + ROUNDS)][1:]
    table(["contestant", "tokens/s", "the first row over this"])
    for i, name in enumerate(contestants):
        ratio = median(speeds[0] / speeds[i] for speeds in rounds)
        row(name, f"{median(speeds[i] for speeds in rounds):.1f}", f"{ratio:.2f}")


if __name__ == "__main__":
    main()
