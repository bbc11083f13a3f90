"""The `args` that Megatron's trainer saves: a check on a config, or a substitute for one."""

from collections.abc import Mapping
from typing import Any

from snugfit.conversion.megatron.model import latent_of, towers_of
from snugfit.errors import SnugfitError
from snugfit.families.spec import ModelSpec

# These change what the weights mean but not their shapes, and none of the families has them.
_FOREIGN = (
    "apply_layernorm_1p",
    "layernorm_zero_centered_gamma",
    "apply_residual_connection_post_layernorm",
    "rotary_interleaved",
    "squared_relu",
    "quick_geglu",
    "qk_l2_norm",
    "use_mup",
    "glu_linear_offset",
    "activation_func_clamp_value",
    "moe_apply_probs_on_input",
    "moe_mlp_glu_interleave_size",
    "moe_shared_expert_glu_interleave_size",
)
# A config is derived only from `args` that leave these as they are.
_PLAIN = {
    "multi_latent_attention": False,
    "window_size": None,
    "no_rope_freq": None,
    "rotary_percent": 1,
    "rotary_seq_len_interpolation_factor": None,
    "use_rope_scaling": False,
    "softmax_type": "vanilla",
    "moe_layer_freq": 1,
    "moe_router_score_function": "softmax",
    "moe_router_topk_scaling_factor": None,
    "moe_router_group_topk": None,
}
_CLASSES = {
    "llama": "LlamaForCausalLM",
    "qwen2": "Qwen2ForCausalLM",
    "qwen3": "Qwen3ForCausalLM",
    "mixtral": "MixtralForCausalLM",
    "qwen3_moe": "Qwen3MoeForCausalLM",
    "gpt2": "GPT2LMHeadModel",
}


def check_args(args: Mapping[str, Any], model: ModelSpec, where: object) -> None:
    """A wrong head count can give the right shapes, but would misread the interleaved QKV."""
    if towers_of(model):
        return  # MindSpeed-MM takes its sizes from another file
    if foreign := next(filter(args.get, _FOREIGN), None):
        raise SnugfitError(
            f"{where} was trained with {foreign}, which {model.family.model_type} does not have."
        )
    sizes = {"num_layers": len(model.layers), "hidden_size": model.hidden_size}
    sizes["num_attention_heads"] = model.family.num_heads
    if args.get("group_query_attention") and not latent_of(model):
        sizes["num_query_groups"] = model.attentions[0].num_kv_heads
    for name, size in sizes.items():
        if args.get(name) not in (None, size):
            raise SnugfitError(
                f"{where} was saved with {name} {args[name]!r:.20}, but the config has {size}; "
                "give this model's config with --hf-config."
            )


def config_from_args(args: Mapping[str, Any]) -> dict[str, Any] | None:
    """None unless the `args` describe a plain member of a family."""
    if any(args.get(name, usual) != usual for name, usual in _PLAIN.items()):
        return None
    style = args.get("position_embedding_type"), args.get("normalization"), bool(args.get("swiglu"))
    heads, experts = args.get("num_attention_heads"), args.get("num_experts")
    eps = args.get("layernorm_epsilon", args.get("norm_epsilon"))
    config: dict[str, Any] = {
        "vocab_size": args.get("padded_vocab_size"),
        "tie_word_embeddings": not args.get("untie_embeddings_and_output_weights"),
    }
    biases = bool(args.get("add_bias_linear"))
    if style == ("learned_absolute", "LayerNorm", False) and biases and not experts:
        family = "gpt2"
        config |= {
            "n_layer": args.get("num_layers"),
            "n_embd": args.get("hidden_size"),
            "n_head": heads,
            "n_inner": args.get("ffn_hidden_size"),
            "n_positions": args.get("max_position_embeddings"),
            "layer_norm_epsilon": eps,
            "activation_function": "gelu_new" if args.get("bias_gelu_fusion") else "gelu",
        }
    elif style == ("rope", "RMSNorm", True):
        family = "qwen2" if args.get("add_qkv_bias") and not biases else "llama"
        family = "qwen3" if args.get("qk_layernorm") else family
        config |= {
            "num_hidden_layers": args.get("num_layers"),
            "hidden_size": args.get("hidden_size"),
            "intermediate_size": args.get("ffn_hidden_size"),
            "num_attention_heads": heads,
            "num_key_value_heads": (
                args.get("num_query_groups") if args.get("group_query_attention") else heads
            ),
            "head_dim": args.get("kv_channels"),
            "max_position_embeddings": args.get("max_position_embeddings"),
            "hidden_act": "silu",
            "rms_norm_eps": eps,
            "rope_theta": args.get("rotary_base", 10000),
            "attention_bias": biases,
            "mlp_bias": biases,
        }
        if experts:
            normalized = not args.get("moe_router_pre_softmax")
            size = args.get("moe_ffn_hidden_size") or config["intermediate_size"]
            config["num_experts_per_tok"] = args.get("moe_router_topk")
            if family == "qwen3":
                family = "qwen3_moe"
                config |= {"num_experts": experts, "norm_topk_prob": normalized}
                config["moe_intermediate_size"] = size
            elif normalized:
                family = "mixtral"
                config["num_local_experts"] = experts
                config["intermediate_size"] = size
            else:
                return None
    else:
        return None
    if not all(isinstance(value, int | float | str) for value in config.values()):
        return None
    return {"model_type": family, "architectures": [_CLASSES[family]], **config}
