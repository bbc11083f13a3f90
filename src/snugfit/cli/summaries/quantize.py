"""What `quantize` prints."""

import shlex
from collections.abc import Iterator

from snugfit.cli.summaries import table
from snugfit.cli.summaries.check import describe_check
from snugfit.hardware import format_duration, format_size
from snugfit.verbs.quantize import QuantizeResult


def summary(result: QuantizeResult) -> Iterator[str]:
    tokens = f", calibrated on {result.calibration_tokens:,} tokens" * bool(
        result.calibration_tokens
    )
    share = result.bytes / result.original_bytes
    schemes = (f"{count} in {_named(scheme)}" for scheme, count in result.schemes.items())
    yield from table(
        [
            ("output", result.output),
            ("method", result.method + tokens),
            (
                "size",
                f"{format_size(result.bytes)}, {share:.0%} of {format_size(result.original_bytes)}",
            ),
            ("bits per weight", f"{result.bits_per_weight:.3f}"),
            ("layers", ", ".join(schemes)),
            ("embeddings", ", ".join(map(_named, result.embeddings)) or "unchanged"),
            ("time", format_duration(result.seconds)),
            ("peak memory", format_size(result.peak_memory_bytes)),
            ("what it cost", f"snugfit eval ORIGINAL {shlex.quote(result.output)} --data FILE"),
        ]
    )
    if result.check:
        yield from describe_check(result.check)


def _named(scheme: str) -> str:
    return "16 bits" if scheme == "16" else scheme
