"""DeepSeek-V2 and V3: latent attention, and routed experts beside shared ones."""

from dataclasses import replace
from typing import Any

from snugfit.families.family import Family
from snugfit.families.megatron import MegatronForm, Names
from snugfit.families.sublayers import Attention, LatentAttention, LinearSpec, Matmul, Sublayer

LATENT_DEFAULTS: dict[str, Any] = {
    "attention_bias": False,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
}


class DeepSeekV2Form(MegatronForm):
    def attention_names(self, attention: Sublayer) -> Names:
        if not isinstance(attention, LatentAttention):
            return super().attention_names(attention)
        return {
            "linear_proj": ["self_attn.o_proj"],
            "linear_q_proj": ["self_attn.q_proj"],
            "linear_q_down_proj": ["self_attn.q_a_proj"],
            "q_layernorm": ["self_attn.q_a_layernorm"],
            "linear_q_up_proj": ["self_attn.q_b_proj"],
            "linear_kv_down_proj": ["self_attn.kv_a_proj_with_mqa"],
            "kv_layernorm": ["self_attn.kv_a_layernorm"],
            "linear_kv_up_proj": ["self_attn.kv_b_proj"],
        }


class DeepSeekV3Form(DeepSeekV2Form):
    def unconverted(self) -> list[str]:
        """The layers for multi-token prediction, which are numbered after the others."""
        count = max(1, self.config.count("num_nextn_predict_layers", 0, most=64))
        return [f"model.layers.{len(self.spec.layers) + index}.*" for index in range(count)]


class DeepSeekV2(Family, model_type="deepseek_v2"):
    defaults = LATENT_DEFAULTS | {"mlp_bias": False, "n_shared_experts": 2}
    native, megatron = False, True
    megatron_form: type[MegatronForm] = DeepSeekV2Form

    def attention(self, layer: int) -> Attention:
        if self.config.get("use_mla", True):
            return latent_attention(self)
        return super().attention(layer)

    def feed_forward(self, layer: int) -> Sublayer:
        if layer < self.size("first_k_dense_replace", 0) or layer % self.size("moe_layer_freq", 1):
            return super().feed_forward(layer)
        size = self.size("moe_intermediate_size")
        experts = self.experts(size, size * self.size("n_shared_experts", 0))
        if self.config.get("topk_method") == "noaux_tc":
            return replace(experts, router_bias="mlp.gate.e_score_correction_bias")
        return experts


class DeepSeekV3(DeepSeekV2, model_type="deepseek_v3"):
    defaults = LATENT_DEFAULTS | {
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
    megatron_form = DeepSeekV3Form


def latent_attention(family: Family) -> LatentAttention:
    def matmul(name: str, inputs: int, outputs: int, parallel: Any, bias: bool = False) -> Matmul:
        return Matmul((LinearSpec(f"self_attn.{name}", inputs, outputs, bias),), parallel)

    keys = "kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
    kv_rank, nope_dim, rope_dim, v_dim = map(family.size, keys)
    hidden, heads, q_rank = family.hidden_size, family.num_heads, family.size("q_lora_rank", 0)
    head_dim, bias = nope_dim + rope_dim, family.optional("attention_bias")
    queries = [matmul("q_proj", hidden, heads * head_dim, "column")]
    norms = [family.norm("self_attn.kv_a_layernorm", kv_rank)]
    if q_rank:
        queries = [
            matmul("q_a_proj", hidden, q_rank, "replicated", bias),
            matmul("q_b_proj", q_rank, heads * head_dim, "column"),
        ]
        norms.insert(0, family.norm("self_attn.q_a_layernorm", q_rank))
    return LatentAttention(
        matmuls=(
            *queries,
            matmul("kv_a_proj_with_mqa", hidden, kv_rank + rope_dim, "replicated", bias),
            matmul("kv_b_proj", kv_rank, heads * (nope_dim + v_dim), "column"),
            family.row(family.output_name, heads * v_dim, bias),
        ),
        pre_norm=family.norm("input_layernorm"),
        inner_norms=tuple(norms),
        num_heads=heads,
        num_kv_heads=heads,
        head_dim=head_dim,
        v_head_dim=v_dim,
        scale=head_dim**-0.5,
        rope=family.rope,
        q_lora_rank=q_rank,
        kv_lora_rank=kv_rank,
        rope_head_dim=rope_dim,
    )
