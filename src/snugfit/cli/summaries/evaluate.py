"""What `eval` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import number, table
from snugfit.hardware import format_size
from snugfit.verbs.evaluate import EvalResult


def summary(result: EvalResult) -> Iterator[str]:
    rows = []
    for score in result.models:
        row = {
            "model": score.model,
            "loss": number(score.loss, ".4f"),
            "perplexity": number(score.perplexity, ".5g"),
            "tokens": f"{score.tokens:,}",
            "size": format_size(score.bytes),
            "bits": number(score.bits_per_weight, ".2f"),
            "tokens/s": f"{score.tokens_per_second:,.0f}",
        }
        if len(result.models) > 1:
            row |= {"KL": number(score.kl, ".4f"), "top-1": number(score.top1_agreement, ".1%")}
        if score.accuracy is not None:
            row |= {"accuracy": f"{score.accuracy:.1%}", "stopped": number(score.stopped, ".1%")}
        rows.append(row)
    yield from table([list(rows[0]), *(list(row.values()) for row in rows)])
