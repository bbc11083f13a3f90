"""Language models: Llama and its many relatives, and GPT-2."""

from snugfit.conversion.megatron.architecture import Architecture
from snugfit.conversion.megatron.keys import text_prefix
from snugfit.conversion.megatron.tensors.family import (
    Family,
    Reversed,
    Shapes,
    Spelling,
    module,
    repeated,
    under,
)
from snugfit.operators import (
    AddZeros,
    Chain,
    Concatenate,
    InterleaveQKV,
    MergeGateUp,
    MergeQKV,
    Operator,
    Rename,
    SplitExperts,
    Transpose,
)

_GATED = ("gate_proj", "up_proj", "down_proj")


def renames(old: str, new: str, **modules: str) -> list[Operator]:
    """Each keyword is a module under `old`, and its value the same module under `new`."""
    return [Rename(f"{old}{key}.*", f"{new}{value}.*") for key, value in modules.items()]


def gated_mlp(old: str, new: str, names: tuple[str, str, str] = _GATED) -> list[Operator]:
    gate, up, down = (f"{old}{name}.*" for name in names)
    return [MergeGateUp(gate, up, f"{new}linear_fc1.*"), Rename(down, f"{new}linear_fc2.*")]


def gated_shapes(
    width: int, inner: int, bias: bool = False, names: tuple[str, str, str] = _GATED
) -> Shapes:
    sizes = (inner, width), (inner, width), (width, inner)
    return {
        name: shape
        for each, size in zip(names, sizes, strict=True)
        for name, shape in module(each, *size, bias=bias).items()
    }


def decoder(model: Architecture, root: str = "") -> Family:
    """`root` is where the language model lies in a larger one."""
    text, body = text_prefix(model), f"{root}model."
    old, new = body + "layers.{layer}.", text + "decoder.layers.{layer}."
    norms = {"input_layernorm": "input_layernorm", "post_attention_layernorm": "pre_mlp_layernorm"}
    operators = [
        *renames(body, text, embed_tokens="embedding.word_embeddings"),
        *renames(body, text, norm="decoder.final_layernorm"),
        *renames(root, text, lm_head="output_layer"),
        *renames(old, new, **norms),
        *_attention(model, f"{old}self_attn.", f"{new}self_attention."),
        *gated_mlp(f"{old}mlp.", f"{new}mlp."),
        *(_experts(model, old, f"{new}mlp.") if model.experts else []),
        *_zero_biases(model, new),
    ]
    shapes = module(f"{body}embed_tokens", model.vocabulary, model.width)
    for layer in range(model.layers):
        inner = under("self_attn.", _attention_shapes(model)) | _mlp_shapes(model, layer)
        inner |= {f"{norm}.weight": (model.width,) for norm in norms}
        shapes |= under(f"{body}layers.{layer}.", inner)
    shapes |= module(f"{body}norm", model.width)
    shapes |= {} if model.tied else module(f"{root}lm_head", model.vocabulary, model.width)
    predictors = 0  # DeepSeek-V3 appends layers that predict further tokens
    if model.family == "deepseek_v3":
        predictors = max(1, model.config.count("num_nextn_predict_layers", 0, most=64))
    return Family(
        shapes,
        operators,
        embedding=f"{body}embed_tokens.weight",
        head=f"{root}lm_head.weight",
        spellings={"stacked_experts": _stacked_experts(model, old)} if model.experts else {},
        unconverted=tuple(f"{body}layers.{model.layers + n}.*" for n in range(predictors)),
    )


def _attention(model: Architecture, old: str, new: str) -> list[Operator]:
    output = renames(old, new, o_proj="linear_proj")
    if not (latent := model.latent):
        query, key, value = (f"{old}{each}_proj.*" for each in "qkv")
        counts = {"heads": model.heads, "groups": model.groups}
        return [
            MergeQKV(query, key, value, f"{new}linear_qkv.*", interleaved=True, **counts),
            *renames(old, new, q_norm="q_layernorm", k_norm="k_layernorm"),
            *output,
        ]
    if model.towers:  # MindSpeed-MM has its own latent attention
        parts = ["q_a_proj" if latent.query_rank else "q_proj", "kv_a_proj_with_mqa"]
        rows = [_attention_shapes(model)[f"{part}.weight"][0] for part in parts]
        return [
            Concatenate([f"{old}{part}.*" for part in parts], f"{new}linear_qkv.*", rows),
            *renames(old, new, q_a_layernorm="q_layernorm", q_b_proj="linear_qb"),
            *renames(old, new, kv_a_layernorm="k_layernorm", kv_b_proj="linear_kvb"),
            *output,
        ]
    return output + renames(
        old,
        new,
        q_proj="linear_q_proj",
        q_a_proj="linear_q_down_proj",
        q_a_layernorm="q_layernorm",
        q_b_proj="linear_q_up_proj",
        kv_a_proj_with_mqa="linear_kv_down_proj",
        kv_a_layernorm="kv_layernorm",
        kv_b_proj="linear_kv_up_proj",
    )


