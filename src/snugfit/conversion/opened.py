"""A checkpoint that has been opened, whatever its format."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from snugfit.checkpoints.streaming.lazy import LazyTensor
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.tensor_map import TensorMap, Tensors
from snugfit.errors import SnugfitError
from snugfit.families.sublayers import Shapes


@dataclass(frozen=True)
class OpenedCheckpoint:
    folders: list[Path]  # all that it reads from; messages name the first
    stored: Tensors  # under the names in its files; for Megatron, the same as `tensors`
    # In the usual Hugging Face spelling or, if there is a `layout`, as Megatron's whole model.
    tensors: Tensors
    write_companions: Callable[[Path], None]  # the config, the tokenizer and the like
    tensor_map: TensorMap | None = None  # None for a family that Megatron lacks
    unconverted: Tensors = field(default_factory=dict)
    spellings: list[str] = field(default_factory=list)
    layout: Layout | None = None
    padded: Tensors = field(default_factory=dict)  # Megatron's embedding and head, with all rows

    def as_hugging_face(self) -> Tensors:
        if self.layout is None or self.tensor_map is None:
            return self.tensors
        reverted = self.tensor_map.to_megatron.revert(self.tensors)
        in_order = {name: reverted[name] for name in self.tensor_map.shapes if name in reverted}
        return in_order | reverted

    def as_megatron(self) -> Tensors:
        if self.layout is not None or self.tensor_map is None:
            return self.tensors
        return self.tensor_map.to_megatron.apply(self.tensors)


def check_tensors(where: object, tensors: Mapping[str, LazyTensor], shapes: Shapes) -> None:
    """Every tensor is there, known, and of the right shape."""
    missing = [name for name in shapes if name not in tensors]
    unknown = [name for name in tensors if name not in shapes]
    faults = [
        f"{fault} {', '.join(map(repr, names[:3]))}"
        + (f" and {len(names) - 3:,} more" if len(names) > 3 else "")
        for fault, names in {"it lacks": missing, "nothing uses": unknown}.items()
        if names
    ]
    if faults:
        raise SnugfitError(f"{where} does not match the model's config: {'; '.join(faults)}.")
    for name, shape in shapes.items():
        if tensors[name].shape != shape:
            raise SnugfitError(
                f"{where}: {name!r} has the shape {list(tensors[name].shape)}, "
                f"but the config implies {list(shape)}."
            )
        if not tensors[name].dtype.is_floating_point or tensors[name].dtype.itemsize < 2:
            raise SnugfitError(
                f"{where}: {name!r} has the type {tensors[name].dtype}; dequantize the model first."
            )
