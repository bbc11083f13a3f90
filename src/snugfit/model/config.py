"""The families that our decoder runs, and their `config.json`."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from snugfit.errors import SnugfitError
from snugfit.families.config import Config
from snugfit.model.rope import Rope, read_rope
from snugfit.ops.specs import Gate, Heads


@dataclass(frozen=True)
class Family:
    """How a family differs from Llama."""

    defaults: Mapping[str, Any] = field(default_factory=dict)  # as in Transformers' config class
    qkv_bias: bool = False
    qk_norm: bool = False
    fused: bool = False  # `qkv_proj` and `gate_up_proj` are single matrices
    gemma: bool = False  # norms scale by 1 + weight and also follow each branch; scaled embedding
    unsupported: Mapping[str, Any] = field(default_factory=dict)  # as in `_UNSUPPORTED`


# A family reads only the optional settings that it has a default for.
_BIAS = {"attention_bias": False}
_QWEN = {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 32,
    "sliding_window": 4096,
    "use_sliding_window": False,
    "max_window_layers": 28,
}
_GEMMA = _BIAS | {
    "head_dim": 256,
    "num_key_value_heads": 4,
    "hidden_activation": "gelu_pytorch_tanh",
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
_GEMMA2 = _GEMMA | {
    "max_position_embeddings": 8192,
    "sliding_window_pattern": 2,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
}
_GEMMA3 = _GEMMA | {
    "max_position_embeddings": 131072,
    "sliding_window_pattern": 6,
    "final_logit_softcapping": None,
    "rope_theta": 1e6,
    "rope_local_base_freq": 1e4,
}
_MISTRAL = {"max_position_embeddings": 131072, "num_key_value_heads": 8, "sliding_window": 4096}
_PHI3 = {
    "max_position_embeddings": 4096,
    "original_max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "sliding_window": None,
    "partial_rotary_factor": 1.0,
}
_SMOLLM3 = _BIAS | {
    "max_position_embeddings": 32768,
    "num_key_value_heads": 4,
    "mlp_bias": False,
    "tie_word_embeddings": True,
    "rope_theta": 2e6,
    "no_rope_layer_interval": 4,
}
_CAUSAL_ONLY = {"use_bidirectional_attention": False}
FAMILIES = {
    "llama": Family(_BIAS | {"mlp_bias": False}),
    "smollm3": Family(_SMOLLM3, unsupported={"sliding_window": None}),
    "mistral": Family(_MISTRAL),
    "qwen2": Family(_QWEN, qkv_bias=True),
    "qwen3": Family(_QWEN | _BIAS | {"head_dim": 128}, qk_norm=True),
    "gemma2": Family(_GEMMA2, gemma=True, unsupported=_CAUSAL_ONLY),
    "gemma3_text": Family(_GEMMA3, qk_norm=True, gemma=True, unsupported=_CAUSAL_ONLY),
    "phi3": Family(_PHI3, fused=True),
}

_GATES: dict[str, Gate] = {
    "silu": "silu",
    "swish": "silu",
    "gelu_pytorch_tanh": "gelu_tanh",
    "gelu_new": "gelu_tanh",
}
_SLIDING, _FULL = "sliding_attention", "full_attention"
_MAX_LAYERS = 1024
# Settings that Transformers acts on in every family and we do not, each with the value that turns
# it off. A key that Transformers does not use is ignored, as it is there.
_UNSUPPORTED = {"is_causal": True, "per_layer_config": {}, "transformers_weights": None}


@dataclass(frozen=True)
class DecoderConfig:
    architecture: str
    family: Family
    vocabulary: int
    width: int
    mlp_width: int
    context_length: int
    attention: tuple[tuple[Heads, Rope], ...]  # one for each layer
    gate: Gate
    eps: float
    attention_bias: bool
    mlp_bias: bool
    tied: bool
    logit_softcap: float
    stored_dtype: torch.dtype


def stored_dtype(values: Mapping[str, Any]) -> torch.dtype:
    name = str(values.get("dtype") or values.get("torch_dtype"))
    return {"bfloat16": torch.bfloat16, "float16": torch.float16}.get(name, torch.float32)


def read_config(values: Mapping[str, Any], where: str) -> DecoderConfig:
    family = FAMILIES[values["model_type"]]
    settings = Config({**family.defaults, **values}, where)
    for key, off in {**_UNSUPPORTED, **family.unsupported}.items():
        if settings.get(key, off) != off:
            raise settings.refusal(key, "Snugfit's decoder does not implement it")
    own = family.defaults.__contains__

    activation = "hidden_activation" if family.gemma else "hidden_act"
    gate = _GATES.get(str(settings.get(activation, family.defaults.get(activation, "silu"))))
    if gate is None:
        raise settings.refusal(activation, f"the activation can be {', '.join(_GATES)}")
    width, context = settings.count("hidden_size"), settings.count("max_position_embeddings", 2048)
    return DecoderConfig(
        architecture=values["model_type"],
        family=family,
        vocabulary=settings.count("vocab_size"),
        width=width,
        mlp_width=settings.count("intermediate_size"),
        context_length=context,
        attention=_read_attention(settings, family, width, context),
        gate=gate,
        eps=settings.number("rms_norm_eps", 1e-6),
        attention_bias=own("attention_bias") and bool(settings.get("attention_bias")),
        mlp_bias=own("mlp_bias") and bool(settings.get("mlp_bias")),
        tied=bool(settings.get("tie_word_embeddings")),
        logit_softcap=_optional(settings, family, "final_logit_softcapping"),
        stored_dtype=stored_dtype(values),
    )


def _optional(settings: Config, family: Family, key: str) -> float:
    return settings.number(key, 0) if key in family.defaults else 0


def _read_attention(
    settings: Config, family: Family, width: int, context: int
) -> tuple[tuple[Heads, Rope], ...]:
    layers = settings.count("num_hidden_layers", most=_MAX_LAYERS)
    query = settings.count("num_attention_heads")
    key_value = settings.count("num_key_value_heads", query)
    size = settings.count("head_dim", width // query, most=1 << 12)
    if query % key_value:
        raise settings.refusal("num_key_value_heads", f"it should divide the {query} heads")
    if size % 2 or not size:
        raise SnugfitError(f"{settings.where}: RoPE needs an even head size, not {size}.")
    scale = (_optional(settings, family, "query_pre_attn_scalar") or size) ** -0.5
    softcap = _optional(settings, family, "attn_logit_softcapping")

    window = int(_optional(settings, family, "sliding_window"))
    if "use_sliding_window" in family.defaults and not settings.get("use_sliding_window"):
        window = 0
    kinds = _layer_kinds(settings, family, layers, window)
    ropes = {kind: _read_rope(settings, family, kind, size, context) for kind in set(kinds)}
    unturned = Rope(torch.zeros(size // 2))
    return tuple(
        (
            Heads(query, key_value, size, scale, window if kind == _SLIDING else 0, softcap),
            ropes[kind] if turns else unturned,
        )
        for kind, turns in zip(kinds, _layers_with_rope(settings, family, layers), strict=True)
    )


def _per_layer(settings: Config, key: str, layers: int, allowed: tuple[Any, ...]) -> list[Any]:
    listed = settings.get(key)
    if (
        not isinstance(listed, list)
        or len(listed) < layers
        or any(x not in allowed for x in listed)
    ):
        raise settings.refusal(key, f"each of {layers} layers needs {allowed[0]} or {allowed[1]}")
    return listed[:layers]


def _layer_kinds(settings: Config, family: Family, layers: int, window: int) -> list[str]:
    period = _optional(settings, family, "sliding_window_pattern")
    first = _optional(settings, family, "max_window_layers")
    if settings.get("layer_types"):
        return _per_layer(settings, "layer_types", layers, (_FULL, _SLIDING))
    return [
        _SLIDING if window and index >= first and (not period or (index + 1) % period) else _FULL
        for index in range(layers)
    ]


def _layers_with_rope(settings: Config, family: Family, layers: int) -> list[bool]:
    period = _optional(settings, family, "no_rope_layer_interval")
    if period and settings.get("no_rope_layers"):  # despite its name, 1 marks a layer with RoPE
        return _per_layer(settings, "no_rope_layers", layers, (0, 1))
    return [not period or (index + 1) % period > 0 for index in range(layers)]


def _read_rope(settings: Config, family: Family, kind: str, size: int, context: int) -> Rope:
    """Bring both layouts, `rope_theta` with `rope_scaling` and `rope_parameters`, into one."""
    scaling, parameters = (settings.part(key).values for key in ("rope_scaling", "rope_parameters"))
    theta = settings.number("rope_theta", 1e4)
    if local_theta := _optional(settings, family, "rope_local_base_freq"):  # one RoPE per kind
        if not all(key in (_FULL, _SLIDING) and type(x) is dict for key, x in parameters.items()):
            raise settings.refusal("rope_parameters", "it should hold an object per layer type")
        parameters = parameters.get(kind, {}) | (scaling if kind == _FULL else {})
        theta = theta if kind == _FULL else local_theta
    else:
        parameters = scaling or parameters

    values = {"rope_theta": theta, "partial_rotary_factor": settings.get("partial_rotary_factor")}
    values |= parameters
    if original := settings.get("original_max_position_embeddings"):
        values["original_max_position_embeddings"] = original
    if family.fused and values.get("rope_type", values.get("type")) in ("su", "yarn"):
        values["rope_type"] = "longrope"  # Phi-3's earlier names for it
    rope = Config(values, f"{settings.where}, RoPE")
    share = rope.number("partial_rotary_factor", 1.0)
    if share > 1 or (share < 1 and "partial_rotary_factor" not in family.defaults):
        raise rope.refusal("partial_rotary_factor", "this family turns all channels")
    return read_rope(rope, int(size * share), context)
