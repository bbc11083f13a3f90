"""Qwen2.5-VL: Qwen2-VL with RMSNorm and a gated MLP in its vision tower."""

from snugfit.families.config import Config
from snugfit.families.qwen2_vl import Qwen2Vl


class Qwen25Vl(Qwen2Vl, model_type="qwen2_5_vl"):
    vision_up, vision_down = ["mlp.gate_proj", "mlp.up_proj"], "mlp.down_proj"
    vision_norm_bias = False

    def vision_sizes(self, config: Config) -> tuple[int, int, int]:
        hidden, inner = config.count("hidden_size", 3584), config.count("intermediate_size", 3420)
        return hidden, inner, config.count("out_hidden_size", 3584)
