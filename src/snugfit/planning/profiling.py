"""From the options to a profile: every block at every setting, and then the collectives."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from itertools import product
from pathlib import Path

import torch

from snugfit import hardware, ops
from snugfit.blocks import Setting
from snugfit.blocks.choosing import choose_adapter
from snugfit.checkpoints.adapter import LoraSettings
from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.profile import FORMAT, VERSION, Machine, Profile
from snugfit.errors import SnugfitError
from snugfit.families.spec import ModelSpec
from snugfit.model import choose_device
from snugfit.options import DEFAULT_MAX_LENGTH, named_targets
from snugfit.options.declared import parse_size
from snugfit.options.method import BASE_BITS, DEFAULT_BASE_BITS, asked_bits, method_of
from snugfit.options.profile import ProfileOptions
from snugfit.planning.collectives import measure_collectives
from snugfit.planning.profiled import fingerprint
from snugfit.planning.profiler import Profiler, Size
from snugfit.planning.request import read_language_model
from snugfit.progress import progress, silenced
from snugfit.training.distributed.place import place
from snugfit.training.distributed.rendezvous import rendezvous

# Only live tensors are counted, and the process holds more than those.
_SHARE_FOR_TENSORS = 0.7


def measure_profile(options: ProfileOptions, config: Path) -> Profile:
    here = place()
    name, adapter = choose_adapter(str(options.adapter), config.parent)
    spec = _read_spec(config)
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
        Size(*size) for size in product(_counts(options.micro_batch, 1), _lengths(options, spec))
    ]
    machine, free = _machine(options, device)
    kinds = spec.attentions if spec else ()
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
    return Profile(
        format=FORMAT,
        version=VERSION,
        model=str(options.model),
        fingerprint=fingerprint(spec) if spec else "",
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


def _read_spec(config: Path) -> ModelSpec | None:
    """A model that the planner cannot read can still be profiled."""
    values = read_json(config)
    try:
        with silenced(True):
            return read_language_model(values, str(config))
    except SnugfitError:
        return None


def _counts(given: object, default: int) -> list[int]:
    return list(dict.fromkeys(given)) if isinstance(given, tuple) else [default]


def _lengths(options: ProfileOptions, spec: ModelSpec | None) -> list[int]:
    context = spec and spec.context_length
    lengths = _counts(options.max_length, min(DEFAULT_MAX_LENGTH, context or DEFAULT_MAX_LENGTH))
    if spec and 0 < spec.learned_positions < max(lengths):
        raise SnugfitError(
            f"--max-length must be at most {spec.learned_positions}, the positions that "
            f"{options.model} has, not {max(lengths)}."
        )
    return lengths


def _machine(options: ProfileOptions, device: torch.device) -> tuple[Machine, int]:
    """This machine, and the bytes that are free on its device."""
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
