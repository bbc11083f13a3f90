"""The file that `snugfit plan -o` writes: what `--json` prints, without absolute paths."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta

from snugfit.checkpoints.documents import parse_record, read_document

FORMAT = "snugfit-plan"
VERSION = 1

_Size = Annotated[int, Meta(ge=1)]


@dataclass(frozen=True)
class PlannedLayout:
    """How a plan's first strategy splits the weights."""

    tp: _Size
    pp: _Size
    vpp: _Size
    ep: _Size  # each expert is also cut `tp` ways
    # Layers in each of the `pp * vpp` chunks, in the model's order. Chunk c is on stage c % pp.
    layers_per_chunk: tuple[_Size, ...]
    layers_per_stage: list[int]
    fits: bool

    def __post_init__(self) -> None:
        chunks = self.layers_per_chunk
        if len(chunks) != self.pp * self.vpp or self.layers_per_stage != [
            sum(chunks[stage :: self.pp]) for stage in range(self.pp)
        ]:
            raise ValueError("pp, vpp, layers_per_stage and layers_per_chunk disagree")


def read_plan(path: Path) -> PlannedLayout:
    stored = read_document(path, FORMAT, "snugfit plan -o")
    return parse_record(PlannedLayout, stored, path, VERSION, lambda plan: plan["strategies"][0])
