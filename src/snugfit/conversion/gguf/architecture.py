"""A spec in llama.cpp's terms. What it would compute otherwise is refused."""

from collections.abc import Callable, Sequence

import gguf
import torch
from torch import Tensor

from snugfit.checkpoints.gguf_file import Value
from snugfit.conversion.gguf.rope import describe_rope
from snugfit.errors import SnugfitError
from snugfit.model.merging import Merged


class GgufArchitecture:
    def __init__(self, merged: Merged, note: Callable[[str], None]) -> None:
        assert merged.spec
        self.spec = spec = merged.spec
        self._family = family = spec.family
        self._attention = attention = spec.attentions[0]
        assert family.gguf
        self.name = family.gguf
        if faults := [what for what, found in family.gguf_limits(spec).items() if found]:
            raise SnugfitError(
                f"llama.cpp cannot run {family.model_type} with {faults[0]}; use --format hf."
            )
        kinds = {name: kind for kind, name in gguf.MODEL_ARCH_NAMES.items()}
        self._names = gguf.get_tensor_name_map(kinds[self.name], len(spec.layers))
        assert spec.context_length
        own: dict[str, Value] = {
            "vocab_size": spec.vocab_size,
            "context_length": spec.context_length,
            "embedding_length": spec.hidden_size,
            "block_count": len(spec.layers),
            "feed_forward_length": spec.layers[0][-1].matmuls[-1].in_features,
            "attention.head_count": attention.num_heads,
            "attention.head_count_kv": attention.num_kv_heads,
            "attention.key_length": attention.head_dim,
            "attention.value_length": attention.v_head_dim,
            "attention.layer_norm_rms_epsilon": float(spec.final_norm.eps),
        }
        rope, self.tensors = describe_rope(spec, note)
        own |= rope | family.gguf_metadata(spec)
        self.metadata = {f"{{arch}}.{key}": value for key, value in own.items()}
        window = max(each.window for each in spec.attentions)
        if 0 < window < spec.context_length and "attention.sliding_window" not in own:
            note(
                f"llama.cpp has no sliding window for {family.model_type}, so past {window:,} "
                "tokens it computes something else."
            )

    def names_of(self, name: str) -> Sequence[str]:
        """One name, or several for a fused matrix that llama.cpp holds in parts."""
        match name.split("."):
            case ["model", "layers", layer, *module, kind]:
                if parts := self._family.gguf_names.get(".".join(module)):
                    return [f"blk.{layer}.{part}.{kind}" for part in parts]
        found = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert found, name
        return [found]

    def split(self, name: str, rows: Tensor) -> dict[str, Tensor]:
        """A tensor's rows under llama.cpp's names, and in its order."""
        names = self.names_of(name)
        return dict(zip(names, self._reordered(name, rows).chunk(len(names)), strict=True))

    def joined(self, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """The reverse of `split`."""
        parts = list(map(read, self.names_of(name)))
        return self._reordered(name, torch.cat(parts) if parts[1:] else parts[0], back=True)

    def offset_of(self, name: str) -> float:
        """llama.cpp's norms multiply by their weight alone."""
        return self._family.norm_offset if name.endswith("norm.weight") else 0.0

    def _reordered(self, name: str, rows: Tensor, back: bool = False) -> Tensor:
        if not self._family.gguf_interleaves_rope:
            return rows
        query, key, _ = self._family.qkv_names  # so a fused QKV cannot pass unnoticed
        if not name.rpartition(".")[0].endswith((query, key)):
            return rows
        pairs = self._attention.head_dim // 2
        by_head = rows.unflatten(0, (-1, pairs, 2) if back else (-1, 2, pairs))
        return by_head.transpose(1, 2).flatten(0, 2)
