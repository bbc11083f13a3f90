"""The profile file: what `snugfit profile -o` writes, which is also what `--json` prints."""

import dataclasses
import typing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeVar, cast

from snugfit.checkpoints.documents import read_document
from snugfit.errors import SnugfitError
from snugfit.options.method import BASE_BITS, Method

FORMAT = "snugfit-profile"
VERSION = 2

# `layer` is attention and MLP together, for a model that cannot be cut between them.
Kind = Literal["embedding", "attention", "mlp", "experts", "layer", "norm", "head"]
Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
Record = TypeVar("Record")


@dataclass(frozen=True)
class Measurement:
    """One block at one setting. Times are medians; all are None if the block did not fit."""

    block: str
    kind: Kind
    layers: list[int]  # all those whose block is the same as this one
    micro_batch: int
    length: int
    tp: int
    precision: str
    fits: bool
    trained_bytes: int
    frozen_bytes: int
    forward_seconds: float | None = None
    backward_seconds: float | None = None
    recompute_seconds: float | None = None  # what running the forward a second time adds
    optimizer_seconds: float | None = None
    spread: float | None = None  # of forward plus backward: interquartile range / median
    saved_bytes: int | None = None
    transient_bytes: int | None = None


@dataclass(frozen=True)
class Collective:
    operation: Operation
    processes: int
    bytes: int  # of the whole tensor
    seconds: float
    spread: float


@dataclass(frozen=True)
class Machine:
    device: str  # its name
    is_cpu: bool
    kernels: str
    threads: int
    memory_bytes: int  # that each process could use
    processes: int
    processes_per_node: int
    torch: str


@dataclass(frozen=True)
class Profile:
    format: str
    version: int
    model: str
    fingerprint: str  # of the sizes of the model's blocks; the number of layers may differ
    adapter: str
    method: Method
    base_bits: int
    rank: int
    targets: list[str]
    repeats: int
    machine: Machine
    blocks: list[Measurement]
    collectives: list[Collective]

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(block.precision for block in self.blocks))


def read_profile(path: Path) -> Profile:
    stored = read_document(path, FORMAT, VERSION, "snugfit profile")
    if stored["version"] == 1:
        stored["base_bits"] = BASE_BITS.get(cast(Method, str(stored.get("method"))))
    try:
        profile = _built(Profile, stored)
    except ValueError as error:
        raise SnugfitError(f"{path} is damaged: {error} is missing or wrong.") from None
    sizes = [n for each in profile.blocks for n in (each.micro_batch, each.length, each.tp)]
    sizes += [n for each in profile.collectives for n in (each.processes - 1, each.bytes)]
    sizes += [profile.machine.processes, profile.machine.processes_per_node, profile.rank]
    blank = any(each.fits and None in dataclasses.astuple(each) for each in profile.blocks)
    blank = blank or any(each.fits and not each.forward_seconds for each in profile.blocks)
    if blank or min(sizes) < 1:
        raise SnugfitError(f"{path} is damaged: a size is 0, or a measurement is empty.")
    return profile


def _built(record: type[Record], stored: Any, name: str = "") -> Record:
    """Raises ValueError with the name of the field that is not of its declared type."""
    if not isinstance(stored, dict):
        raise ValueError(name)
    hints = typing.get_type_hints(record)
    return record(**{key: _checked(hint, stored.get(key), key) for key, hint in hints.items()})


def _checked(hint: Any, value: Any, name: str) -> Any:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if isinstance(hint, type) and dataclasses.is_dataclass(hint):
        return _built(hint, value, name)
    if origin is list and isinstance(value, list):
        return [_checked(members[0], item, name) for item in value]
    if origin is Literal and value in members:
        return value
    if type(None) in members:
        return None if value is None else _checked(members[0], value, name)
    if hint in (int, float) and type(value) in (int, hint) and 0 <= value < 1e30:
        return value
    if hint in (str, bool) and type(value) is hint:
        return value
    raise ValueError(name)
