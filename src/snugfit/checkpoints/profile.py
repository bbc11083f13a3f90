"""The profile file: what `snugfit profile -o` writes, which is also what `--json` prints."""

from dataclasses import astuple, dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta

from snugfit.checkpoints.documents import parse_record, read_document
from snugfit.errors import SnugfitError
from snugfit.options.method import BASE_BITS, Method

FORMAT = "snugfit-profile"
VERSION = 2

# `layer` is attention and MLP together, for a model that cannot be cut between them.
Kind = Literal["embedding", "attention", "mlp", "experts", "layer", "norm", "head"]
Operation = Literal["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send"]
_Count = Annotated[int, Meta(ge=0, le=2**62)]
_Size = Annotated[int, Meta(ge=1, le=2**62)]
_Amount = Annotated[float, Meta(ge=0, lt=1e30)]


@dataclass(frozen=True)
class Measurement:
    """One block at one setting. Times are medians; all are None if the block did not fit."""

    block: str
    kind: Kind
    layers: list[_Count]  # all those whose block is the same as this one
    micro_batch: _Size
    length: _Size
    tp: _Size
    precision: str
    fits: bool
    trained_bytes: _Count
    frozen_bytes: _Count
    forward_seconds: _Amount | None = None
    backward_seconds: _Amount | None = None
    recompute_seconds: _Amount | None = None  # what running the forward a second time adds
    optimizer_seconds: _Amount | None = None
    spread: _Amount | None = None  # of forward plus backward: interquartile range / median
    saved_bytes: _Count | None = None
    transient_bytes: _Count | None = None


@dataclass(frozen=True)
class Collective:
    operation: Operation
    processes: Annotated[int, Meta(ge=2, le=2**62)]
    bytes: _Size  # of the whole tensor
    seconds: _Amount
    spread: _Amount


@dataclass(frozen=True)
class Machine:
    device: str  # its name
    is_cpu: bool
    kernels: str
    threads: _Count
    memory_bytes: _Count  # that each process could use
    processes: _Size
    processes_per_node: _Size
    torch: str


@dataclass(frozen=True)
class Profile:
    format: str
    version: _Count
    model: str
    fingerprint: str  # of the sizes of the model's blocks; the number of layers may differ
    adapter: str
    method: Method
    base_bits: _Count
    rank: _Size
    targets: list[str]
    repeats: _Count
    machine: Machine
    blocks: list[Measurement]
    collectives: list[Collective]

    @property
    def precisions(self) -> list[str]:
        return list(dict.fromkeys(block.precision for block in self.blocks))


def read_profile(path: Path) -> Profile:
    stored = read_document(path, FORMAT, "snugfit profile")
    profile = parse_record(Profile, stored, path, VERSION, _upgrade)
    for block in profile.blocks:
        if block.fits and (None in astuple(block) or not block.forward_seconds):
            raise SnugfitError(f"{path} is damaged: the measurement of {block.block} is empty.")
    return profile


def _upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    return stored | {"base_bits": BASE_BITS[stored["method"]]} if stored["version"] == 1 else stored
