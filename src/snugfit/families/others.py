"""Families that train through Transformers and that only `plan` and `profile` read.

Their specs are approximate: the matrices have the right sizes and short names, but biases and
extra norms are left out. They are under a thousandth of any real model.
"""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from snugfit.families.deepseek import latent_attention
from snugfit.families.family import FULL, SLIDING, Family
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Attention, RopeSpec, Sublayer

# The `model_type`s whose checkpoints store matrices as [inputs, outputs].
TRANSPOSED = ("gpt2", "openai-gpt")
# How the `model_type`s begin whose activations outgrow fp16.
OVERFLOW_IN_FP16 = ("gemma",)


def has_towers(values: Mapping[str, Any]) -> bool:
    """Whether a config has encoders for images or sound beside its language model."""
    return any(values.get(key) for key in ("text_config", "vision_config", "thinker_config"))


class Unknown(Family):
    """A guess: Llama's layers, with whatever the usual keys add to them."""

    defaults = {"sliding_window": None}
    aliases = {
        "hidden_size": ("n_embd", "d_model", "n_embed"),
        "num_hidden_layers": ("n_layer", "n_layers"),
        "num_attention_heads": ("n_head", "n_heads"),
        "num_key_value_heads": ("num_kv_heads",),
        "max_position_embeddings": ("n_positions", "max_seq_len"),
        "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size"),
        "num_experts": ("num_local_experts", "n_routed_experts"),
    }
    native = False
    learns_positions = False
    # A layer is known to be two plain residual sublayers, and so can be profiled in halves.
    sequential = False

    def __init__(self, values: Mapping[str, Any], where: str) -> None:
        # Some configs write 0 for a size that is not set.
        super().__init__({key: x for key, x in values.items() if x != 0 or x is False}, where)

    def spec(self) -> ModelSpec:
        plain = super().spec()
        rows = plain.context_length if self.learns_positions else 0
        return replace(plain, learned_positions=rows or 0)

    def context_length(self) -> int | None:
        return self.size("max_position_embeddings", 0, most=1 << 31) or None

    def attention(self, layer: int) -> Attention:
        if self.config.get("kv_lora_rank"):
            return latent_attention(self)
        return super().attention(layer)

    def num_kv_heads(self) -> int:
        if self.config.flag("multi_query") and not self.config.flag("new_decoder_architecture"):
            return 1
        return super().num_kv_heads()

    def layer_type(self, layer: int) -> str:
        if listed := self.config.listed("layer_types")[layer:]:
            return listed[0]
        period = self.size("sliding_window_pattern", 0) or self.num_layers + 1
        slides = self.config.get("use_sliding_window", True) and (layer + 1) % period
        return SLIDING if slides else FULL

    def rope_from(self, parameters: Mapping[str, Any], theta_key: str) -> RopeSpec:
        return RopeSpec(self.config)  # unchecked, since no cost depends on it

    def feed_forward(self, layer: int) -> Sublayer:
        usual = self.size("expansion_ratio", 4) * self.hidden_size
        size = self.size("intermediate_size", None if self.gated else usual)
        if (
            self.size("num_experts", 0) < 2
            or layer < self.size("first_k_dense_replace", 0)
            or layer in self.config.listed("mlp_only_layers")
            or (layer + 1) % self.size("decoder_sparse_step", 1)
        ):
            norm = self.norm("post_attention_layernorm")
            return self.mlp([*self.up_names, self.down_name], size, norm=norm)
        size = self.size("moe_intermediate_size", size)
        shared = size * self.size("n_shared_experts", 0)
        shared = self.size("shared_expert_intermediate_size", 0) or shared
        return self.experts(size, shared, names=[*self.up_names, self.down_name])


class LikeLlama(Unknown, model_type="glm4_moe olmo stablelm"):
    pass


class LikeMixtral(Unknown, model_type="olmoe qwen2_moe"):
    sequential = True


class Gemma(Unknown, model_type="gemma"):
    defaults = {"tie_word_embeddings": True, "head_dim": 256}
    sequential = True


class Nemotron(Unknown, model_type="nemotron"):
    gated, up_names = False, ("up_proj",)


class Phi(Unknown, model_type="phi"):
    gated, output_name, up_names, down_name = False, "dense", ("fc1",), "fc2"


class GptJ(Unknown, model_type="gptj"):
    gated, output_name, up_names, down_name = False, "out_proj", ("fc_in",), "fc_out"


class Opt(Phi, model_type="opt"):
    defaults = {"tie_word_embeddings": True}
    output_name, learns_positions = "out_proj", True


class StarCoder2(Unknown, model_type="starcoder2"):
    defaults = Unknown.defaults | {"tie_word_embeddings": True}
    gated, up_names, down_name = False, ("c_fc",), "c_proj"
    sequential = True


class GptBigCode(StarCoder2, model_type="gpt_bigcode"):
    qkv_names, output_name, learns_positions = ("c_attn",), "attn.c_proj", True
    sequential = False


class GptNeoX(Unknown, model_type="gpt_neox"):
    qkv_names, output_name = ("query_key_value",), "dense"
    gated, up_names, down_name = False, ("dense_h_to_4h",), "dense_4h_to_h"


class Bloom(GptNeoX, model_type="bloom falcon"):
    defaults = {"tie_word_embeddings": True}


class Mpt(Unknown, model_type="mpt"):
    defaults = {"tie_word_embeddings": True}
    qkv_names, output_name = ("Wqkv",), "out_proj"
    gated, up_names = False, ("up_proj",)
