"""What a key means when a `config.json` leaves it out, where that differs from Llama."""

from collections.abc import Mapping
from typing import Any

_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_QWEN_VL = _QWEN | {"num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 1e6}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8}
_DEEPSEEK = {
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}
DEFAULTS: Mapping[str, Mapping[str, Any]] = {
    "llama": {},
    "mistral": _MISTRAL | {"sliding_window": 4096},
    "smollm3": {
        "max_position_embeddings": 32768,
        "num_key_value_heads": 4,
        "tie_word_embeddings": True,
        "rope_theta": 2e6,
    },
    "qwen2": _QWEN | {"num_key_value_heads": 32},
    "qwen3": _QWEN | {"num_key_value_heads": 32, "head_dim": 128},
    "gpt2": {"tie_word_embeddings": True, "activation_function": "gelu_new"},
    "mixtral": _MISTRAL | {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "num_experts_per_tok": 2},
    "qwen3_moe": _QWEN | {"num_key_value_heads": 4, "num_experts_per_tok": 8},
    "deepseek_v2": _DEEPSEEK | {"n_shared_experts": 2},
    "deepseek_v3": _DEEPSEEK
    | {
        "max_position_embeddings": 4096,
        "n_shared_experts": 1,
        "first_k_dense_replace": 3,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "norm_topk_prob": True,
        "routed_scaling_factor": 2.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    "qwen2_vl": _QWEN_VL,
    "qwen2_5_vl": _QWEN_VL,
    "qwen2_5_omni": _QWEN | {"num_key_value_heads": 4, "rope_theta": 1e6},
    "deepseek_vl_v2": _DEEPSEEK
    | {
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 30,
        "num_attention_heads": 32,
    },
}
