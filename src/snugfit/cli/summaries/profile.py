"""What `profile` prints."""

from collections.abc import Iterator

from snugfit.cli.summaries import table
from snugfit.cli.terminal import one_line
from snugfit.files.profile import Measurement
from snugfit.options.method import describe_method
from snugfit.verbs.profile import ProfileResult

_SETTING = ("block", "count", "precision", "tp", "batch")
_TIMES = ("forward", "backward", "recompute", "optimizer", "spread")
_SIZES = ("trained", "frozen", "saved", "transient")


def summary(result: ProfileResult) -> Iterator[str]:
    machine = result.machine
    threads = f", {machine.threads} thread{'s' * (machine.threads > 1)}" * machine.is_cpu
    method = describe_method(result.method, result.base_bits)
    yield one_line(f"{result.model}, {method}, on {machine.device}{threads}")
    yield "Times are medians in milliseconds, and sizes are in MiB.\n"
    blocks = sorted(result.blocks, key=lambda b: (b.precision, b.tp, b.length, b.micro_batch))
    yield from table([(*_SETTING, *_TIMES, *_SIZES), *map(_row, blocks)])
    if not (machine.is_cpu or all(block.fits for block in blocks)):
        yield "\nWhat does not fit this GPU may fit with --device cpu."
    if result.collectives:
        sizes = sorted({each.bytes for each in result.collectives})
        rows = {each.operation: [str(each.operation)] for each in result.collectives}
        for each in result.collectives:
            rows[each.operation].append(_milliseconds(each.seconds))
        yield ""
        title = f"{machine.processes} processes"
        yield from table([(title, *(f"{size / 2**20:.3g} MiB" for size in sizes)), *rows.values()])


def _row(block: Measurement) -> list[str]:
    setting = block.precision, str(block.tp), f"{block.micro_batch} x {block.length}"
    times = [_milliseconds(getattr(block, f"{name}_seconds")) for name in _TIMES[:-1]]
    spread = "-" if block.spread is None else f"{block.spread:.0%}"
    sizes = (getattr(block, f"{name}_bytes") for name in _SIZES)
    return [
        *(block.block, str(len(block.layers) or 1), *setting),
        *(times if block.fits else ["does not fit", *times[1:]]),
        spread,
        *("-" if size is None else f"{size / 2**20:,.1f}" for size in sizes),
    ]


def _milliseconds(seconds: float | None) -> str:
    return "-" if seconds is None else f"{seconds * 1000:,.2f}"