def _attention_shapes(model: Architecture) -> Shapes:
    width, heads, size = model.width, model.heads, model.head_size
    shapes = module("o_proj", width, heads * size, bias=model.output_bias)
    if not (latent := model.latent):
        for name, count in {"q": heads, "k": model.groups, "v": model.groups}.items():
            shapes |= module(f"{name}_proj", count * size, width, bias=model.qkv_bias)
        return shapes | (module("q_norm", size) | module("k_norm", size) if model.qk_norm else {})
    queries = heads * (latent.plain + latent.rotary)
    if rank := latent.query_rank:
        shapes |= module("q_a_proj", rank, width) | module("q_a_layernorm", rank)
        shapes |= module("q_b_proj", queries, rank)
    else:
        shapes |= module("q_proj", queries, width)
    shapes |= module("kv_a_proj_with_mqa", latent.rank + latent.rotary, width)
    shapes |= module("kv_a_layernorm", latent.rank)
    return shapes | module("kv_b_proj", heads * (latent.plain + latent.value), latent.rank)


def _expert_names(model: Architecture) -> tuple[str, tuple[str, str, str]]:
    return (
        ("block_sparse_moe.", ("w1", "w3", "w2")) if model.family == "mixtral" else ("mlp.", _GATED)
    )


def _experts(model: Architecture, layer: str, new: str) -> list[Operator]:
    block, names = _expert_names(model)
    old = layer + block
    return [
        Rename(f"{old}gate.weight", f"{new}router.weight"),
        Rename(f"{old}gate.e_score_correction_bias", f"{new}router.expert_bias"),
        *gated_mlp(old + "experts.{expert}.", new + "experts.local_experts.{expert}.", names),
        *gated_mlp(f"{old}shared_experts.", f"{new}shared_experts."),
    ]


def _mlp_shapes(model: Architecture, layer: int) -> Shapes:
    if not (model.experts and model.has_experts(layer)):
        return under("mlp.", gated_shapes(model.width, model.mlp_width, model.mlp_bias))
    experts, (block, names) = model.experts, _expert_names(model)
    shapes = module("gate", experts.count, model.width)
    shapes |= {"gate.e_score_correction_bias": (experts.count,)} if experts.router_bias else {}
    each = gated_shapes(model.width, experts.width, names=names)
    shapes |= repeated("experts.", experts.count, each)
    if experts.shared_width:
        shapes |= under("shared_experts.", gated_shapes(model.width, experts.shared_width))
    return under(block, shapes)


def _stacked_experts(model: Architecture, layer: str) -> Spelling:
    """As Transformers 5 holds them in memory."""
    block, names = _expert_names(model)
    stacks, each = f"{layer}mlp.experts.", layer + block + "experts.{expert}."
    gate, up, down = (f"{each}{name}.weight" for name in names)
    operators = Chain(
        Rename(f"{layer}mlp.gate.*", f"{layer}{block}gate.*"),
        SplitExperts(f"{stacks}down_proj", down),
        SplitExperts(f"{stacks}gate_up_proj", f"{each}gate_up"),
        Reversed(MergeGateUp(gate, up, f"{each}gate_up")),
    )
    return Spelling(f"{stacks}gate_up_proj", operators)


def _zero_biases(model: Architecture, layer: str) -> list[Operator]:
    lacking = (
        [] if model.output_bias else ["self_attention.linear_qkv", "self_attention.linear_proj"]
    )
    lacking += [] if model.mlp_bias else ["mlp.linear_fc1", "mlp.linear_fc2"]
    zeros = (AddZeros(f"{layer}{name}.bias", like=f"{layer}{name}.weight") for name in lacking)
    return list(zeros) if model.all_biases else []


def gpt2(model: Architecture) -> Family:
    root, width, inner = "transformer.", model.width, model.mlp_width
    old, new = root + "h.{layer}.", "decoder.layers.{layer}."
    # These are `Conv1D` layers, whose weights are [inputs, outputs].
    linears = {
        "attn.c_attn": ("self_attention.linear_qkv", width, 3 * width),
        "attn.c_proj": ("self_attention.linear_proj", width, width),
        "mlp.c_fc": ("mlp.linear_fc1", width, inner),
        "mlp.c_proj": ("mlp.linear_fc2", inner, width),
    }
    operators = [
        *(Transpose(f"{old}{name}.weight") for name in linears),
        InterleaveQKV(f"{old}attn.c_attn.*", heads=model.heads, groups=model.heads),
        *renames(old, new, **{name: target for name, (target, *_) in linears.items()}),
        *renames(old, new, ln_1="input_layernorm", ln_2="pre_mlp_layernorm"),
        *renames(root, "embedding.", wte="word_embeddings", wpe="position_embeddings"),
        *renames(root, "decoder.", ln_f="final_layernorm"),
        *renames("", "", lm_head="output_layer"),
    ]
    layer = module("ln_1", width, bias=True) | module("ln_2", width, bias=True)
    for name, (_, inputs, outputs) in linears.items():
        layer |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
    shapes = module("wte", model.vocabulary, width) | module("wpe", model.context, width)
    shapes |= repeated("h.", model.layers, layer) | module("ln_f", width, bias=True)
    bare = renames("", root, wte="wte", wpe="wpe", h="h", ln_f="ln_f")
    return Family(
        under(root, shapes) | ({} if model.tied else module("lm_head", model.vocabulary, width)),
        operators,
        embedding=f"{root}wte.weight",
        head="lm_head.weight",
        spellings={"no_prefix": Spelling("h.*", Chain(*bare))},
        derived=(f"{old}attn.bias", f"{old}attn.masked_bias"),
    )
