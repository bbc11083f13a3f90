"""The folder format of `torch.distributed.checkpoint`.

`.metadata` lists each tensor's chunks; a chunk is a `torch.save` of its own inside a `.distcp`
file. PyTorch's reader would run that pickle, and its writer needs the tensors in memory.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch

from snugfit.checkpoints.streaming import pickles
from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.lazy import LazyTensor, Shape
from snugfit.checkpoints.streaming.pickles import Call, Entries, Instance, Named
from snugfit.checkpoints.streaming.torch_file import DAMAGE, add_torch_file, read_torch_file
from snugfit.errors import SnugfitError, unreadable

METADATA = ".metadata"
_CLASSES = "torch.distributed.checkpoint.metadata."


class Extent(NamedTuple):
    file: str
    start: int
    length: int


@dataclass
class Chunked:
    shape: Shape
    chunks: dict[Shape, LazyTensor] = field(default_factory=dict)  # by corner


class DistcpReader:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._shapes: dict[str, Shape] = {}
        self._corners: dict[str, dict[Shape, Shape]] = {}
        self._places: dict[tuple[str, Shape | None], Extent] = {}
        try:
            self._list(pickles.loads((folder / METADATA).read_bytes()).state)
        except OSError as error:
            raise unreadable(folder / METADATA, error) from error
        except DAMAGE:
            raise SnugfitError(f"{folder / METADATA} is truncated or damaged.") from None

    def _list(self, metadata: dict[str, Any]) -> None:
        for key, entry in metadata["state_dict_metadata"].items():
            if entry.path == _CLASSES + "TensorStorageMetadata":
                self._shapes[str(key)] = _shape(entry.state["size"])
                self._corners[str(key)] = {
                    _shape(chunk.state["offsets"]): _shape(chunk.state["sizes"])
                    for chunk in entry.state["chunks"]
                }
        for index, place in metadata["storage_data"].items():
            corner, file = index.state.get("offset"), place.state["relative_path"]
            if Path(file).name != file:
                raise ValueError(file)
            if place.state.get("transform_descriptors"):
                raise SnugfitError(f"{self._folder} is compressed; save it without extensions.")
            key = index.state["fqn"], None if corner is None else _shape(corner)
            self._places[key] = Extent(file, int(place.state["offset"]), int(place.state["length"]))

    def tensors(self, wanted: Callable[[str], bool]) -> dict[str, Chunked]:
        found = {key: Chunked(shape) for key, shape in self._shapes.items() if wanted(key)}
        for key, tensor in found.items():
            for corner, shape in self._corners[key].items():
                chunk = self.read(key, corner)
                fits = len(corner) == len(shape) == len(tensor.shape)
                if not (fits and isinstance(chunk, LazyTensor) and chunk.shape == shape):
                    raise SnugfitError(
                        f"{self._folder}: the part of {key!r} at {corner} is missing, misshapen "
                        "or of an unusual type."
                    )
                tensor.chunks[corner] = chunk
        return found

    def has_object(self, part: str) -> bool:
        return any(part in key for key, corner in self._places if corner is None)

    def read(self, key: str, corner: Shape | None = None) -> Any:
        """A chunk or an object; None if there is no such thing."""
        if (place := self._places.get((key, corner))) is None:
            return None
        path, needed = self._folder / place.file, place.start + place.length
        if not path.is_file():
            raise SnugfitError(f"{path} is missing, though {METADATA} lists it.")
        if needed > path.stat().st_size:
            raise SnugfitError(f"{path} is truncated; copy it again.")
        return read_torch_file(path, place.start, place.length)


def _shape(size: Any) -> Shape:
    sizes = tuple(size if isinstance(size, list | tuple) else size.arguments[0])
    if not all(type(each) is int and each >= 0 for each in sizes):
        raise ValueError(sizes)
    return sizes


class DistcpWriter:
    def __init__(self) -> None:
        self._files: dict[str, FilePlan] = {}
        self._tensors: dict[str, Chunked] = {}
        self._places: dict[tuple[str, Shape | None], Extent] = {}

    def _add(self, file: str, value: Any) -> Extent:
        plan = self._files.setdefault(file, FilePlan())
        start = plan.size
        add_torch_file(plan, value)
        return Extent(file, start, plan.size - start)

    def add_chunk(self, file: str, key: str, whole: Shape, corner: Shape, part: LazyTensor) -> None:
        self._tensors.setdefault(key, Chunked(whole)).chunks[corner] = part
        self._places[key, corner] = self._add(file, part)

    def add_objects(self, file: str, keys: list[str], value: Any) -> None:
        """One value under many keys."""
        self._places |= dict.fromkeys(((key, None) for key in keys), self._add(file, value))

    def files(self) -> dict[str, FilePlan]:
        entries = {key: _tensor_entry(tensor) for key, tensor in self._tensors.items()}
        places = []
        for (key, corner), place in self._places.items():
            entries.setdefault(key, Instance(_CLASSES + "BytesStorageMetadata", {}))
            index = {"fqn": key, "index": None, "offset": corner and _size(corner)}
            stored = {"relative_path": place.file, "offset": place.start, "length": place.length}
            places.append(
                (
                    Instance(_CLASSES + "MetadataIndex", index),
                    Instance("torch.distributed.checkpoint.filesystem._StorageInfo", stored),
                )
            )
        state: dict[str, Any] = {"state_dict_metadata": entries, "storage_data": Entries(places)}
        state |= dict.fromkeys(("planner_data", "storage_meta"))
        metadata = pickles.dumps(Instance(_CLASSES + "Metadata", state))
        return self._files | {METADATA: FilePlan.holding(metadata)}


def _size(shape: Shape) -> Call:
    return Call("torch.Size", (shape,))


def _tensor_entry(tensor: Chunked) -> Instance:
    # Each chunk keeps its own type, and is cast as it is loaded.
    dtype = functools.reduce(torch.promote_types, (each.dtype for each in tensor.chunks.values()))
    strided = Call("torch.serialization._get_layout", ("torch.strided",))
    contiguous = Call(_CLASSES + "_MEM_FORMAT_ENCODING", (0,))
    properties = (Named(str(dtype)), strided, False, contiguous, False)
    boxes = ({"offsets": _size(at), "sizes": _size(x.shape)} for at, x in tensor.chunks.items())
    state = {
        "properties": Instance(_CLASSES + "TensorProperties", properties),
        "size": _size(tensor.shape),
        "chunks": [Instance(_CLASSES + "ChunkStorageMetadata", box) for box in boxes],
    }
    return Instance(_CLASSES + "TensorStorageMetadata", state)
