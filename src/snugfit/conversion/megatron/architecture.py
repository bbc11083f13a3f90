"""A model's sizes and parts, read from its Hugging Face config."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from snugfit.conversion.megatron.defaults import DEFAULTS
from snugfit.errors import SnugfitError
from snugfit.families.config import Config

FAMILIES = tuple(DEFAULTS)

_MOST_LAYERS = 1024
_MOST_HEADS = 4096
_MOST_EXPERTS = 1 << 17  # in all layers together


@dataclass(frozen=True)
class Experts:
    count: int
    width: int
    layers: tuple[bool, ...]  # which layers have experts
    shared_width: int
    router_bias: bool


@dataclass(frozen=True)
class Latent:
    """DeepSeek's attention. The last three are sizes of one head."""

    query_rank: int  # 0 if queries are not compressed
    rank: int
    plain: int
    rotary: int
    value: int


@dataclass(frozen=True)
class Tower:
    """The encoder of another modality."""

    layers: int
    width: int
    heads: int
    mlp_width: int
    config: Config
    cut: bool = True  # by tensor parallelism


@dataclass(frozen=True)
class Architecture:
    family: str
    config: Config  # of the language model
    outer_config: Config  # of the whole file
    layers: int
    width: int
    heads: int
    groups: int  # key/value heads
    head_size: int
    mlp_width: int
    vocabulary: int
    context: int
    tied: bool
    gated: bool = True
    qkv_bias: bool = False
    output_bias: bool = False
    mlp_bias: bool = False
    qk_norm: bool = False
    experts: Experts | None = None
    latent: Latent | None = None
    vision: Tower | None = None
    audio: Tower | None = None

    @property
    def towers(self) -> dict[str, Tower]:
        return {k: v for k, v in {"vision": self.vision, "audio": self.audio}.items() if v}

    @property
    def all_biases(self) -> bool:
        """Apart from QKV, Megatron gives a bias to every linear layer or to none."""
        return self.output_bias or self.mlp_bias

    def has_experts(self, layer: int) -> bool:
        return self.experts is not None and self.experts.layers[layer]


