"""Phi-3 and Phi-4: fused projections, and RoPE on part of each head."""

from collections.abc import Mapping
from typing import Any

from snugfit.families.family import Family
from snugfit.families.sublayers import RopeSpec


class Phi3(Family, model_type="phi3"):
    defaults = {
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "sliding_window": None,
        "partial_rotary_factor": 1.0,
    }
    qkv_names, up_names = ("self_attn.qkv_proj",), ("mlp.gate_up_proj",)
    gguf, gguf_reads_head_dim = "phi3", False
    gguf_ropes = ("yarn", "longrope")

    def rope_from(self, parameters: Mapping[str, Any], theta_key: str) -> RopeSpec:
        if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):
            parameters = {**parameters, "rope_type": "longrope"}  # Phi-3's earlier names for it
        return super().rope_from(parameters, theta_key)
