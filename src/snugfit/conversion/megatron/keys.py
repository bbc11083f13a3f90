"""Megatron's tensor names, and what each name says about where its tensor goes.

Between reading and writing, a model is held *whole*: under local names, with layers and experts
numbered across all ranks, no vocabulary padding and no tied head.
"""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass

from snugfit.checkpoints.streaming.lazy import LazyTensor
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.model import has_experts, latent_of, towers_of
from snugfit.errors import SnugfitError
from snugfit.families.multimodal import AUDIO, IMAGE, PROJECTOR
from snugfit.families.spec import ModelSpec
from snugfit.operators import Columns, Gated, ResizeVocabulary, Rows, Split, Tie

Whole = dict[str, LazyTensor]

EXPERT = re.compile(r"(.*\.mlp\.experts\.)local_experts\.(\d{1,9})\.(linear_fc\d\.(?:weight|bias))")
ON_EVERY_STAGE = ("image_newline", "view_seperator")  # DeepSeek-VL2, in its own spelling

_GROUPED_EXPERT = re.compile(r"(.*\.mlp\.experts\.)(linear_fc\d\.(?:weight|bias))(\d{1,9})")
# Transformer Engine keeps a norm inside the linear layer that follows it.
_FUSED_NORMS = {
    ".input_layernorm.": ".self_attention.linear_qkv.layer_norm_",
    ".pre_mlp_layernorm.": ".mlp.linear_fc1.layer_norm_",
    ".self_attention.q_layernorm.": ".self_attention.linear_q_up_proj.layer_norm_",
    ".self_attention.kv_layernorm.": ".self_attention.linear_kv_up_proj.layer_norm_",
}
_INPUT, _BEFORE_MLP, _QUERY, _KEY_VALUE = _FUSED_NORMS
_COLUMN_PARALLEL = {
    "word_embeddings",
    "output_layer",
    "linear_qkv",
    "linear_fc1",
    "linear_q_proj",
    "linear_q_up_proj",
    "linear_kv_up_proj",
    "linear_qb",
    "linear_kvb",
}


@dataclass(frozen=True)
class Stack:
    """The layers of the language model or of a tower, and what comes before and after them."""

    part: str
    layers: str  # how a layer's names begin
    first: tuple[str, ...]
    last: tuple[str, ...]

    def layer_of(self, name: str) -> int | None:
        number = name.removeprefix(self.layers).partition(".")[0]
        is_layer = name.startswith(self.layers) and re.fullmatch("[0-9]{1,9}", number)
        return int(number) if is_layer else None

    def renumbered(self, name: str, layer: int) -> str:
        return f"{self.layers}{layer}.{name.removeprefix(self.layers).partition('.')[2]}"


def text_prefix(model: ModelSpec) -> str:
    return "text_decoder." if towers_of(model) else ""


def embedding_name(model: ModelSpec) -> str:
    return text_prefix(model) + "embedding.word_embeddings.weight"


def head_name(model: ModelSpec) -> str:
    return text_prefix(model) + "output_layer.weight"


def stacks(model: ModelSpec) -> list[Stack]:
    text, towers = text_prefix(model), towers_of(model)
    ending = (f"{text}decoder.final_layernorm.", f"{text}output_layer.")
    found = [Stack("text", f"{text}decoder.layers.", (f"{text}embedding.",), ending)]
    if "vision" in towers:
        layers = IMAGE + ("blocks.layers." if towers["vision"].tensor_parallel else "blocks.")
        first = (f"{IMAGE}patch_embed.", f"{IMAGE}pos_embed")
        last = (f"{IMAGE}norm.", f"{IMAGE}attn_pool.", PROJECTOR)
        found.append(Stack("vision", layers, first, last))
    if "audio" in towers:
        first = (f"{AUDIO}conv", f"{AUDIO}audio_bos_eos_token.")
        ending = (f"{AUDIO}ln_post.", f"{AUDIO}proj.")
        found.append(Stack("audio", f"{AUDIO}blocks.layers.", first, ending))
    return found


