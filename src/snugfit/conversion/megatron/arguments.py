"""The Megatron-LM arguments that build a model in a layout, as megatron-core 0.19 spells them."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.model import (
    experts_of,
    has_all_biases,
    has_experts,
    latent_of,
    mlp_size,
    shared_expert_size,
    towers_of,
)
from snugfit.families.config import Config
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Experts, LatentAttention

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


def megatron_arguments(model: ModelSpec, layout: Layout, dtype: str = "bfloat16") -> Arguments:
    """The model and its layout. Data, batch, optimizer and checkpoint paths are the caller's."""
    made, form = Arguments(), model.family.megatron_form(model)
    attention, latent, experts = model.attentions[0], latent_of(model), experts_of(model)
    made.add(
        tensor_model_parallel_size=layout.tp,
        pipeline_model_parallel_size=layout.pp,
        expert_model_parallel_size=layout.ep if experts else None,
        expert_tensor_parallel_size=layout.etp if experts else None,
        ckpt_format="torch" if layout.format == "legacy" else "torch_dist",
        vocab_size=model.vocab_size,
        make_vocab_size_divisible_by=layout.vocab_multiple,
    )
    made.words += [_PRECISIONS[dtype]] if dtype in _PRECISIONS else []
    if towers_of(model):
        _describe_towers(made, model, layout)
        made.caveats += form.caveats()
        return made
    _add_pipeline(made, layout, layout.layers_per_chunk(model))
    local, all_biases = layout.names == "local", has_all_biases(model)
    grouped = attention.num_kv_heads < attention.num_heads
    made.add(
        # Megatron would pad the tokenizer's size, which can be below the embedding's.
        padded_vocab_size=layout.padded_vocabulary(model),
        transformer_impl="local" if local else "transformer_engine",
        no_persist_layer_norm=local,
        no_rope_fusion=local or latent is not None,
        num_layers=len(model.layers),
        hidden_size=model.hidden_size,
        ffn_hidden_size=mlp_size(model),
        num_attention_heads=attention.num_heads,
        kv_channels=attention.v_head_dim,
        group_query_attention=grouped,
        num_query_groups=attention.num_kv_heads if grouped else None,
        max_position_embeddings=model.context_length,
        untie_embeddings_and_output_weights=not model.tied,
        disable_bias_linear=not all_biases,
        add_qkv_bias=attention.linears[0].bias and not all_biases,
        qk_layernorm=bool(attention.inner_norms),
    )
    made.add(**form.arguments())
    _expect(made, form.config, **form.assumed)
    if not model.learned_positions:
        _add_rope(made, model)
    sliding = [each.window > 0 for each in model.attentions]
    if any(sliding):
        window = max(each.window for each in model.attentions)
        made.add(
            window_size=(window - 1, 0),  # Megatron does not count the token itself
            window_attn_skip_freq=None if all(sliding) else sliding,
        )
    if latent:
        _add_latent(made, latent, form.config, local)
    if experts:
        _add_experts(made, model, experts, layout)
    return made


def _expect(made: Arguments, config: Config, **allowed: Sequence[object]) -> None:
    """Warn of settings that no argument gives. Megatron uses the first of each one's values."""
    for key, values in allowed.items():
        if (value := config.get(key, values[0])) not in values:
            made.unmet[key] = value
            made.caveats.append(
                f"No Megatron-LM argument sets {key} to {value!r:.40}; it will use {values[0]!r}."
            )


def _describe_towers(made: Arguments, model: ModelSpec, layout: Layout) -> None:
    splits = []
    for part in ("text", *towers_of(model)):
        counts = list(layout.layers_per_chunk(model, part))
        rounds = [counts[start : start + layout.pp] for start in range(0, len(counts), layout.pp)]
        splits.append(f"{part} {rounds if layout.vpp > 1 else counts}")
    made.add(virtual_pipeline_model_parallel_size=layout.vpp if layout.vpp > 1 else None)
    made.caveats.append(
        "MindSpeed-MM reads the rest from its model.json; "
        f"set pipeline_num_layers there: {', '.join(splits)}."
    )


def _add_pipeline(made: Arguments, layout: Layout, counts: tuple[int, ...]) -> None:
    if len(set(counts)) > 1:
        stages = "|".join(f"t*{count}" if count else "" for count in counts)
        made.add(pipeline_model_parallel_layout=f"E{stages}L")
    elif layout.vpp > 1:
        made.add(num_virtual_stages_per_pipeline_rank=layout.vpp)