def read_architecture(values: Mapping[str, Any], where: str = "config.json") -> Architecture:
    family = values.get("model_type")
    if family not in FAMILIES:
        raise SnugfitError(
            f"{where}: no Megatron form is known for model_type {family!r:.60}; "
            f"the families are {', '.join(FAMILIES)}."
        )
    whole = Config(values, where)
    if family == "qwen2_5_omni":
        whole = whole.part("thinker_config")
    inner = next((key for key in ("text_config", "language_config") if whole.get(key)), None)
    text = whole.part(inner) if inner else whole
    config = Config({**DEFAULTS[family], **text.values}, text.where)
    if family == "gpt2":
        return _gpt2(config)

    tied = config.get("tie_word_embeddings")
    if family == "qwen2_5_omni":
        tied = whole.get("tie_word_embeddings", tied)
    elif family.endswith("_vl"):
        tied = tied or whole.get("tie_word_embeddings")
    layers, width = (
        config.count("num_hidden_layers", most=_MOST_LAYERS),
        config.count("hidden_size"),
    )
    heads = config.count("num_attention_heads", most=_MOST_HEADS)
    latent = _latent(config) if "deepseek" in family and config.get("use_mla", True) else None
    groups = heads if latent else config.count("num_key_value_heads", heads)
    if heads % groups:
        raise config.refusal("num_key_value_heads", f"it should divide the {heads} heads")
    experts = _experts(family, config, layers)
    reads_bias = not family.startswith(("mistral", "mixtral", "qwen2"))
    attention_bias = reads_bias and bool(config.get("attention_bias"))
    mlp_bias = family in ("llama", "smollm3", "deepseek_v2") and bool(config.get("mlp_bias"))
    if (attention_bias or mlp_bias) and (experts or latent):
        raise SnugfitError(f"{where}: Megatron has no {family} with attention_bias or mlp_bias.")
    return Architecture(
        family=family,
        config=config,
        outer_config=Config(values, where),
        layers=layers,
        width=width,
        heads=heads,
        groups=groups,
        head_size=latent.value if latent else config.count("head_dim", width // heads or None),
        mlp_width=config.count("intermediate_size"),
        vocabulary=config.count("vocab_size"),
        context=config.count("max_position_embeddings", 2048),
        tied=bool(tied),
        qkv_bias=attention_bias or family.startswith("qwen2"),
        output_bias=attention_bias,
        mlp_bias=mlp_bias,
        qk_norm=family.startswith("qwen3"),
        experts=experts,
        latent=latent,
        vision=_vision(family, whole.part("vision_config")),
        audio=_audio(whole.part("audio_config")) if family == "qwen2_5_omni" else None,
    )


def _gpt2(config: Config) -> Architecture:
    width, heads = config.count("n_embd", 768), config.count("n_head", 12, _MOST_HEADS)
    if width % heads:
        raise config.refusal("n_head", f"it should divide the width, {width}")
    return Architecture(
        family="gpt2",
        config=config,
        outer_config=config,
        layers=config.count("n_layer", 12, _MOST_LAYERS),
        width=width,
        heads=heads,
        groups=heads,
        head_size=width // heads,
        mlp_width=config.count("n_inner", 4 * width),
        vocabulary=config.count("vocab_size", 50257),
        context=config.count("n_positions", 1024),
        tied=bool(config.get("tie_word_embeddings")),
        gated=False,
        qkv_bias=True,
        output_bias=True,
        mlp_bias=True,
    )


def _latent(config: Config) -> Latent:
    keys = ("kv_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim")
    return Latent(config.count("q_lora_rank", 0), *map(config.count, keys))


def _experts(family: str, config: Config, layers: int) -> Experts | None:
    if family == "mixtral":
        width, present = config.count("intermediate_size"), [True] * layers
    elif family == "qwen3_moe":
        step, dense = config.count("decoder_sparse_step", 1), config.listed("mlp_only_layers")
        width = config.count("moe_intermediate_size")
        present = [(layer + 1) % step == 0 and layer not in dense for layer in range(layers)]
    elif "deepseek" in family:
        step, first = config.count("moe_layer_freq", 1), config.count("first_k_dense_replace", 0)
        width = config.count("moe_intermediate_size")
        present = [layer >= first and layer % step == 0 for layer in range(layers)]
    else:
        return None
    if not any(present):
        return None
    keys = ("n_routed_experts", "num_local_experts", "num_experts")
    key = next((key for key in keys if config.get(key) is not None), keys[-1])
    return Experts(
        count=config.count(key, most=_MOST_EXPERTS // sum(present)),
        width=width,
        layers=tuple(present),
        shared_width=width * config.count("n_shared_experts", 0),
        router_bias=config.get("topk_method") == "noaux_tc",
    )


def _vision(family: str, config: Config) -> Tower | None:
    if family == "deepseek_vl_v2":
        layers, width = config.count("layers", 24, _MOST_LAYERS), config.count("width", 1024)
        mlp_width = int(width * config.number("mlp_ratio", 4))
        return Tower(layers, width, config.count("heads", 16), mlp_width, config, cut=False)
    if family == "qwen2_vl":
        width = config.count("embed_dim", 1280)
        mlp_width = int(width * config.number("mlp_ratio", 4))
    elif family in ("qwen2_5_vl", "qwen2_5_omni"):
        width = config.count("hidden_size", 3584)
        mlp_width = config.count("intermediate_size", 3420)
    else:
        return None
    layers = config.count("depth", 32, _MOST_LAYERS)
    return Tower(layers, width, config.count("num_heads", 16, _MOST_HEADS), mlp_width, config)


def _audio(config: Config) -> Tower:
    return Tower(
        layers=config.count("encoder_layers", 32, _MOST_LAYERS),
        width=config.count("d_model", 1280),
        heads=config.count("encoder_attention_heads", 20, _MOST_HEADS),
        mlp_width=config.count("encoder_ffn_dim", 5120),
        config=config,
    )
