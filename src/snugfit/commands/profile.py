"""`profile`: the time and memory of each block, and under `torchrun` of the collectives."""

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from snugfit.checkpoints import atomic
from snugfit.checkpoints.base_model import find_config
from snugfit.checkpoints.documents import is_document
from snugfit.checkpoints.output import Output
from snugfit.checkpoints.profile import FORMAT, Measurement, Profile
from snugfit.commands.cli.tables import table
from snugfit.commands.cli.terminal import one_line
from snugfit.commands.report.page import shareable
from snugfit.options.method import (
    describe_method,
)
from snugfit.options.profile import ProfileOptions
from snugfit.planning.profiling import measure_profile
from snugfit.training.distributed.place import place


@dataclass(frozen=True)
class ProfileResult(Profile):
    """What the profile's file holds."""


def profile(options: ProfileOptions) -> ProfileResult:
    config = find_config(options.model)
    output = None
    if options.output:
        output = Output(Path(options.output), options.overwrite, partial(is_document, FORMAT))
        output.check([config, *options.inputs])
    result = ProfileResult(**vars(measure_profile(options, config)))
    if output and place().rank == 0:
        with output.writing() as path:
            atomic.write_json(path, dataclasses.asdict(result) | {"model": shareable(result.model)})
    return result


_SETTING = ("block", "count", "precision", "tp", "batch")
_TIMES = ("forward", "backward", "recompute", "optimizer", "spread")
_SIZES = ("trained", "frozen", "saved", "transient")


def summary(result: ProfileResult) -> Iterator[str]:
    machine = result.machine
    device = machine.device
    if machine.is_cpu:
        device += f", {machine.threads} thread{'s' if machine.threads > 1 else ''}"
    method = describe_method(result.method, result.base_bits)
    yield one_line(f"{result.model}, {method}, on {device}")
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
