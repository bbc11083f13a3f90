"""Qwen3 with experts."""

from snugfit.families.qwen3 import Qwen3
from snugfit.families.sublayers import Sublayer


class Qwen3Moe(Qwen3, model_type="qwen3_moe"):
    defaults = Qwen3.defaults | {
        "num_key_value_heads": 4,
        "head_dim": None,
        "num_experts_per_tok": 8,
    }
    native, gguf = False, None  # type: ignore[assignment]

    def slides(self, layer: int) -> bool:
        return True

    def feed_forward(self, layer: int) -> Sublayer:
        step, dense = self.size("decoder_sparse_step", 1), self.config.listed("mlp_only_layers")
        if (layer + 1) % step or layer in dense:
            return super().feed_forward(layer)
        return self.experts(self.size("moe_intermediate_size"))
