"""Mixtral: Mistral with experts in every layer."""

from snugfit.families.family import Family
from snugfit.families.mistral import Mistral
from snugfit.families.sublayers import (
    Sublayer,
)


class Mixtral(Family, model_type="mixtral"):
    defaults = Mistral.defaults | {
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
        "num_experts_per_tok": 2,
    }
    native, megatron = False, True

    def feed_forward(self, layer: int) -> Sublayer:
        size = self.size("intermediate_size")
        return self.experts(size, block="block_sparse_moe", names=("w1", "w3", "w2"))
