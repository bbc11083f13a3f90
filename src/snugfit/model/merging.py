"""Any model as the dense tensors that it amounts to, made one at a time.

merged = Merged(open_model(name), torch.float32)
for name, like in merged.layout.items():  # meta tensors: nothing has been read
    tensor = merged.read(name)
"""

import math
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from snugfit import ops
from snugfit.checkpoints.checkpoint import Checkpoint
from snugfit.checkpoints.documents import read_json, without_paths
from snugfit.checkpoints.hub import CONFIG
from snugfit.checkpoints.quantization_config import KEY
from snugfit.checkpoints.weights import check_finite
from snugfit.errors import SnugfitError
from snugfit.model.loading import checked_skeleton, decoder_spec
from snugfit.model.lora import check_adapter
from snugfit.model.opening import StoredModel
from snugfit.model.saved_modules import EMBEDDING, HEAD, check_saved_modules, tensor_shapes
from snugfit.ops.formats.grouped import Grouped, split_rows
from snugfit.ops.formats.nf4 import NF4
from snugfit.ops.specs import Packed

_PANEL = 1 << 22  # values converted at once


class Merged:
    """Names are the base checkpoint's own. A tied head is left out."""

    def __init__(self, stored: StoredModel, dtype: torch.dtype | None = None) -> None:
        """Without `dtype` each tensor keeps its type."""
        self.stored = stored
        self.checkpoint = Checkpoint(stored.base.folder, integers=not stored.info.native)
        self.config: dict[str, Any] = without_paths(read_json(stored.base.folder / CONFIG))
        self.config.pop(KEY, None)
        self.replaced: dict[str, Tensor] = {}  # by the adapter
        if stored.adapter:
            check_adapter(stored.adapter, stored.info)
        self._sources = self._find_sources()  # each tensor's name in the checkpoint

        self.layout: dict[str, Tensor] = {}
        shapes = self.checkpoint.shapes
        for name, source in self._sources.items():
            own = stored.info.stored_dtype
            if not self.checkpoint.is_packed(source):
                own = self.checkpoint.weights.dtype(source)
            shape = self.replaced[name].shape if name in self.replaced else shapes[source]
            own = dtype if dtype and own.is_floating_point else own
            self.layout[name] = torch.empty(shape, dtype=own, device="meta")
        self.modules = self._find_linears()  # tensor name: the linear layer whose weight it is
        self.experts = self._find_experts() if stored.rounds_base else set()  # those to round
        # A square matrix lies as the others of its model do.
        self._transposed = any(
            self.layout[name].shape != stored.info.linears[module]
            for name, module in self.modules.items()
        )
        if dtype:
            keys = self.config.keys() & {"torch_dtype"} | {"dtype"}
            self.config |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))

    def read(self, name: str) -> Tensor:
        """A tensor as in `layout`, in memory of its own."""
        return narrowed(self.panels(name), self.layout[name], name)

    def panels(self, name: str) -> Iterator[Tensor]:
        """The same a few rows at a time, before it is rounded to its type."""
        weight, adapter, module = self.unmerged(name), self.stored.adapter, self.modules.get(name)
        pair = adapter.matrices.get(module) if adapter and module else None
        if not pair and not self._lies_otherwise(name, weight):
            is_in_memory = name in self.replaced or name in self.experts
            if isinstance(weight, Packed) or is_in_memory or weight.ndim < 2:
                return panels_of(weight)
            return mapped_panels(partial(self.checkpoint.weights.map, self._sources[name]))
        whole = ops.dequantize(weight) if isinstance(weight, Packed) else weight.float()
        if adapter and module and pair:
            whole.addmm_(pair[1], pair[0], alpha=adapter.settings.scale_of(module))
        if self._is_transposed(name):
            whole = whole.T
        return panels_of(whole.reshape(self.layout[name].shape))

    def unmerged(self, name: str) -> Tensor | Packed:
        """What the model computes with, apart from LoRA. It may be mapped from its file."""
        if name in self.replaced:
            return self.replaced[name]
        source = self._sources[name]
        if self.checkpoint.is_packed(source):
            return self.checkpoint.read(source)
        self.checkpoint.weights.check(source)
        weight = self.checkpoint.weights.map(source)
        if name in self.experts:
            each = [
                ops.dequantize(ops.quantize_nf4(x, name))
                for x in weight.view(-1, *weight.shape[-2:])
            ]
            return torch.stack(each).view(weight.shape)
        if name not in self.modules:
            return weight
        weight = weight.T.contiguous() if self._transposed else weight
        return ops.quantize_nf4(weight, name) if self.stored.rounds_base else weight

    def _is_transposed(self, name: str) -> bool:
        if packed := self.checkpoint.packed.get(name):
            return packed.transposed
        return self._transposed and name in self.modules

    def _lies_otherwise(self, name: str, weight: Tensor | Packed) -> bool:
        return self._is_transposed(name) or tuple(weight.shape) != self.layout[name].shape

    def _find_sources(self) -> dict[str, str]:
        folder, adapter = self.stored.base.folder, self.stored.adapter
        if not (spec := decoder_spec(folder)):
            entries = self.checkpoint.weights.entries
            masks = {name for name, entry in entries.items() if entry.dtype == "BOOL"}
            return {name: name for name in self.checkpoint.shapes if name not in masks}
        skeleton = checked_skeleton(spec, self.checkpoint, folder)
        tied, vocabulary = skeleton.info.tied, skeleton.info.vocab_size
        head = EMBEDDING if tied else HEAD
        if adapter:
            self.replaced, tied, vocabulary = check_saved_modules(adapter, skeleton)
        self.config |= {"tie_word_embeddings": tied, "vocab_size": vocabulary}
        sources = {name: name for name in tensor_shapes(skeleton) if name != HEAD}
        return sources if tied else sources | {HEAD: head}

    def _find_experts(self) -> set[str]:
        """Checkpoints hold them stacked, or one by one. None are found unless all are."""
        found = {
            name: like.numel()
            for name, like in self.layout.items()
            if (".experts." in name and like.ndim > 1) or (like.ndim == 3 and like.shape[1] > 1)
        }
        return set(found) if sum(found.values()) == self.stored.info.expert_parameters else set()

    def _find_linears(self) -> dict[str, str]:
        info = self.stored.info
        if not info.native and not self.stored.adapter:
            return {}
        return {
            _stored_name(module, shape, self.layout): module
            for module, shape in info.linears.items()
        }


