"""Qwen2.5-Omni: its "thinker" is Qwen2.5-VL with an audio tower. Two more models make speech."""

from functools import cached_property

from snugfit.families.config import Config
from snugfit.families.megatron import MegatronForm, modules, repeated, under
from snugfit.families.multimodal import AUDIO, MOST_HEADS, MOST_LAYERS, TOWER_LAYER, Tower, module
from snugfit.families.qwen2 import Qwen2
from snugfit.families.qwen2_5_vl import Qwen25Vl


class OmniForm(MegatronForm):
    prefix = "thinker."

    def unconverted(self) -> list[str]:
        return ["talker.*", "token2wav.*"]

    def needs_unconverted(self) -> bool:
        assert isinstance(self.spec.family, Qwen25Omni)
        return bool(self.spec.family.file.get("enable_audio_output", True))


class Qwen25Omni(Qwen25Vl, model_type="qwen2_5_omni"):
    defaults = Qwen2.defaults | {"num_key_value_heads": 4, "rope_theta": 1e6}
    megatron_form, within = OmniForm, "thinker_config"
    vision_qkv = ["attn.q", "attn.k", "attn.v"]

    def is_tied(self, text: Config) -> bool:
        return bool(self.parts.get("tie_word_embeddings", text.flag("tie_word_embeddings")))

    @cached_property
    def towers(self) -> dict[str, Tower]:
        return {
            "vision": self.vision("thinker.visual."),
            "audio": self.audio("thinker.audio_tower."),
        }

    def audio(self, prefix: str) -> Tower:
        config = self.parts.part("audio_config")
        hidden, inner = config.count("d_model", 1280), config.count("encoder_ffn_dim", 5120)
        layer = module("fc1", inner, hidden) | module("fc2", hidden, inner)
        layer |= module("self_attn_layer_norm", hidden) | module("final_layer_norm", hidden)
        for each in ("q", "k", "v", "out"):
            layer |= module(f"self_attn.{each}_proj", hidden, hidden, bias=each != "k")

        depth = config.count("encoder_layers", 32, MOST_LAYERS)
        bins, output = config.count("num_mel_bins", 128), config.count("output_dim", 3584)
        shapes = module("conv1", hidden, bins, 3) | module("conv2", hidden, hidden, 3)
        shapes |= module("audio_bos_eos_token", 2, output, bias=False)
        shapes |= repeated("layers.", depth, layer)
        shapes |= module("ln_post", hidden) | module("proj", output, hidden)

        in_layer = {
            "self_attention.linear_qkv": [f"self_attn.{each}_proj" for each in "qkv"],
            "self_attention.linear_proj": ["self_attn.out_proj"],
            "mlp.linear_fc1": ["fc1"],
            "mlp.linear_fc2": ["fc2"],
            "input_layernorm": ["self_attn_layer_norm"],
            "pre_mlp_layernorm": ["final_layer_norm"],
        }
        kept = ("conv1", "conv2", "audio_bos_eos_token", "ln_post", "proj")
        names = modules(prefix + "layers.{layer}.", AUDIO + TOWER_LAYER, in_layer)
        return Tower(
            num_layers=depth,
            num_heads=config.count("encoder_attention_heads", 20, MOST_HEADS),
            intermediate_size=inner,
            shapes=under(prefix, shapes),
            names=names | modules(prefix, AUDIO, {name: [name] for name in kept}),
        )
