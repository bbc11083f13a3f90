"""SmolLM3: a Llama in which every fourth layer has no RoPE."""

from dataclasses import replace

from snugfit.families.family import Family
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import (
    Attention,
)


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
        if self.config.get("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
            has_rope = self.config.per_layer("no_rope_layers", self.num_layers, (0, 1))[layer]
        else:
            has_rope = (layer + 1) % self.size("no_rope_layer_interval", 4)
        return replace(super().attention(layer), rope=self.rope if has_rope else None)

    def gguf_limits(self, spec: ModelSpec) -> dict[str, bool]:
        usual = all((x.rope is None) == (i % 4 == 3) for i, x in enumerate(spec.attentions))
        return super().gguf_limits(spec) | {"this pattern of layers without RoPE": not usual}
