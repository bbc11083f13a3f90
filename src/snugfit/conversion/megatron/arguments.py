"""The Megatron-LM arguments that build a model in a layout, as megatron-core 0.19 spells them."""

import itertools
from dataclasses import dataclass, field
from typing import Any

from snugfit.conversion.megatron.architecture import Architecture, Experts, Latent
from snugfit.conversion.megatron.layout import Layout
from snugfit.families.config import Config

_PRECISIONS = {"bfloat16": "--bf16", "float16": "--fp16"}


@dataclass
class Arguments:
    words: list[str] = field(default_factory=list)  # as in `sys.argv`: quote them for a shell
    caveats: list[str] = field(default_factory=list)  # where Megatron would compute something else
    values: dict[str, Any] = field(default_factory=dict)  # as Megatron's parser reads the words
    unmet: dict[str, Any] = field(default_factory=dict)  # the config's settings that none can give

    def add(self, **options: object) -> None:
        """True is a flag without a value; False and None are left out."""
        for name, value in options.items():
            if value is not None and value is not False:
                self.words.append("--" + name.replace("_", "-"))
                self.words += [] if value is True else [_spelled(value)]
                self.values[name] = value


def _spelled(value: object) -> str:
    if isinstance(value, list):  # a flag for each layer
        runs = itertools.groupby(value)
        return "+".join(f"[{flag:d}]*{len(list(run))}" for flag, run in runs)
    return ",".join(map(str, value)) if isinstance(value, tuple) else str(value)


def megatron_arguments(model: Architecture, layout: Layout, dtype: str = "bfloat16") -> Arguments:
    """The model and its layout. Data, batch, optimizer and checkpoint paths are the caller's."""
    made = Arguments()
    made.add(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep if model.experts else None,
        expert_tensor_parallel_size=layout.etp if model.experts else None,
        ckpt_format="torch" if layout.format == "legacy" else "torch_dist",
        vocab_size=model.vocabulary,
        make_vocab_size_divisible_by=layout.vocab_multiple,
    )
    made.words += [_PRECISIONS[dtype]] if dtype in _PRECISIONS else []
    if model.towers:
        _describe_towers(made, model, layout)
        return made
    _add_pipeline(made, layout, layout.layers_per_chunk(model))
    local, config = layout.names == "local", model.config
    made.add(
        # Megatron would pad the tokenizer's size, which can be below the embedding's.
        padded_vocab_size=layout.padded_vocabulary(model),
        transformer_impl="local" if local else "transformer_engine",
        no_persist_layer_norm=local,
        no_rope_fusion=local or model.latent is not None,
        num_layers=model.layers,
        hidden_size=model.width,
        ffn_hidden_size=model.mlp_width,
        num_attention_heads=model.heads,
        kv_channels=model.head_size,
        group_query_attention=model.groups < model.heads,
        num_query_groups=model.groups if model.groups < model.heads else None,
        max_position_embeddings=model.context,
        untie_embeddings_and_output_weights=not model.tied,
        disable_bias_linear=not model.all_biases,
        add_qkv_bias=model.qkv_bias and not model.all_biases,
        qk_layernorm=model.qk_norm or model.latent is not None,
    )
    if model.family == "gpt2":
        _add_gpt2(made, config)
        return made
    made.add(
        swiglu=True,
        normalization="RMSNorm",
        norm_epsilon=config.number("rms_norm_eps", 1e-6),
        hidden_dropout=0,
        attention_dropout=config.number("attention_dropout", 0),
    )
    _expect(made, config, hidden_act=("silu", "swish"))
    _add_rope(made, model)
    _add_windows(made, model)
    if model.latent:
        _add_latent(made, model.latent, config, local)
    if model.experts:
        _add_experts(made, model, model.experts, layout)
    return made


def rope_settings(config: Config) -> Config:
    """Both layouts, `rope_theta` with `rope_scaling` and `rope_parameters`, as one."""
    rope = config.part("rope_scaling" if config.get("rope_scaling") else "rope_parameters")
    older = {"rope_theta": config.get("rope_theta", 1e4), "rope_type": rope.get("type", "default")}
    return Config({**older, **rope.values}, rope.where)


