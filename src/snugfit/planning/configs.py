"""A `Shape` from `config.json`. Transformers would know more families, but imports PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.errors import SnugfitError
from snugfit.families.config import Config
from snugfit.planning.shape import Attention, Layer, Matrix, Mlp, Shape
from snugfit.progress import log


@dataclass(frozen=True)
class _Family:
    """The names of a layer's matrices, which also tell which are fused and whether it is gated."""

    qkv: tuple[str, ...] = ("q_proj", "k_proj", "v_proj")
    output: str = "o_proj"
    up: tuple[str, ...] = ("gate_proj", "up_proj")
    down: str = "down_proj"
    tied: bool = False  # unless the config says otherwise
    learned_positions: bool = False
    head_size: int | None = None
    window_period: int = 0  # every layer of so many has no window


_NEOX = ("query_key_value",), "dense", ("dense_h_to_4h",), "dense_4h_to_h"
_GPT2 = _Family(("c_attn",), "c_proj", ("c_fc",), "c_proj", tied=True, learned_positions=True)
_LLAMAS = "llama mistral mixtral qwen2 qwen2_moe qwen3_moe olmo olmo2 olmoe granite stablelm"
_FAMILIES = {
    **dict.fromkeys([*_LLAMAS.split(), "deepseek_v2", "deepseek_v3", "glm4_moe"], _Family()),
    "qwen3": _Family(head_size=128),
    "smollm3": _Family(tied=True),
    "gemma": _Family(tied=True, head_size=256),
    "gemma2": _Family(tied=True, head_size=256, window_period=2),
    "gemma3_text": _Family(tied=True, head_size=256, window_period=6),
    "phi3": _Family(qkv=("qkv_proj",), up=("gate_up_proj",)),
    "phi": _Family(output="dense", up=("fc1",), down="fc2"),
    "starcoder2": _Family(up=("c_fc",), down="c_proj", tied=True),
    "nemotron": _Family(up=("up_proj",)),
    "gpt2": _GPT2,
    "gpt_bigcode": _GPT2,
    "gptj": _Family(output="out_proj", up=("fc_in",), down="fc_out"),
    "gpt_neox": _Family(*_NEOX),
    "bloom": _Family(*_NEOX, tied=True),
    "falcon": _Family(*_NEOX, tied=True),
    "mpt": _Family(("Wqkv",), "out_proj", ("up_proj",), tied=True),
    "opt": _Family(output="out_proj", up=("fc1",), down="fc2", tied=True, learned_positions=True),
}
_MOST_LAYERS = 1024


class _Config(Config):
    def spelled(self, *keys: str, default: int | None = None, most: int = 1 << 24) -> int:
        """The count under the first of these spellings that is set and not zero."""
        for key in keys:
            if self.get(key):
                return self.count(key, most=most)
        if default is None:
            raise SnugfitError(f"{self.where} lacks {keys[0]}, so its model cannot be planned.")
        return default


def read_shape(values: Mapping[str, Any], where: str, warn: bool = True) -> Shape:
    dtype = values.get("dtype") or values.get("torch_dtype")
    if isinstance(values.get("text_config"), dict):
        if warn:
            log.warning("Only the language model of %s is planned, not its other towers.", where)
        values = values["text_config"]
    architecture = str(values.get("model_type"))
    family, config = _FAMILIES.get(architecture, _Family()), _Config(values, where)
    width = config.spelled("hidden_size", "n_embd", "d_model", "n_embed")
    count = config.spelled("num_hidden_layers", "n_layer", "n_layers", most=_MOST_LAYERS)
    context = config.spelled("max_position_embeddings", "n_positions", "max_seq_len", default=0)
    layers = tuple(
        Layer(_attention(config, family, width, index), _mlp(config, family, width, index))
        for index in range(count)
    )
    shape = Shape(
        architecture=architecture,
        width=width,
        vocabulary=config.spelled("vocab_size"),
        positions=context if family.learned_positions else 0,
        context_length=context or None,
        tied=bool(values.get("tie_word_embeddings", family.tied)),
        dropout=any(values.get(key) for key in ("resid_pdrop", "hidden_dropout", "dropout")),
        stored_bytes=2 if dtype in ("bfloat16", "float16") else 4,
        layers=layers,
    )
    if warn and architecture not in _FAMILIES:
        log.warning(
            f"The planner does not know {architecture!r}, and takes its layers for Llama's. That "
            f"gives {shape.parameters:,} parameters; if the model has more, do not trust the plan."
        )
    return shape


