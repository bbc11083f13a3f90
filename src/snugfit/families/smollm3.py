"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from snugfit.families.family import Family
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Attention


class SmolLM3(Family, model_type="smollm3"):
    defaults = {
        "attention_bias": False,
        "mlp_bias": False,
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    }
    unsupported = {"sliding_window": None}
    megatron = True
    gguf, gguf_interleaves_rope = "smollm3", True

    def attention(self, layer: int) -> Attention:
        return replace(super().attention(layer), rope=self.rope if self.has_rope(layer) else None)

    def has_rope(self, layer: int) -> bool:
        if self.config.get("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
            return bool(self.config.per_layer("no_rope_layers", self.num_layers, (0, 1))[layer])
        return (layer + 1) % self.size("no_rope_layer_interval", 4) != 0

    def sliding_window(self) -> int:
        slides = self.config.flag("use_sliding_window")
        return self.config.count("sliding_window", 0) if slides else 0

    def slides(self, layer: int) -> bool:
        return not self.has_rope(layer)

    def gguf_limits(self, spec: ModelSpec) -> dict[str, bool]:
        usual = all((x.rope is None) == (i % 4 == 3) for i, x in enumerate(spec.attentions))
        return super().gguf_limits(spec) | {"this pattern of layers without RoPE": not usual}
