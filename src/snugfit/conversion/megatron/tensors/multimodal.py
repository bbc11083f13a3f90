"""Language models with towers for images and sound, under MindSpeed-MM's names."""

import itertools
from dataclasses import replace

from snugfit.conversion.megatron.architecture import Architecture, Tower
from snugfit.conversion.megatron.tensors.family import (
    Family,
    Shapes,
    Spelling,
    module,
    repeated,
    under,
)
from snugfit.conversion.megatron.tensors.text import decoder, gated_mlp, gated_shapes, renames
from snugfit.operators import AddZeros, Chain, InterleaveQKV, MergeQKV, Operator, Rename
from snugfit.operators.base import Tensors, Value
from snugfit.operators.patterns import match

_IMAGE, _PROJECTOR = "image_encoder.encoder.", "image_encoder.projector."
_AUDIO = "audio_encoder.encoder."
_LAYER = "blocks.layers.{layer}."


def qwen_vl(model: Architecture) -> Family:
    text = decoder(model)
    shapes, operators = _qwen_vision(model, "visual.")
    nested = Chain(
        Rename("model.visual.*", "visual.*"), Rename("model.language_model.*", "model.*")
    )
    return replace(
        text,
        shapes=shapes | text.shapes,
        operators=operators + text.operators,
        spellings={"nested": Spelling("model.language_model.*", nested)},
    )


def qwen_omni(model: Architecture) -> Family:
    text = decoder(model, "thinker.")
    image_shapes, image = _qwen_vision(model, "thinker.visual.")
    audio_shapes, audio = _qwen_audio(model.towers["audio"], "thinker.audio_tower.")
    return replace(
        text,
        shapes=audio_shapes | image_shapes | text.shapes,
        operators=audio + image + text.operators,
        unconverted=("talker.*", "token2wav.*"),
    )


def _qwen_vision(model: Architecture, root: str) -> tuple[Shapes, list[Operator]]:
    tower, first = model.towers["vision"], model.family == "qwen2_vl"
    old, new, width = root + "blocks.{layer}.", _IMAGE + _LAYER, tower.width
    qkv, heads = f"{new}self_attention.linear_qkv.*", tower.heads
    operators = [
        *renames(root, _IMAGE, patch_embed="patch_embed"),
        *renames(old, new, norm1="input_layernorm", norm2="pre_mlp_layernorm"),
        *renames(f"{old}attn.", f"{new}self_attention.", proj="linear_proj"),
        *renames(f"{root}merger.", _PROJECTOR, ln_q="layernorm"),
        Rename(f"{root}merger.mlp.0.*", f"{_PROJECTOR}encoder.linear_fc1.*"),
        Rename(f"{root}merger.mlp.2.*", f"{_PROJECTOR}encoder.linear_fc2.*"),
    ]
    layer = module("norm1", width, bias=first) | module("norm2", width, bias=first)
    layer |= module("attn.proj", width, width, bias=True)
    if model.audio:
        query, key, value = (f"{old}attn.{each}.*" for each in "qkv")
        operators.append(MergeQKV(query, key, value, qkv, heads=heads, groups=heads))
        for each in "qkv":
            layer |= module(f"attn.{each}", width, width, bias=True)
    else:
        operators += [
            Rename(f"{old}attn.qkv.*", qkv),
            InterleaveQKV(qkv, heads=heads, groups=heads),
        ]
        layer |= module("attn.qkv", 3 * width, width, bias=True)
    if first:
        operators += renames(f"{old}mlp.", f"{new}mlp.", fc1="linear_fc1", fc2="linear_fc2")
        layer |= under("mlp.", _plain_mlp(tower))
    else:
        operators += gated_mlp(f"{old}mlp.", f"{new}mlp.")
        layer |= under("mlp.", gated_shapes(width, tower.mlp_width, bias=True))

    count = tower.config.count
    patch, merged = count("patch_size", 14), width * count("spatial_merge_size", 2) ** 2
    kernel = count("in_channels", 3), count("temporal_patch_size", 2), patch, patch
    output = count("hidden_size" if first else "out_hidden_size", 3584)
    shapes = module("patch_embed.proj", width, *kernel) | repeated("blocks.", tower.layers, layer)
    shapes |= module("merger.ln_q", width, bias=first)
    shapes |= module("merger.mlp.0", merged, merged, bias=True)
    shapes |= module("merger.mlp.2", output, merged, bias=True)
    return under(root, shapes), operators


