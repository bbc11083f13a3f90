"""DeepSeek-VL2: DeepSeek-V2 with a SigLIP vision tower."""

from functools import cached_property
from itertools import pairwise

from snugfit.families.deepseek import LATENT_DEFAULTS, DeepSeekV2
from snugfit.families.megatron import MegatronForm, Names, repeated, under
from snugfit.families.multimodal import IMAGE, MOST_LAYERS, PROJECTOR, Multimodal, Tower, module
from snugfit.families.sublayers import LatentAttention, Shapes, Sublayer


class DeepSeekVl2Form(MegatronForm):
    prefix = "language."

    def attention_names(self, attention: Sublayer) -> Names:
        """MindSpeed-MM has its own latent attention, which joins the first two projections."""
        if not isinstance(attention, LatentAttention):
            return super().attention_names(attention)
        return {
            "linear_qkv": [attention.linears[0].name, "self_attn.kv_a_proj_with_mqa"],
            "q_layernorm": ["self_attn.q_a_layernorm"],
            "linear_qb": ["self_attn.q_b_proj"],
            "k_layernorm": ["self_attn.kv_a_layernorm"],
            "linear_kvb": ["self_attn.kv_b_proj"],
            "linear_proj": ["self_attn.o_proj"],
        }

    def caveats(self) -> list[str]:
        if isinstance(self.spec.attentions[0], LatentAttention):
            return []
        return ["MindSpeed-MM builds DeepSeek-VL2 only with latent attention."]


class DeepSeekVl2(Multimodal, DeepSeekV2, model_type="deepseek_vl_v2"):
    defaults = LATENT_DEFAULTS | {
        "vocab_size": 102400,
        "hidden_size": 4096,
        "intermediate_size": 11008,
        "num_hidden_layers": 30,
        "num_attention_heads": 32,
    }
    megatron_form = DeepSeekVl2Form

    @cached_property
    def towers(self) -> dict[str, Tower]:
        config = self.parts.part("vision_config")
        depth, hidden = config.count("layers", 24, MOST_LAYERS), config.count("width", 1024)
        inner, patch = int(hidden * config.number("mlp_ratio", 4)), config.count("patch_size", 16)
        mlp = module("mlp.fc1", inner, hidden) | module("mlp.fc2", hidden, inner)
        layer = mlp | module("norm1", hidden) | module("attn.qkv", 3 * hidden, hidden)
        layer |= module("norm2", hidden) | module("attn.proj", hidden, hidden)
        pool = mlp | {"latent": (1, 1, hidden)} | module("norm", hidden)
        for name, rows in {"q": hidden, "kv": 2 * hidden, "proj": hidden}.items():
            pool |= module(name, rows, hidden)
        shapes = module("patch_embed.proj", hidden, 3, patch, patch)
        shapes["pos_embed"] = (1, (config.count("image_size", 384) // patch) ** 2, hidden)
        shapes |= repeated("blocks.", depth, layer) | module("norm", hidden)
        vision = Tower(
            num_layers=depth,
            num_heads=config.count("heads", 16),
            intermediate_size=inner,
            shapes=under("vision.", shapes | under("attn_pool.", pool)) | self.projector(),
            names={f"{IMAGE}*": ["vision.*"], f"{PROJECTOR}*": ["projector.*"]},
            tensor_parallel=False,
        )
        return {"vision": vision}

    def projector(self) -> Shapes:
        config, kind = self.parts.part("projector_config"), "downsample_mlp_gelu"
        if config.get("projector_type", kind) != kind:
            raise config.refusal("projector_type", f"it should be {kind}")
        output, depth = config.count("n_embed", 2048), config.count("depth", 2, most=64)
        sizes = [config.count("input_dim", 1152) * config.count("downsample_ratio", 2) ** 2]
        sizes += [output * config.count("mlp_ratio", 1)] * max(1, depth - 1) + [output]
        shapes: Shapes = {"image_newline": (output,), "view_seperator": (output,)}
        for index, (inputs, outputs) in enumerate(pairwise(sizes)):
            shapes |= module(f"projector.layers.{2 * index}", outputs, inputs)
        return shapes
