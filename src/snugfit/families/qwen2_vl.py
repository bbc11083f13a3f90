"""Qwen2-VL: Qwen2 with a vision transformer, whose patches a two-layer MLP merges into tokens."""

from functools import cached_property

from snugfit.families.config import Config
from snugfit.families.megatron import MegatronForm, modules, repeated, under
from snugfit.families.multimodal import (
    IMAGE,
    MOST_HEADS,
    MOST_LAYERS,
    PROJECTOR,
    TOWER_LAYER,
    Multimodal,
    Tower,
    module,
)
from snugfit.families.qwen2 import Qwen2


class Qwen2VlForm(MegatronForm):
    spellings = {"nested": {"model.visual.*": "visual.*", "model.language_model.*": "model.*"}}


class Qwen2Vl(Multimodal, Qwen2, model_type="qwen2_vl"):
    defaults = Qwen2.defaults | {
        "num_key_value_heads": 8,
        "max_window_layers": 80,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }
    gguf = None  # type: ignore[assignment]
    megatron_form: type[MegatronForm] = Qwen2VlForm
    vision_qkv, vision_up, vision_down = ["attn.qkv"], ["mlp.fc1"], "mlp.fc2"
    vision_norm_bias = True

    def is_tied(self, text: Config) -> bool:
        return super().is_tied(text) or self.parts.flag("tie_word_embeddings")

    @cached_property
    def towers(self) -> dict[str, Tower]:
        return {"vision": self.vision("visual.")}

    def vision_sizes(self, config: Config) -> tuple[int, int, int]:
        """The hidden, intermediate and output sizes."""
        hidden = config.count("embed_dim", 1280)
        return (
            hidden,
            int(hidden * config.number("mlp_ratio", 4)),
            config.count("hidden_size", 3584),
        )

    def vision(self, prefix: str) -> Tower:
        config, bias = self.parts.part("vision_config"), self.vision_norm_bias
        hidden, inner, output = self.vision_sizes(config)
        layer = module("norm1", hidden, bias=bias) | module("norm2", hidden, bias=bias)
        layer |= module("attn.proj", hidden, hidden)
        for name in self.vision_qkv:
            layer |= module(name, 3 * hidden // len(self.vision_qkv), hidden)
        for name in self.vision_up:
            layer |= module(name, inner, hidden)
        layer |= module(self.vision_down, hidden, inner)

        depth, patch = config.count("depth", 32, MOST_LAYERS), config.count("patch_size", 14)
        kernel = config.count("in_channels", 3), config.count("temporal_patch_size", 2)
        merged = hidden * config.count("spatial_merge_size", 2) ** 2
        shapes = module("patch_embed.proj", hidden, *kernel, patch, patch, bias=False)
        shapes |= repeated("blocks.", depth, layer) | module("merger.ln_q", hidden, bias=bias)
        shapes |= module("merger.mlp.0", merged, merged) | module("merger.mlp.2", output, merged)

        old, new = "blocks.{layer}.", IMAGE + TOWER_LAYER
        names = {
            f"{IMAGE}patch_embed": ["patch_embed"],
            f"{new}input_layernorm": [f"{old}norm1"],
            f"{new}pre_mlp_layernorm": [f"{old}norm2"],
            f"{new}self_attention.linear_proj": [f"{old}attn.proj"],
            f"{PROJECTOR}layernorm": ["merger.ln_q"],
            f"{PROJECTOR}encoder.linear_fc1": ["merger.mlp.0"],
            f"{PROJECTOR}encoder.linear_fc2": ["merger.mlp.2"],
            f"{new}self_attention.linear_qkv": [old + name for name in self.vision_qkv],
            f"{new}mlp.linear_fc1": [old + name for name in self.vision_up],
            f"{new}mlp.linear_fc2": [old + self.vision_down],
        }
        return Tower(
            num_layers=depth,
            num_heads=config.count("num_heads", 16, MOST_HEADS),
            intermediate_size=inner,
            shapes=under(prefix, shapes),
            names=modules(prefix, "", names),
            gated=len(self.vision_up) > 1,
        )
