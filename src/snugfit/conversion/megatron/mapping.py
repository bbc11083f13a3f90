"""Where each output tensor comes from, for `--dry-run`."""

from dataclasses import dataclass

from snugfit.conversion.megatron import keys
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.tensor_map import Tensors
from snugfit.conversion.opened import OpenedCheckpoint
from snugfit.families.spec import ModelSpec


@dataclass(frozen=True)
class MappedTensor:
    name: str  # Megatron's have their layer's and expert's number in the whole model
    sources: tuple[str, ...]  # none for zeros
    shape: tuple[int, ...]
    dtype: str
    split: str | None  # rows, columns or gated; None if it is not cut
    stages: tuple[int, ...]


def list_mapping(
    source: OpenedCheckpoint, tensors: Tensors, model: ModelSpec, layout: Layout | None
) -> tuple[MappedTensor, ...]:
    """Read off the planned tensors, so it shows what would really be copied."""
    stored = source.unconverted | source.stored
    origins = {(p.storage, p.start): name for name, each in stored.items() for p in each.pieces}
    homes: dict[object, list[tuple[int, str]]] = {}
    for (storage, start), name in sorted(origins.items(), key=lambda item: item[0][1]):
        homes.setdefault(storage, []).append((start, name))
    places = keys.placements(model, layout, tensors) if layout else {}
    if layout:
        tensors = keys.padded(model, layout, tensors) | source.unconverted
    mapping = []
    for name, tensor in tensors.items():
        sources = {
            next(key for start, key in reversed(homes[piece.storage]) if start <= piece.start): None
            for piece in tensor.pieces
        }
        split, stages = None, {}
        if layout and name in places:
            ways = layout.expert_tp if keys.EXPERT.fullmatch(name) else layout.tp
            split = keys.split_of(model, layout, name) if ways > 1 else None
            stages = {chunk % layout.pp: None for chunk in places[name]}
            name = keys.stored_name(model, layout, name)
        kind = type(split).__name__.lower() if split else None
        dtype = str(tensor.dtype).removeprefix("torch.")
        mapping.append(MappedTensor(name, tuple(sources), tensor.shape, dtype, kind, tuple(stages)))
    return tuple(sorted(mapping, key=lambda each: _natural(each.name)))


def _natural(name: str) -> list[str]:
    return [part.zfill(9) if part.isdecimal() else part for part in name.split(".")]