def panels_of(weight: Tensor | Packed) -> Iterator[Tensor]:
    """A few rows at a time, as numbers."""
    if isinstance(weight, NF4):
        weight = ops.dequantize(weight)
    if isinstance(weight, Grouped):
        return map(ops.dequantize, split_rows(weight, _rows_at_once(weight)))
    return iter(weight.split(_rows_at_once(weight)) if weight.ndim > 1 else [weight])


def mapped_panels(map_anew: Callable[[], Tensor]) -> Iterator[Tensor]:
    """Each comes from a mapping of its own, so that those before it leave memory."""
    rows, step = len(map_anew()), _rows_at_once(map_anew())
    return (map_anew()[start : start + step] for start in range(0, rows, step))


def _rows_at_once(weight: Tensor | Packed) -> int:
    return max(1, _PANEL // max(1, math.prod(weight.shape[1:])))


def narrowed(panels: Iterator[Tensor], like: Tensor, name: str) -> Tensor:
    """The panels as one tensor of the shape and type of `like`, never held in another type."""
    tensor = torch.empty(like.shape, dtype=like.dtype)
    rest = tensor.view(-1)
    for panel in panels:
        part = rest[: panel.numel()].copy_(panel.reshape(-1))
        rest = rest[panel.numel() :]
        try:
            check_finite(part, name)
        except SnugfitError:
            check_finite(panel, name)
            raise SnugfitError(f"{name} has values too large for fp16; use bf16 or fp32.") from None
    return tensor


def _stored_name(module: str, shape: tuple[int, int], layout: Mapping[str, Tensor]) -> str:
    """Transformers adds, drops and reorders the first parts of names as it loads a checkpoint."""
    if (exact := f"{module}.weight") in layout:
        return exact
    parts = exact.split(".")
    layer = next((index for index, part in enumerate(parts) if part.isdecimal()), 0)
    likeness = {
        name: len(set(name.split(".")) & set(parts))
        for name, tensor in layout.items()
        if name.endswith("." + ".".join(parts[layer:])) and sorted(tensor.shape) == sorted(shape)
    }
    best = [name for name, score in likeness.items() if score == max(likeness.values())]
    if len(best) != 1:
        raise SnugfitError(
            f"Cannot tell which tensor of the checkpoint is the weight of {module}, so the adapter "
            "cannot be merged; merge it with PEFT."
        )
    return best[0]
