"""What `export` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import table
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
    if not (check := result.check):
        yield "Not read back (--no-verify)."
        return
    yield (
        f"Read back, over {check.tokens} tokens: KL {check.kl:.2g} from the source, the same next "
        f"token in {check.top1_agreement:.1%}, logits within {check.max_logit_difference:.2g}."
    )
    if check.base_kl is not None:
        yield f"The base without the adapter is at KL {check.base_kl:.2g}."