class _IdleZeros(AddZeros):
    """A key's bias adds the same to all of a query's scores, which softmax ignores where no RoPE
    follows. So whatever training leaves in it can be dropped."""

    def revert(self, tensors: Tensors) -> dict[str, Value]:
        return {name: each for name, each in tensors.items() if match(self.name, name) is None}


def _qwen_audio(tower: Tower, root: str) -> tuple[Shapes, list[Operator]]:
    old, new, width = root + "layers.{layer}.", _AUDIO + _LAYER, tower.width
    query, key, value = (f"{old}self_attn.{each}_proj." for each in "qkv")
    qkv, heads = f"{new}self_attention.linear_qkv.*", tower.heads
    kept = ("conv1", "conv2", "audio_bos_eos_token", "ln_post", "proj")
    operators = [
        _IdleZeros(f"{key}bias", like=f"{value}bias"),
        MergeQKV(f"{query}*", f"{key}*", f"{value}*", qkv, heads=heads, groups=heads),
        *renames(f"{old}self_attn.", f"{new}self_attention.", out_proj="linear_proj"),
        *renames(old, new, fc1="mlp.linear_fc1", fc2="mlp.linear_fc2"),
        *renames(old, new, self_attn_layer_norm="input_layernorm"),
        *renames(old, new, final_layer_norm="pre_mlp_layernorm"),
        *renames(root, _AUDIO, **{name: name for name in kept}),
    ]
    layer = _plain_mlp(tower) | module("self_attn_layer_norm", width, bias=True)
    layer |= module("final_layer_norm", width, bias=True)
    for each in ("q", "k", "v", "out"):
        layer |= module(f"self_attn.{each}_proj", width, width, bias=each != "k")
    output = tower.config.count("output_dim", 3584)
    shapes = module("conv1", width, tower.config.count("num_mel_bins", 128), 3, bias=True)
    shapes |= module("conv2", width, width, 3, bias=True) | module("audio_bos_eos_token", 2, output)
    shapes |= repeated("layers.", tower.layers, layer) | module("ln_post", width, bias=True)
    return under(root, shapes | module("proj", output, width, bias=True)), operators


def deepseek_vl(model: Architecture) -> Family:
    text, tower = decoder(model, "language."), model.towers["vision"]
    width, patch = tower.width, tower.config.count("patch_size", 16)
    block = under("mlp.", _plain_mlp(tower))
    pool = block | {"latent": (1, 1, width)} | module("norm", width, bias=True)
    for name, rows in {"q": width, "kv": 2 * width, "proj": width}.items():
        pool |= module(name, rows, width, bias=True)
    block |= module("norm1", width, bias=True) | module("attn.qkv", 3 * width, width, bias=True)
    block |= module("norm2", width, bias=True) | module("attn.proj", width, width, bias=True)
    vision = module("patch_embed.proj", width, 3, patch, patch, bias=True)
    vision["pos_embed"] = (1, (tower.config.count("image_size", 384) // patch) ** 2, width)
    vision |= repeated("blocks.", tower.layers, block) | module("norm", width, bias=True)
    shapes = under("vision.", vision | under("attn_pool.", pool)) | _deepseek_projector(model)
    operators: list[Operator] = [
        Rename("vision.*", f"{_IMAGE}*"),
        Rename("projector.*", f"{_PROJECTOR}*"),
    ]
    return replace(text, shapes=shapes | text.shapes, operators=operators + text.operators)


def _deepseek_projector(model: Architecture) -> Shapes:
    config = model.outer_config.part("projector_config")
    if config.get("projector_type", kind := "downsample_mlp_gelu") != kind:
        raise config.refusal("projector_type", f"it should be {kind}")
    output, depth = config.count("n_embed", 2048), config.count("depth", 2, most=64)
    sizes = [config.count("input_dim", 1152) * config.count("downsample_ratio", 2) ** 2]
    sizes += [output * config.count("mlp_ratio", 1)] * max(1, depth - 1) + [output]
    shapes: Shapes = {"image_newline": (output,), "view_seperator": (output,)}
    for index, (inputs, outputs) in enumerate(itertools.pairwise(sizes)):
        shapes |= module(f"projector.layers.{2 * index}", outputs, inputs, bias=True)
    return shapes


def _plain_mlp(tower: Tower) -> Shapes:
    first = module("fc1", tower.mlp_width, tower.width, bias=True)
    return first | module("fc2", tower.width, tower.mlp_width, bias=True)
