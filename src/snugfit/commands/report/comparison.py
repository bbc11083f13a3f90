"""The report of `eval`: size against quality, and where each model's errors lie."""

from collections.abc import Mapping, Sequence
from typing import Any

from snugfit.checkpoints.quantization_config import QuantizationConfig
from snugfit.commands.report import charts
from snugfit.commands.report.page import render


def render_comparison(
    scores: Sequence[Mapping[str, Any]],
    quantizations: Sequence[QuantizationConfig | None],
    data: str,
) -> str:
    def against_size(title: str, key: str) -> charts.Chart:
        points = {
            f"{index}": [(score["bytes"] / unit, score[key])]
            for index, score in enumerate(scores, 1)
        }
        return charts.line_chart(title, points)

    largest = max(score["bytes"] for score in scores)
    unit, size = (2**20, "MiB") if largest >= 5 << 20 else (2**10, "KiB")
    shared_tokens = all(score["kl"] is not None for score in scores)
    plotted = [(against_size("Bits per byte of text", "bits_per_byte"), f"size, {size}")]
    if shared_tokens:
        plotted = [(against_size("Perplexity", "perplexity"), f"size, {size}")]
    if any(score["kl"] for score in scores):
        plotted.append((against_size("KL divergence from model 1", "kl"), f"size, {size}"))
    drift = {
        f"{index}": [(block, 100 * error) for block, error in enumerate(score["block_errors"])]
        for index, score in enumerate(scores, 1)
        if len(score["block_errors"]) > 1
    }
    if drift:
        plotted.append((charts.line_chart("Error of each block's output, %", drift), "block"))
    layers = [
        (index, charts.heat_map(_by_layer(each.errors)), charts.heat_map(_bits(each)))
        for index, each in enumerate(quantizations, 1)
        if each and each.errors and each.errors.keys() == each.tensors.keys()
    ]
    return render("comparison.html", scores=scores, charts=plotted, layers=layers, data=data)


def _by_layer(values: Mapping[str, float]) -> dict[str, float]:
    return {name.removesuffix(".weight"): value for name, value in values.items()}


def _bits(quantization: QuantizationConfig) -> dict[str, float]:
    return _by_layer({name: each.scheme.bits for name, each in quantization.tensors.items()})
