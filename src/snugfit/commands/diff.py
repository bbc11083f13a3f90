"""`diff`: two checkpoints, bit by bit, whatever their formats and layouts."""

from collections.abc import Iterator
from dataclasses import dataclass

from snugfit.commands.cli.tables import table
from snugfit.conversion.comparing import Difference, compare
from snugfit.options.diff import DiffOptions

_MOST_ROWS = 40


@dataclass(frozen=True)
class DiffResult:
    identical: bool
    tensors: int  # in either checkpoint
    differences: list[Difference]

    @property
    def exit_status(self) -> int:
        return 0 if self.identical else 1


def diff(options: DiffOptions) -> DiffResult:
    differences, tensors = compare(options)
    return DiffResult(not differences, tensors, differences)


def summary(result: DiffResult) -> Iterator[str]:
    if result.identical:
        yield f"Identical: all {result.tensors:,} tensors agree bit for bit."
        return
    yield from table((each.name, _explained(each)) for each in result.differences[:_MOST_ROWS])
    more = "; --json lists them all" if len(result.differences) > _MOST_ROWS else ""
    yield f"{len(result.differences):,} of {result.tensors:,} tensors differ{more}."


def _explained(difference: Difference) -> str:
    if difference.a is None or difference.b is None:
        return "only in A" if difference.a else "only in B"
    parts = [] if difference.kind == "values" else [f"{difference.a} in A, {difference.b} in B"]
    if count := difference.differing_values:
        gap = difference.max_abs_difference
        size = "with NaN or Inf" if gap is None else f"by up to {gap:.3g}"
        parts.append(f"{count:,} {'value differs' if count == 1 else 'values differ'} {size}")
    return "; ".join(parts)
