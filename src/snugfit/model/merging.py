"""Any model as the dense tensors that it amounts to, made one at a time.

merged = Merged(open_model(name), torch.float32)
for name, like in merged.layout.items():  # meta tensors: nothing has been read
    tensor = merged.read(name)
"""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.files.hub import CONFIG, read_json, weight_files
from snugfit.files.weights import Weights, check_finite, refuse_mismatch
from snugfit.model.config import read_config
from snugfit.model.decoder import Decoder
from snugfit.model.lora import check_adapter
from snugfit.model.opening import StoredModel
from snugfit.model.saved_modules import EMBEDDING, HEAD, check_saved_modules, tensor_shapes

_PANEL = 1 << 24  # values converted at once


class Merged:
    """Names are the base checkpoint's own. A tied head is left out."""

    def __init__(
        self, stored: StoredModel, dtype: torch.dtype | None = None, *, original: bool = False
    ) -> None:
        """Without `dtype` each tensor keeps its type. With `original`, a QLoRA adapter goes into
        the weights of the checkpoint, rather than into the NF4 ones that it was trained against.
        """
        self.stored, self._rounds = stored, stored.quantized and not original
        self._weights = Weights(weight_files(stored.base.folder), integers=True)
        self._replaced: dict[str, Tensor] = {}
        self.config: dict[str, Any] = read_json(stored.base.folder / CONFIG)
        # Where each tensor is in the checkpoint. Masks and RoPE's speeds are not weights.
        self._sources = {
            name: name
            for name, entry in self._weights.entries.items()
            if entry.dtype != "BOOL" and not name.endswith("rotary_emb.inv_freq")
        }
        if stored.adapter:
            check_adapter(stored.adapter, stored.outline)
        if stored.outline.native:
            self._follow_decoder()

        self.layout: dict[str, Tensor] = {}
        for name, source in self._sources.items():
            own = self._weights.dtype(source)
            shape = self._replaced.get(name, self._weights.entries[source]).shape
            own = dtype if dtype and own.is_floating_point else own
            self.layout[name] = torch.empty(shape, dtype=own, device="meta")
        self.modules = self._find_linears()  # tensor name: the linear layer whose weight it is
        if dtype:
            keys = self.config.keys() & {"torch_dtype"} | {"dtype"}
            self.config |= dict.fromkeys(keys, str(dtype).removeprefix("torch."))

    def read(self, name: str) -> Tensor:
        """A tensor as in `layout`, in memory of its own."""
        tensor = self._read(name).to(self.layout[name].dtype)
        if tensor.dtype == torch.float16 and tensor.numel() and tensor.abs().max().isinf():
            raise SnugfitError(f"{name} has values too large for fp16; use bf16 or fp32")
        return tensor

    def _read(self, name: str) -> Tensor:
        if name in self._replaced:
            return self._replaced[name].to(self.layout[name].dtype, copy=True)
        module, adapter = self.modules.get(name, ""), self.stored.adapter
        pair = adapter.matrices.get(module) if adapter else None
        if not (pair or (module and self._rounds)):
            return self._convert(self._sources[name], self.layout[name].dtype)
        weight = self._weights.read(name)
        transposed = self._is_transposed(name, module)
        weight = weight.T.contiguous() if transposed else weight
        weight = ops.dequantize(ops.quantize_nf4(weight, name)) if self._rounds else weight.float()
        if adapter and pair:
            weight.addmm_(pair[1], pair[0], alpha=adapter.settings.scale_of(module))
        return weight.T.contiguous() if transposed else weight

    def _convert(self, name: str, dtype: torch.dtype) -> Tensor:
        """Never holds a large tensor in two types."""
        if dtype == self._weights.dtype(name):
            return self._weights.read(name)
        tensor = torch.empty(self._weights.entries[name].shape, dtype=dtype)
        for start in range(0, tensor.numel(), _PANEL):
            panel = self._weights.map(name).view(-1)[start : start + _PANEL]
            check_finite(panel, name)
            tensor.view(-1)[start : start + _PANEL] = panel
        return tensor

    def _follow_decoder(self) -> None:
        """Check the tensors against the config, put them in order, and settle the head's tie."""
        folder, sources, weights = self.stored.base.folder, self._sources, self._weights
        tied = self.stored.outline.tied
        if tied and HEAD in sources:
            sources.setdefault(EMBEDDING, HEAD)
            tied = torch.equal(weights.map(HEAD), weights.map(sources[EMBEDDING]))
        if tied and EMBEDDING in sources:
            sources[HEAD] = sources[EMBEDDING]
        if tied != self.stored.outline.tied:
            self.config["tie_word_embeddings"] = tied
        skeleton = Decoder(read_config(self.config, str(folder / CONFIG)))
        shapes = tensor_shapes(skeleton)
        refuse_mismatch(folder, shapes.keys() - sources.keys(), sources.keys() - shapes.keys())
        for name, shape in shapes.items():
            if (found := weights.entries[sources[name]].shape) != shape:
                raise SnugfitError(
                    f"{folder}: tensor {name!r} has shape {list(found)}, "
                    f"but {CONFIG} implies {list(shape)}"
                )
        if self.stored.adapter:
            self._replaced, tied, vocabulary = check_saved_modules(self.stored.adapter, skeleton)
            self.config |= {"tie_word_embeddings": tied, "vocab_size": vocabulary}
        order = [name for name in shapes if name != HEAD] + ([] if tied else [HEAD])
        self._sources = {name: sources[name] for name in order}

    def _find_linears(self) -> dict[str, str]:
        outline = self.stored.outline
        if outline.native:
            return {f"{module}.weight": module for module in outline.linears}
        if not self.stored.adapter:
            return {}
        return {
            _stored_name(module, shape, self.layout): module
            for module, shape in outline.linears.items()
        }

    def _is_transposed(self, name: str, module: str) -> bool:
        rows, width = self.stored.outline.linears[module]
        if rows != width:
            return self.layout[name].shape == (width, rows)
        # A square matrix lies as the others of its model do.
        shapes = ((self.layout[key].shape, self.modules[key]) for key in self.modules)
        return any(shape != self.stored.outline.linears[each] for shape, each in shapes)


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
            f"cannot tell which tensor of the checkpoint is the weight of {module}, so the adapter "
            "cannot be merged; merge it with PEFT"
        )
    return best[0]