def _attention(config: _Config, family: _Family, width: int, index: int) -> Attention:
    values = config.values
    heads = config.spelled("num_attention_heads", "n_head", "n_heads")
    if values.get("kv_lora_rank"):
        return _latent_attention(config, width, heads)
    shares_one = values.get("multi_query") and not values.get("new_decoder_architecture")
    groups = (
        1 if shares_one else config.spelled("num_key_value_heads", "num_kv_heads", default=heads)
    )
    size = config.spelled("head_dim", default=family.head_size or width // heads)
    if heads % groups or not size:
        raise SnugfitError(
            f"{config.where}: {heads} heads do not suit {groups} key/value heads and a width of "
            f"{width}."
        )
    outputs = [heads * size, groups * size, groups * size]
    qkv = tuple(zip(family.qkv, outputs if len(family.qkv) > 1 else [sum(outputs)], strict=True))
    matrices = Matrix(width, qkv, "outputs"), _back(heads * size, family.output, width)
    return Attention(matrices, heads, groups, size, size, _window(config, family, index))


def _latent_attention(config: _Config, width: int, heads: int) -> Attention:
    rank, query_rank = config.spelled("kv_lora_rank"), config.spelled("q_lora_rank", default=0)
    plain, turned = config.spelled("qk_nope_head_dim"), config.spelled("qk_rope_head_dim")
    value, queries = config.spelled("v_head_dim"), heads * (plain + turned)
    query = [Matrix(width, (("q_proj", queries),), "outputs")]
    if query_rank:
        query = [
            Matrix(width, (("q_a_proj", query_rank),), "whole"),
            Matrix(query_rank, (("q_b_proj", queries),), "outputs"),
        ]
    matrices = (
        *query,
        Matrix(width, (("kv_a_proj_with_mqa", rank + turned),), "whole"),
        Matrix(rank, (("kv_b_proj", heads * (plain + value)),), "outputs"),
        _back(heads * value, "o_proj", width),
    )
    return Attention(matrices, heads, heads, plain + turned, value)


def _window(config: _Config, family: _Family, index: int) -> int:
    if kinds := config.listed("layer_types")[index:]:
        slides = kinds[0] == "sliding_attention"
    else:
        period = config.spelled("sliding_window_pattern", default=family.window_period)
        slides = config.values.get("use_sliding_window", True) and (index + 1) % (period or 1 << 30)
    return config.spelled("sliding_window", default=0) if slides else 0


def _mlp(config: _Config, family: _Family, width: int, index: int) -> Mlp:
    def matrices(inner: int) -> tuple[Matrix, ...]:
        up = tuple((name, inner * (2 if name == "gate_up_proj" else 1)) for name in family.up)
        return (Matrix(width, up, "outputs"), _back(inner, family.down, width)) if inner else ()

    usual = config.spelled("expansion_ratio", default=4) * width
    keys = "intermediate_size", "n_inner", "ffn_dim", "ffn_hidden_size"
    inner = config.spelled(*keys, default=None if family.up == _Family.up else usual)
    experts = config.spelled("num_local_experts", "num_experts", "n_routed_experts", default=0)
    if (
        experts < 2
        or index < config.spelled("first_k_dense_replace", default=0)
        or index in config.listed("mlp_only_layers")
        or (index + 1) % config.spelled("decoder_sparse_step", default=1)
    ):
        return Mlp(matrices(inner))
    each = config.spelled("moe_intermediate_size", default=inner)
    shared = each * config.spelled("n_shared_experts", default=0)
    shared = config.spelled("shared_expert_intermediate_size", default=shared)
    active = config.spelled("num_experts_per_tok", most=experts)
    return Mlp(matrices(shared), matrices(each), experts, active)


def _back(inputs: int, name: str, width: int) -> Matrix:
    return Matrix(inputs, ((name, width),), "inputs")
