"""OLMo 2: each sublayer's norm follows it, and QK-norm spans all heads at once."""

from dataclasses import replace

from snugfit.families.family import Family
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Attention, Sublayer


class Olmo2(Family, model_type="olmo2"):
    defaults = {"attention_bias": False, "rms_norm_eps": 1e-5}
    falls_back = True
    gguf, gguf_reads_head_dim = "olmo2", False

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        q_norm = self.norm("self_attn.q_norm", plain.num_heads * plain.head_dim)
        k_norm = self.norm("self_attn.k_norm", plain.num_kv_heads * plain.head_dim)
        after = self.norm("post_attention_layernorm")
        return replace(plain, pre_norm=None, inner_norms=(q_norm, k_norm), post_norm=after)

    def feed_forward(self, layer: int) -> Sublayer:
        after = self.norm("post_feedforward_layernorm")
        return replace(super().feed_forward(layer), pre_norm=None, post_norm=after)

    def gguf_limits(self, spec: ModelSpec) -> dict[str, bool]:
        return super().gguf_limits(spec) | {"a tied head": spec.tied}
