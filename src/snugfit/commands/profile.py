"""`profile`: the time and memory of each block, and under `torchrun` of the collectives."""

import dataclasses
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import product
from pathlib import Path

import torch

from snugfit import hardware, ops
from snugfit.blocks import Setting
from snugfit.blocks.choosing import choose_adapter
from snugfit.checkpoints import atomic
from snugfit.checkpoints.adapter import LoraSettings
from snugfit.checkpoints.base_model import find_config
from snugfit.checkpoints.documents import is_document, read_json
from snugfit.checkpoints.output import Output
from snugfit.checkpoints.profile import FORMAT, VERSION, Machine, Measurement, Profile
from snugfit.commands.cli.tables import table
from snugfit.commands.cli.terminal import one_line
from snugfit.commands.report.page import shareable
from snugfit.errors import SnugfitError
from snugfit.model import choose_device
from snugfit.options import DEFAULT_MAX_LENGTH, named_targets
from snugfit.options.declared import parse_size
from snugfit.options.method import (
    BASE_BITS,
    DEFAULT_BASE_BITS,
    asked_bits,
    describe_method,
    method_of,
)
from snugfit.options.profile import ProfileOptions
from snugfit.planning.collectives import measure_collectives
from snugfit.planning.configs import read_shape
from snugfit.planning.profiler import Profiler, Size
from snugfit.planning.shape import Shape
from snugfit.progress import progress, silenced
from snugfit.training.distributed.place import place
from snugfit.training.distributed.rendezvous import rendezvous

# Only live tensors are counted, and the process holds more than those.
_SHARE_FOR_TENSORS = 0.7


@dataclass(frozen=True)
class ProfileResult(Profile):
    """What the profile's file holds."""


def profile(options: ProfileOptions) -> ProfileResult:
    config, here = find_config(options.model), place()
    output = None
    if options.output:
        output = Output(Path(options.output), options.overwrite, partial(is_document, FORMAT))
        output.check([config, *options.inputs])
    name, adapter = choose_adapter(str(options.adapter), config.parent)
    shape = _shape(config)
    device = choose_device(options.device)
    if device.type == "cuda" and device.index is None:
        device = choose_device(f"cuda:{here.local_rank}")
    usual = DEFAULT_BASE_BITS[0] if options.adapter == "auto" else BASE_BITS["full"]
    bits = asked_bits(options.method, options.base_bits) or usual
    method = method_of(bits)
    if method == "full":
        options.warn_of_unused(["rank", "targets"], "with --method full")
    targets = named_targets(options.targets)
    lora = LoraSettings(options.rank or LoraSettings.rank, targets=targets)
    precisions = dict.fromkeys(
        ops.choose_precision(each, device, bits < 16, trains_base=method == "full")
        for each in options.precision or ["auto"]
    )
    settings = [
        Setting(method, precision, None if method == "full" else lora, tp, device, bits)
        for precision, tp in product(precisions, _counts(options.tp, 1))
    ]
    sizes = [
        Size(*size) for size in product(_counts(options.micro_batch, 1), _lengths(options, shape))
    ]
    machine, free = _machine(options, device)
    kinds = [layer.attention for layer in shape.layers] if shape else []
    profiler = Profiler(adapter, config.parent, options.repeats, free * _SHARE_FOR_TENSORS, kinds)
    for setting in settings[1:]:  # a size that cannot be built is refused before any measuring
        with adapter.context(setting):
            adapter.build(config.parent, setting)

    blocks, collectives = [], []
    with silenced(here.rank > 0), rendezvous(device) if here.processes > 1 else nullcontext():
        # Every rank measures at once, so they compete for the machine as they would in training.
        with _explained(name), progress("Profiling", unit="block") as advance:
            for setting in settings:
                for measurement in profiler.measure(setting, sizes):
                    blocks.append(measurement)
                    advance(1, measurement.block)
        if here.processes > 1:
            collectives = measure_collectives(device, options.repeats)
    result = ProfileResult(
        format=FORMAT,
        version=VERSION,
        model=str(options.model),
        fingerprint=shape.fingerprint if shape else "",
        adapter=name,
        method=method,
        base_bits=bits,
        rank=lora.rank,
        targets=list(targets),
        repeats=options.repeats,
        machine=machine,
        blocks=blocks,
        collectives=collectives,
    )
    if output and here.rank == 0:
        with output.writing() as path:
            atomic.write_json(path, dataclasses.asdict(result) | {"model": shareable(result.model)})
    return result


@contextmanager
def _explained(adapter: str) -> Iterator[None]:
    """The fallback guesses how a model is laid out. A user's own adapter keeps its traceback."""
    try:
        yield
    except (AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        if adapter != "fallback" or isinstance(error, torch.OutOfMemoryError):
            raise
        raise SnugfitError(
            f"This model does not run when cut into blocks ({error!r:.200}); give an --adapter."
        ) from error


def _shape(config: Path) -> Shape | None:
    """A model that the planner cannot read can still be profiled."""
    values = read_json(config)
    try:
        return read_shape(values, str(config), warn=False)
    except SnugfitError:
        return None


def _counts(given: object, default: int) -> list[int]:
    return list(dict.fromkeys(given)) if isinstance(given, tuple) else [default]


def _lengths(options: ProfileOptions, shape: Shape | None) -> list[int]:
    context = shape and shape.context_length
    lengths = _counts(options.max_length, min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH))
    if shape and 0 < shape.positions < max(lengths):
        raise SnugfitError(
            f"--max-length must be at most {shape.positions}, the positions that "
            f"{options.model} has, not {max(lengths)}."
        )
    return lengths


def _machine(options: ProfileOptions, device: torch.device) -> tuple[Machine, int]:
    """Also the bytes that are free."""
    here, name = place(), hardware.cpu_name() if device.type == "cpu" else str(device)
    if device.type == "cuda":
        name, (free, memory) = torch.cuda.get_device_name(device), torch.cuda.mem_get_info(device)
    else:
        free = hardware.free_memory() // here.processes_per_node
        memory = free + hardware.resident_memory()
    if options.memory is not None:
        free = min(free, parse_size(options.memory) - (memory - free))
    machine = Machine(
        device=name,
        is_cpu=device.type == "cpu",
        kernels=ops.kernels(device),
        threads=torch.get_num_threads(),
        memory_bytes=memory,
        processes=here.processes,
        processes_per_node=here.processes_per_node,
        torch=str(torch.__version__),
    )
    return machine, free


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