def _expect(made: Arguments, config: Config, **allowed: tuple[object, ...]) -> None:
    for key, values in allowed.items():
        if (value := config.get(key, values[0])) not in values:
            made.unmet[key] = value
            made.caveats.append(
                f"No Megatron-LM argument sets {key} to {value!r:.40}; it will use {values[0]!r}."
            )


def _describe_towers(made: Arguments, model: Architecture, layout: Layout) -> None:
    splits = []
    for part in ("text", *model.towers):
        counts = list(layout.layers_per_chunk(model, part))
        rounds = [counts[start : start + layout.pp] for start in range(0, len(counts), layout.pp)]
        splits.append(f"{part} {rounds if layout.vpp > 1 else counts}")
    made.add(virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None)
    made.caveats.append(
        "MindSpeed-MM reads the rest from its model.json; "
        f"set pipeline_num_layers there: {', '.join(splits)}."
    )
    if "deepseek" in model.family and not model.latent:
        made.caveats.append("MindSpeed-MM builds DeepSeek-VL2 only with latent attention.")


def _add_pipeline(made: Arguments, layout: Layout, counts: tuple[int, ...]) -> None:
    if len(set(counts)) > 1:
        stages = "|".join(f"t*{count}" if count else "" for count in counts)
        made.add(pipeline_model_parallel_layout=f"E{stages}L")
    elif layout.vpp > 1:
        made.add(num_virtual_stages_per_pipeline_rank=layout.vpp)


def _add_gpt2(made: Arguments, config: Config) -> None:
    made.add(
        position_embedding_type="learned_absolute",
        norm_epsilon=config.number("layer_norm_epsilon", 1e-5),
        hidden_dropout=config.get("resid_pdrop", 0.1),
        attention_dropout=config.get("attn_pdrop", 0.1),
        # The fused GELU is the tanh approximation, and the plain one is exact.
        no_bias_gelu_fusion=config.get("activation_function") == "gelu",
    )
    _expect(
        made,
        config,
        activation_function=("gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu"),
        scale_attn_weights=(True,),
        scale_attn_by_inverse_layer_idx=(False,),
    )


def _add_rope(made: Arguments, model: Architecture) -> None:
    rope = rope_settings(model.config)
    kind, base = rope.get("rope_type"), rope.number("rope_theta")
    own_kind = kind == "yarn" and not model.latent
    made.add(position_embedding_type="yarn" if own_kind else "rope", rotary_base=round(base))
    _expect(made, rope, rope_theta=(round(base),), partial_rotary_factor=(1,))
    made.unmet.pop("rope_theta", None)  # rounding it changes nothing that could be measured
    if model.latent:
        made.add(rope_type="yarn" if kind == "yarn" else "rope")
    if kind == "yarn":
        _add_yarn(made, model, rope)
    elif kind == "llama3" and not model.latent:
        made.add(use_rope_scaling=True, rope_scaling_factor=(factor := rope.number("factor")))
        fixed = {"low_freq_factor": (1,), "high_freq_factor": (4,)}
        _expect(made, rope, original_max_position_embeddings=(8192,), **fixed)
        if factor != 8:
            made.caveats.append(
                "pretrain_gpt.py ignores --rope-scaling-factor and uses 8; "
                f"pass rope_scaling_factor={factor:g} to GPTModel."
            )
    elif kind == "linear" and not model.latent and rope.number("factor") % 1 == 0:
        made.add(rotary_seq_len_interpolation_factor=rope.count("factor"))
    else:
        _expect(made, rope, rope_type=("default",))
    if model.family == "smollm3":
        period = model.config.count("no_rope_layer_interval", 4)
        turned = model.config.listed("no_rope_layers", model.layers)  # 1 marks a layer with RoPE
        turned = turned or [(layer + 1) % period for layer in range(model.layers)]
        made.add(no_rope_freq=[not each for each in turned[: model.layers]])


