"""How near the machine's peak a step and its 4-bit matmuls run, and what a second thread gains.

    python benchmarks/limit.py [--avx2]

The peak is a loop of int8 matmuls that never leaves the registers. It is measured beside every
sample. Other tenants slow it more than they slow real work, which would flatter a share of medians,
so the fastest sample is set against the highest peak of the whole run.
"""

import json
import time
from collections.abc import Callable
from statistics import median
from typing import Any

import harness
import torch
from contestants import RANK, Ours, folder_of, random_examples
from harness import MEDIUM, SMALL, isolated, row, seconds, table

from snugfit import ops
from snugfit.ops.backends import native
from snugfit.ops.specs import LinearWeights

BATCH, LENGTH = 2, 512
TOKENS = BATCH * LENGTH


def peak() -> float:
    started = time.perf_counter()
    return native.kernels().spin("int8", 10_000_000) / (time.perf_counter() - started)


def rates(work: Callable[[], object], operations: float, samples: int) -> dict[str, Any]:
    work()
    pairs = [(operations / seconds(work), peak()) for _ in range(samples)]
    return {"rate": max(rate for rate, _ in pairs), "peak": max(most for _, most in pairs)}


def shapes(model: str) -> tuple[dict[str, Any], list[tuple[int, list[int]]]]:
    """The config, and a block's fused matmuls as (inputs, each layer's outputs)."""
    config = json.loads((folder_of(model) / "config.json").read_text())
    width, inner = config["hidden_size"], config["intermediate_size"]
    keys = width // config["num_attention_heads"] * config["num_key_value_heads"]
    fused = [(width, [width, keys, keys]), (width, [width]), (width, [inner] * 2), (inner, [width])]
    return config, fused


def matmuls(model: str) -> dict[str, Any]:
    """Both matmuls of a block's layers, with all their rounding and unpacking, without LoRA.

    The same block is used again and again, so its codes come from the cache.
    """
    cases, weights = [], 0
    for inputs, outputs in shapes(model)[1]:
        layers = [
            LinearWeights(ops.quantize_nf4(torch.randn(n, inputs), "weight")) for n in outputs
        ]
        x, dy = (torch.randn(TOKENS, n).bfloat16() for n in (inputs, sum(outputs)))
        cases.append((x.requires_grad_(), layers, dy))
        weights += inputs * sum(outputs)

    def work() -> None:
        for x, layers, dy in cases * 5:
            torch.autograd.grad(ops.fused_linear(x, layers, "int8"), x, dy)

    return rates(work, 5 * 4 * TOKENS * weights, 15)


def step(model: str) -> dict[str, Any]:
    """Useful operations are those of the mathematics: nothing masked, padded or done twice."""
    config, fused = shapes(model)
    width = config["hidden_size"]
    linear = sum(4 * inputs * n + 6 * RANK * (inputs + n) for inputs, ns in fused for n in ns)
    attention = 6 * 2 * width * (LENGTH + 1) / 2
    token = config["num_hidden_layers"] * (linear + attention) + 4 * width * config["vocab_size"]
    ours, examples = Ours(model, "int8"), random_examples(BATCH, LENGTH, 0)
    return rates(lambda: ours.step(examples), token * TOKENS, 7)


def threads() -> dict[str, Any]:
    ours, examples = Ours(SMALL), random_examples(BATCH, LENGTH, 0)

    def on(count: int) -> tuple[float, float]:
        torch.set_num_threads(count)
        return 1 / seconds(lambda: ours.step(examples)), peak()

    on(2)
    pairs = [(on(1), on(2)) for _ in range(7)]
    return {
        name: median(two[i] / one[i] for one, two in pairs)
        for i, name in enumerate(("step", "peak"))
    }


def main() -> None:
    harness.start(harness.parser(__doc__).parse_args())
    results = {
        f"{harness.short(model)}, {name}": isolated(function, model=model)
        for model in (SMALL, MEDIUM)
        for function, name in ((step, "a whole step"), (matmuls, "4-bit matmuls"))
    }
    most = max(result["peak"] for result in results.values())
    table(["work", "Gop/s", f"share of {most / 1e9:,.0f}"])
    for name, result in results.items():
        row(name, f"{result['rate'] / 1e9:,.0f}", f"{result['rate'] / most:.0%}")
    gain = isolated(threads)
    print(f"\nA second thread: {gain['step']:.2f}x for a step, {gain['peak']:.2f}x for the peak")


if __name__ == "__main__":
    main()
