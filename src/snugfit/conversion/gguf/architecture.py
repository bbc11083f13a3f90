"""Our families as llama.cpp's architectures. What it would compute otherwise is refused."""

from collections.abc import Callable

import gguf
from gguf import MODEL_ARCH
from torch import Tensor

from snugfit.checkpoints.gguf_file import Value
from snugfit.conversion.gguf.rope import describe_rope
from snugfit.errors import SnugfitError
from snugfit.model.config import read_config
from snugfit.model.merging import Merged

_ARCHITECTURES = {
    "llama": MODEL_ARCH.LLAMA,
    "mistral": MODEL_ARCH.LLAMA,
    "smollm3": MODEL_ARCH.SMOLLM3,
    "qwen2": MODEL_ARCH.QWEN2,
    "qwen3": MODEL_ARCH.QWEN3,
    "gemma2": MODEL_ARCH.GEMMA2,
    "gemma3_text": MODEL_ARCH.GEMMA3,
    "phi3": MODEL_ARCH.PHI3,
}
# Fixed in llama.cpp: every so many layers of Gemma see everything, and of SmolLM3 have no RoPE.
_PERIODS = {"gemma2": 2, "gemma3": 6, "smollm3": 4}
_LAYERS_OF_GEMMA_27B = {"gemma2": 46, "gemma3": 62}  # by which llama.cpp picks a scale


class Architecture:
    def __init__(self, merged: Merged, note: Callable[[str], None]) -> None:
        self.config = config = read_config(merged.config, merged.stored.name)
        kind, layers = _ARCHITECTURES[config.architecture], len(config.attention)
        self.name = gguf.MODEL_ARCH_NAMES[kind]
        self._names = gguf.get_tensor_name_map(kind, layers)
        self._heads = heads = config.attention[0][0]
        self._refuse_differences()
        self.metadata: dict[str, Value] = {
            "{arch}.vocab_size": config.vocabulary,
            "{arch}.context_length": config.context_length,
            "{arch}.embedding_length": config.width,
            "{arch}.block_count": layers,
            "{arch}.feed_forward_length": config.mlp_width,
            "{arch}.attention.head_count": heads.query,
            "{arch}.attention.head_count_kv": heads.key_value,
            "{arch}.attention.key_length": heads.size,
            "{arch}.attention.value_length": heads.size,
            "{arch}.attention.layer_norm_rms_epsilon": float(config.eps),
        }
        rope, self.tensors = describe_rope(self.name, merged.config, config, note)
        self.metadata |= rope
        caps = {"attn": heads.softcap, "final": config.logit_softcap}
        self.metadata |= {f"{{arch}}.{k}_logit_softcapping": float(v) for k, v in caps.items() if v}
        window = max(each.window for each, _ in config.attention)
        if config.family.gemma and window:
            self.metadata["{arch}.attention.sliding_window"] = window
        elif 0 < window < config.context_length:
            note(
                f"llama.cpp has no sliding window for {config.architecture}, so past {window:,} "
                "tokens it computes something else."
            )

    def name_of(self, name: str) -> str:
        found = self._names.get_name(name, try_suffixes=(".weight", ".bias"))
        assert found, name
        return found

    def reordered(self, name: str, rows: Tensor, back: bool = False) -> Tensor:
        """Llama's RoPE turns neighbouring channels in llama.cpp, and the two halves in ours."""
        if self.name not in ("llama", "smollm3") or name.split(".")[-2] not in ("q_proj", "k_proj"):
            return rows
        pairs = self._heads.size // 2
        by_head = rows.unflatten(0, (-1, pairs, 2) if back else (-1, 2, pairs))
        return by_head.transpose(1, 2).flatten(0, 2)

    def offset_of(self, name: str) -> float:
        """Gemma's norms multiply by one plus their weight, and llama.cpp's by the weight."""
        return float(self.config.family.gemma and name.endswith("norm.weight"))

    def _refuse_differences(self) -> None:
        config, heads, name = self.config, self._heads, self.name
        gemma, layers = config.family.gemma, len(config.attention)
        usual = [(index + 1) % _PERIODS.get(name, layers + 1) > 0 for index in range(layers)]
        slides = [each.window > 0 for each, _ in config.attention]
        turns = [bool(rope.speeds.any()) for _, rope in config.attention]
        is_27b = _LAYERS_OF_GEMMA_27B.get(name) == layers
        scale = (config.width // heads.query if is_27b else heads.size) ** -0.5
        faults = {
            "this activation": (config.gate == "gelu_tanh") != gemma,
            "this query_pre_attn_scalar": abs(heads.scale / scale - 1) > 1e-6,
            "this pattern of sliding layers": gemma and slides != usual,
            "this pattern of layers without RoPE": name == "smollm3" and turns != usual,
            "these biases": (config.attention_bias or config.mlp_bias) and name != "llama",
            "this head_dim": name in ("qwen2", "phi3") and heads.query * heads.size != config.width,
            "an untied head": name == "gemma2" and not config.tied,
            "no soft caps": name == "gemma2" and not (heads.softcap and config.logit_softcap),
        }
        for what, found in faults.items():
            if found:
                raise SnugfitError(
                    f"llama.cpp cannot run {config.architecture} with {what}; use --format hf."
                )