def _add_rope(made: Arguments, model: ModelSpec) -> None:
    stored, latent = model.family.rope.parameters, latent_of(model)
    rope = Config({"rope_type": stored.get("type", "default"), **stored.values}, stored.where)
    kind, base = rope.get("rope_type"), rope.number("rope_theta")
    own_kind = kind == "yarn" and not latent
    made.add(position_embedding_type="yarn" if own_kind else "rope", rotary_base=round(base))
    _expect(made, rope, rope_theta=(round(base),), partial_rotary_factor=(1,))
    made.unmet.pop("rope_theta", None)  # rounding it changes nothing that could be measured
    if latent:
        made.add(rope_type="yarn" if kind == "yarn" else "rope")
    if kind == "yarn":
        _add_yarn(made, model, rope)
    elif kind == "llama3" and not latent:
        made.add(use_rope_scaling=True, rope_scaling_factor=(factor := rope.number("factor")))
        fixed = {"low_freq_factor": (1,), "high_freq_factor": (4,)}
        _expect(made, rope, original_max_position_embeddings=(8192,), **fixed)
        if factor != 8:
            made.caveats.append(
                "pretrain_gpt.py ignores --rope-scaling-factor and uses 8; "
                f"pass rope_scaling_factor={factor:g} to GPTModel."
            )
    elif kind == "linear" and not latent and rope.number("factor") % 1 == 0:
        made.add(rotary_seq_len_interpolation_factor=rope.count("factor"))
    else:
        _expect(made, rope, rope_type=("default",))
    without_rope = [each.rope is None for each in model.attentions]
    made.add(no_rope_freq=without_rope if any(without_rope) else None)


def _add_yarn(made: Arguments, model: ModelSpec, rope: Config) -> None:
    assert model.context_length
    original = rope.count("original_max_position_embeddings", model.context_length)
    # Transformers uses these two only if both are set.
    mscale, all_dim = rope.number("mscale", 0), rope.number("mscale_all_dim", 0)
    made.add(
        rotary_scaling_factor=rope.number("factor", model.context_length / original),
        mscale=mscale if mscale and all_dim else 1,
        mscale_all_dim=all_dim if mscale else 0,
    )
    _expect(made, rope, attention_factor=(None,), truncate=(True,))
    if latent_of(model):
        known = Config({**rope.values, "original_max_position_embeddings": original}, rope.where)
        fixed = {"beta_fast": (32,), "beta_slow": (1,)}
        _expect(made, known, original_max_position_embeddings=(4096,), **fixed)
    else:
        made.add(
            yarn_original_max_position_embeddings=original,
            yarn_beta_fast=rope.number("beta_fast", 32),
            yarn_beta_slow=rope.number("beta_slow", 1),
        )


def _add_latent(made: Arguments, latent: LatentAttention, config: Config, local: bool) -> None:
    made.add(
        multi_latent_attention=True,
        q_lora_rank=latent.q_lora_rank or None,
        kv_lora_rank=latent.kv_lora_rank,
        qk_head_dim=latent.head_dim - latent.rope_head_dim,
        qk_pos_emb_head_dim=latent.rope_head_dim,
        v_head_dim=latent.v_head_dim,
    )
    _expect(made, config, rope_interleave=(True,))
    if local:
        made.caveats.append(
            "Megatron's own local attention cannot run latent attention: "
            "use --names te, or give the layer spec another core_attention."
        )
    if not latent.q_lora_rank:
        made.caveats.append(
            "Without q_lora_rank, megatron-core 0.19 wants a query norm that this model lacks; "
            "0.16 does not."
        )


def _add_experts(made: Arguments, model: ModelSpec, experts: Experts, layout: Layout) -> None:
    config, te = model.family.config, layout.names == "te"
    top_k, sigmoid = experts.top_k, config.get("scoring_func") == "sigmoid"
    normalized = config.flag("norm_topk_prob")
    sparse = [has_experts(model, layer) for layer in range(len(model.layers))]
    scale, groups = config.number("routed_scaling_factor", 1), config.count("n_group", 1)
    is_greedy = config.get("topk_method", "greedy") == "greedy"
    kept = groups if is_greedy else config.count("topk_group", 1)
    made.add(
        num_experts=experts.num_experts,
        moe_ffn_hidden_size=experts.expert.intermediate_size,
        moe_layer_freq=None if all(sparse) else sparse,
        moe_shared_expert_intermediate_size=shared_expert_size(experts) or None,
        moe_grouped_gemm=te,
        sequence_parallel=te and layout.tp > 1,
        moe_router_topk=top_k,
        moe_router_pre_softmax=not sigmoid and (not normalized or top_k == 1),
        moe_router_score_function="sigmoid" if sigmoid else None,
        moe_router_enable_expert_bias=experts.router_bias is not None,
        moe_router_dtype="fp32" if latent_of(model) else None,
        moe_router_topk_scaling_factor=scale if scale != 1 else None,
        moe_router_num_groups=groups if kept < groups else None,
        moe_router_group_topk=kept if kept < groups else None,
    )
    if normalized != (top_k > 1) and (sigmoid or normalized):
        made.caveats.append(
            "Megatron normalizes this router's weights differently (norm_topk_prob)."
        )
    summed = 2 if experts.router_bias else 1
    if kept < groups and top_k // kept != summed:
        made.caveats.append(
            f"Megatron ranks a group of experts by its best {top_k // kept} scores and this "
            f"model by its best {summed}, so some tokens will be routed differently."
        )
    if layout.tp > 1 and not te:
        made.caveats.append(
            "Training experts with --tp needs --sequence-parallel, and so --names te."
        )
