"""Mistral: a Llama with a sliding window, and no biases."""

from snugfit.families.family import Family


class Mistral(Family, model_type="mistral"):
    defaults = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
    megatron = True
    gguf, gguf_interleaves_rope = "llama", True
    gguf_ropes = ("yarn", "longrope", "rope_freqs")
