"""DeepSeek-V2 and V3: latent attention, and routed experts beside shared ones."""

from dataclasses import replace
from typing import Any

from snugfit.families.family import Family
from snugfit.families.sublayers import (
    Attention,
    LatentAttention,
    LinearSpec,
    Matmul,
    Sublayer,
)


class DeepSeekV2(Family, model_type="deepseek_v2"):
    defaults = {
        "attention_bias": False,
        "mlp_bias": False,
        "kv_lora_rank": 512,
        "q_lora_rank": 1536,
        "qk_nope_head_dim": 128,
        "qk_rope_head_dim": 64,
        "v_head_dim": 128,
        "n_shared_experts": 2,
    }
    native, megatron = False, True

    def attention(self, layer: int) -> Attention:
        return (
            latent_attention(self) if self.config.get("use_mla", True) else super().attention(layer)
        )

    def feed_forward(self, layer: int) -> Sublayer:
        if layer < self.size("first_k_dense_replace", 0) or layer % self.size("moe_layer_freq", 1):
            return super().feed_forward(layer)
        size = self.size("moe_intermediate_size")
        experts = self.experts(size, size * self.size("n_shared_experts", 0))
        if self.config.get("topk_method") == "noaux_tc":
            return replace(experts, router_bias="mlp.gate.e_score_correction_bias")
        return experts


class DeepSeekV3(DeepSeekV2, model_type="deepseek_v3"):
    defaults = {key: x for key, x in DeepSeekV2.defaults.items() if key != "mlp_bias"} | {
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
    }


def latent_attention(family: Family) -> LatentAttention:
    def matmul(name: str, inputs: int, outputs: int, parallel: Any) -> Matmul:
        return Matmul((LinearSpec(f"self_attn.{name}", inputs, outputs),), parallel)

    keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    kv_rank, plain, rotary, value = map(family.size, keys)
    hidden, heads, q_rank = family.hidden_size, family.num_heads, family.size("q_lora_rank", 0)
    queries = [matmul("q_proj", hidden, heads * (plain + rotary), "column")]
    norms = [family.norm("self_attn.kv_a_layernorm", kv_rank)]
    if q_rank:
        queries = [
            matmul("q_a_proj", hidden, q_rank, "replicated"),
            matmul("q_b_proj", q_rank, heads * (plain + rotary), "column"),
        ]
        norms.insert(0, family.norm("self_attn.q_a_layernorm", q_rank))
    return LatentAttention(
        matmuls=(
            *queries,
            matmul("kv_a_proj_with_mqa", hidden, kv_rank + rotary, "replicated"),
            matmul("kv_b_proj", kv_rank, heads * (plain + value), "column"),
            family.row(family.output_name, heads * value),
        ),
        pre_norm=family.norm("input_layernorm"),
        inner_norms=tuple(norms),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=plain + rotary,
        v_head_dim=value,
        scale=(plain + rotary) ** -0.5,
        rope=family.rope,
        q_lora_rank=q_rank,
        kv_lora_rank=kv_rank,
        rope_head_dim=rotary,
    )
