"""Qwen3: QK-norm in place of Qwen2's biases."""

from dataclasses import replace

from snugfit.families.family import Family
from snugfit.families.qwen2 import Qwen2
from snugfit.families.sublayers import Attention


class Qwen3(Qwen2, model_type="qwen3"):
    defaults = Qwen2.defaults | {"attention_bias": False, "head_dim": 128}
    gguf, gguf_reads_head_dim = "qwen3", True
    attention_biases = Family.attention_biases

    def attention(self, layer: int) -> Attention:
        plain = super().attention(layer)
        norms = (self.norm(f"self_attn.{each}_norm", plain.head_dim) for each in "qk")
        return replace(plain, inner_norms=tuple(norms))
