"""Llama, and the many models that took its `model_type`, such as SmolLM2."""

from snugfit.families.family import Family


class Llama(Family, model_type="llama"):
    defaults = {"attention_bias": False, "mlp_bias": False}
    megatron = True
    gguf, gguf_interleaves_rope, gguf_reads_biases = "llama", True, True
    gguf_ropes = ("yarn", "longrope", "rope_freqs")
