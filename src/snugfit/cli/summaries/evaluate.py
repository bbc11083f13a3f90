"""What `eval` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import number, table
from snugfit.hardware import format_size
from snugfit.verbs.evaluate import EvalResult


def summary(result: EvalResult) -> Iterator[str]:
    quality = []
    for score in result.models:
        row = {"model": score.model, "loss": _with_error(score.loss, ".4f", score.loss_error)}
        row["perplexity"] = number(score.perplexity, ".5g")
        if len(result.models) > 1:
            row |= {
                "loss change": _with_error(score.loss_change, "+.4f", score.loss_change_error),
                "perplexity change": number(score.perplexity_change, "+.2%"),
                "KL": number(score.kl, ".4f"),
                "top-1": number(score.top1_agreement, ".1%"),
            }
        if any(each.kl is None for each in result.models):
            row["bits/byte"] = number(score.bits_per_byte, ".4f")
        if score.accuracy is not None:
            row |= {"accuracy": f"{score.accuracy:.1%}", "stopped": number(score.stopped, ".1%")}
        if any(each.left_out for each in result.models):
            row["examples"] = f"{score.examples:,} ({score.truncated:,} cut)"
            row["left out"] = f"{score.skipped:,}"
        row |= {
            "tokens": f"{score.tokens:,}",
            "size": format_size(score.bytes),
            "bits": number(score.bits_per_weight, ".2f"),
            "memory": format_size(score.peak_memory_bytes),
            "prompt tokens/s": f"{score.tokens_per_second:,.0f}",
            "new tokens/s": number(score.generated_tokens_per_second, ",.1f"),
        }
        quality.append(row)
    # A column for each model: there are more figures than a terminal has room for side by side.
    yield from table([key, *(row[key] for row in quality)] for key in quality[0])


def _with_error(value: float | None, style: str, error: float | None) -> str:
    return number(value, style) + (f" +/- {error:.4f}" if error else "")