def _add_yarn(made: Arguments, model: Architecture, rope: Config) -> None:
    original = rope.count("original_max_position_embeddings", model.context)
    above, below = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    made.add(
        rotary_scaling_factor=rope.number("factor", model.context / original),
        mscale=above if above and below else 1,
        mscale_all_dim=below if above else 0,
    )
    _expect(made, rope, attention_factor=(None,), truncate=(True,))
    if model.latent:
        known = Config({**rope.values, "original_max_position_embeddings": original}, rope.where)
        fixed = {"beta_fast": (32,), "beta_slow": (1,)}
        _expect(made, known, original_max_position_embeddings=(4096,), **fixed)
    else:
        made.add(
            yarn_original_max_position_embeddings=original,
            yarn_beta_fast=rope.number("beta_fast", 32),
            yarn_beta_slow=rope.number("beta_slow", 1),
        )


def _add_windows(made: Arguments, model: Architecture) -> None:
    config = model.config
    if model.family not in ("mistral", "mixtral") and not config.get("use_sliding_window"):
        return
    first = config.count("max_window_layers", 0) if model.family in ("qwen2", "qwen3") else 0
    sliding = [layer >= first for layer in range(model.layers)]
    if kinds := config.listed("layer_types", model.layers):
        sliding = [kind == "sliding_attention" for kind in kinds[: model.layers]]
    window = config.count("sliding_window", 0)
    if window and any(sliding):
        made.add(
            window_size=(window - 1, 0),  # Megatron does not count the token itself
            window_attn_skip_freq=None if all(sliding) else sliding,
        )


def _add_latent(made: Arguments, latent: Latent, config: Config, local: bool) -> None:
    made.add(
        multi_latent_attention=True,
        q_lora_rank=latent.query_rank or None,
        kv_lora_rank=latent.rank,
        qk_head_dim=latent.plain,
        qk_pos_emb_head_dim=latent.rotary,
        v_head_dim=latent.value,
    )
    _expect(made, config, rope_interleave=(True,))
    if local:
        made.caveats.append(
            "Megatron's own local attention cannot run latent attention: "
            "use --names te, or give the layer spec another core_attention."
        )
    if not latent.query_rank:
        made.caveats.append(
            "Without q_lora_rank, megatron-core 0.19 wants a query norm that this model lacks; "
            "0.16 does not."
        )


def _add_experts(made: Arguments, model: Architecture, experts: Experts, layout: Layout) -> None:
    config, te = model.config, layout.names == "te"
    active, sigmoid = config.count("num_experts_per_tok"), config.get("scoring_func") == "sigmoid"
    normalized = model.family == "mixtral" or bool(config.get("norm_topk_prob"))
    scale, groups = config.number("routed_scaling_factor", 1), config.count("n_group", 1)
    kept = (
        groups if config.get("topk_method", "greedy") == "greedy" else config.count("topk_group", 1)
    )
    made.add(
        num_experts=experts.count,
        moe_ffn_hidden_size=experts.width,
        moe_layer_freq=None if all(experts.layers) else list(experts.layers),
        moe_shared_expert_intermediate_size=experts.shared_width or None,
        moe_grouped_gemm=te,
        sequence_parallel=te and layout.tp > 1,
        moe_router_topk=active,
        moe_router_pre_softmax=not sigmoid and (not normalized or active == 1),
        moe_router_score_function="sigmoid" if sigmoid else None,
        moe_router_enable_expert_bias=experts.router_bias,
        moe_router_dtype="fp32" if model.latent else None,
        moe_router_topk_scaling_factor=scale if scale != 1 else None,
        moe_router_num_groups=groups if kept < groups else None,
        moe_router_group_topk=kept if kept < groups else None,
    )
    if normalized != (active > 1) and (sigmoid or normalized):
        made.caveats.append(
            "Megatron normalizes this router's weights differently (norm_topk_prob)."
        )
    summed = 2 if experts.router_bias else 1
    if kept < groups and active // kept != summed:
        made.caveats.append(
            f"Megatron ranks a group of experts by its best {active // kept} scores and this "
            f"model by its best {summed}, so some tokens will be routed differently."
        )
    if layout.tp > 1 and not te:
        made.caveats.append(
            "Training experts with --tp needs --sequence-parallel, and so --names te."
        )