def placements(model: ModelSpec, layout: Layout, names: Iterable[str]) -> dict[str, dict[int, str]]:
    """For each tensor, the pipeline chunks that hold it, and its name there."""
    places = {name: dict.fromkeys(range(layout.chunks), name) for name in ON_EVERY_STAGE}
    names = list(names)
    for stack in stacks(model):
        counts = layout.layers_per_chunk(model, stack.part)
        homes = [(chunk, index) for chunk, count in enumerate(counts) for index in range(count)]
        # MindSpeed-MM keeps both ends of a stack with its layers, Megatron at the pipeline's ends.
        first, last = (homes[0][0], homes[-1][0]) if towers_of(model) else (0, layout.chunks - 1)
        for name in names:
            if (layer := stack.layer_of(name)) is not None:
                chunk, index = homes[layer]
                places[name] = {chunk: stack.renumbered(name, index)}
            elif name.startswith(stack.first + stack.last):
                places[name] = {first if name.startswith(stack.first) else last: name}
    return {name: places[name] for name in names}


def split_of(model: ModelSpec, layout: Layout, name: str) -> Split | None:
    """None for a tensor that every tensor-parallel rank holds in full."""
    *_, module, kind = ["", *name.split(".")]
    if module in ("linear_proj", "linear_fc2"):
        return Columns() if kind == "weight" else None
    if module == "linear_fc1" and name.startswith(IMAGE):
        vision = towers_of(model).get("vision")
        return Gated() if vision and vision.gated else Rows()
    if module == "linear_fc1" and name.startswith(text_prefix(model) + "decoder."):
        return Gated() if model.family.gated else Rows()
    if module == "linear_qkv" and latent_of(model):
        return None
    if module in ("linear_q_down_proj", "linear_kv_down_proj"):
        return Rows() if layout.names == "local" else None
    return Rows() if module in _COLUMN_PARALLEL else None


def stored_name(model: ModelSpec, layout: Layout, name: str) -> str:
    """Put a norm where the layout's layer spec saves it. `name` has its layer's global number."""
    if (found := re.match(r"decoder\.layers\.(\d+)\.", name)) is None:
        return name
    fused = []
    if layout.names == "te":
        fused = [_QUERY, _KEY_VALUE] if latent_of(model) else [_INPUT]
        fused += [] if has_experts(model, int(found[1])) else [_BEFORE_MLP]
    elif layout.format == "torch_dist" and not latent_of(model):
        fused = [_INPUT, _BEFORE_MLP]
    for norm in fused:
        name = name.replace(norm, _FUSED_NORMS[norm])
    return name


def local_name(name: str) -> str:
    """Whichever layer spec saved it."""
    for norm, fused in _FUSED_NORMS.items():
        name = name.replace(fused, norm)
    grouped = _GROUPED_EXPERT.fullmatch(name)
    return grouped.expand(r"\1local_experts.\3.\2") if grouped else name


def extra_states(layout: Layout, stored_names: Iterable[str]) -> list[str]:
    """The `_extra_state` entries that these tensors' modules look for. None is a valid value."""
    stateful = r"linear_\w+" if layout.names == "local" else r"linear_\w+|\w+_layernorm"
    weight = re.compile(rf"(.*\.(?:{stateful})\.)weight\d*")
    return list({f"{m[1]}_extra_state": 0 for m in map(weight.fullmatch, stored_names) if m})


def padded(model: ModelSpec, layout: Layout, whole: Mapping[str, LazyTensor]) -> Whole:
    """Existing padding stays, as far as there is room: training has given it values."""
    tensors, wanted = dict(whole), layout.padded_vocabulary(model)
    for name in sorted(tensors.keys() & {embedding_name(model), head_name(model)}):
        rows = min(tensors[name].shape[0], wanted)
        tensors[name] = tensors[name].narrow(0, 0, rows)
        tensors = ResizeVocabulary(name, rows, wanted).apply(tensors)
    return tensors


def unpadded(model: ModelSpec, stored: Mapping[str, LazyTensor]) -> Whole:
    """Also drops the last stage's copy of a tied embedding."""
    tensors, pair = dict(stored), (embedding_name(model), head_name(model))
    for name in pair:
        if name in tensors and tensors[name].shape[:1] > (model.vocab_size,):
            tensors[name] = tensors[name].narrow(0, 0, model.vocab_size)
    try:
        return Tie(*pair).revert(tensors) if model.tied else tensors
    except SnugfitError as error:
        raise SnugfitError(f"{error} Is tie_word_embeddings right in the config?") from None
