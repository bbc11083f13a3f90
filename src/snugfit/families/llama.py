"""Llama, and the many models that took its `model_type`, such as SmolLM2."""

from snugfit.families.family import Family
from snugfit.families.spec import ModelSpec


class Llama(Family, model_type="llama"):
    defaults = {"attention_bias": False, "mlp_bias": False}
    megatron = True
    gguf, gguf_interleaves_rope = "llama", True

    def gguf_limits(self, spec: ModelSpec) -> dict[str, bool]:
        return super().gguf_limits(spec) | {"these biases": False}
