"""Qwen2 and 2.5: biases on the queries, keys and values, and a window for later layers only."""

from snugfit.families.family import Family


class Qwen2(Family, model_type="qwen2"):
    defaults = {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 32,
        "sliding_window": 4096,
        "max_window_layers": 28,
    }
    megatron = True
    gguf, gguf_reads_head_dim = "qwen2", False

    def attention_biases(self) -> tuple[bool, bool]:
        return True, False

    def sliding_window(self) -> int:
        return super().sliding_window() if self.config.flag("use_sliding_window") else 0

    def slides(self, layer: int) -> bool:
        return layer >= self.config.count("max_window_layers", 0)
