"""What `export` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import table
from snugfit.cli.summaries.check import describe_check
from snugfit.cli.terminal import one_line
from snugfit.hardware import format_size
from snugfit.verbs.export import ExportResult


def summary(result: ExportResult) -> Iterator[str]:
    yield one_line(f"Wrote {result.output} ({result.format}, {format_size(result.bytes)}).")
    yield from table(
        [
            ("type", "tensors", "weights", "bits"),
            *(
                (each.type, str(each.tensors), f"{each.weights:,}", f"{each.bits_per_weight:.2f}")
                for each in result.types
            ),
        ]
    )
    if result.calibration_tokens:
        yield f"Calibrated on {result.calibration_tokens:,} tokens."
    yield from describe_check(result.check) if result.check else ["Not read back (--no-verify)."]
