"""The adapter for any model that Transformers runs.

A layer is cut between attention and MLP where its family is known to be a plain sequence of the
two. Any other stays whole, as a block of the kind `layer`.
"""

import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.blocks.adapter import Adapter, Block, Setting, Values
from snugfit.blocks.decoder import adapt, named_modules, shard_heads
from snugfit.blocks.decoder import batch as packed_batch
from snugfit.errors import SnugfitError
from snugfit.families import find_family
from snugfit.families.others import Unknown
from snugfit.model import fallback
from snugfit.model.base import LanguageModel
from snugfit.model.fallback import TransformersModel
from snugfit.model.swapped import SwappedExperts, SwappedLinear, are_plain_experts
from snugfit.ops.specs import ACTIVATION_DTYPES

# The norm before attention, attention, the norm before the MLP, and the MLP.
_LLAMA_MODULES = ("input_layernorm", "self_attn", "post_attention_layernorm", "mlp")
_GPT2_MODULES = ("ln_1", "attn", "ln_2", "mlp")
_FINAL_NORMS = ("norm", "ln_f", "norm_f", "final_layernorm", "final_layer_norm")
_CUT = ("vocab_size", "intermediate_size", "moe_intermediate_size")


class _Unloaded(TransformersModel):
    """Its weights come later, a block at a time."""

    def __init__(self, inner: Any, folder: Path, setting: Setting) -> None:
        LanguageModel.__init__(self)
        self.inner, self.info = inner.eval(), fallback.read_model_info(folder)
        self.precision, self.autocasts = setting.precision, setting.method == "full"
        self.logit_scale = 1.0


class _LastLayerReached(Exception):
    pass


def build(folder: Path, setting: Setting) -> TransformersModel:
    inner = fallback.read_skeleton(folder)
    if setting.tp > 1:
        inner = _shard(inner, setting.tp)
    for module in inner.modules():
        if buffers := dict(module.named_buffers(recurse=False)):
            for name, buffer in buffers.items():
                setattr(module, name, torch.zeros_like(buffer, device=setting.device))
            inner._init_weights(module)  # which is also where RoPE's inv_freq and masks are made
    model = _Unloaded(inner, folder, setting)
    dtype = torch.float32 if setting.method == "full" else model.info.stored_dtype
    for parameter in model.parameters():
        parameter.data = parameter.data.to(dtype)
    return model


def _halves(inner: Any) -> tuple[str, ...] | None:
    """The names of a layer's four modules, or None if it cannot be cut in two."""
    family, layers = find_family(inner.config.to_dict()), fallback.decoder_layers(inner)
    if not layers or (issubclass(family, Unknown) and not family.sequential):
        return None
    children = {name for name, _ in layers[0].named_children()}
    return next((each for each in (_LLAMA_MODULES, _GPT2_MODULES) if set(each) == children), None)


def _shard(whole: Any, tp: int) -> Any:
    config = whole.config
    if _halves(whole) != _LLAMA_MODULES or config.get_text_config() is not config:
        raise SnugfitError(
            f"A tensor-parallel shard of {config.model_type} cannot be built; profile with --tp 1, "
            "and `plan` will scale the figures."
        )
    heads = config.num_attention_heads
    query, key_value = shard_heads(heads, config.num_key_value_heads, tp)
    sizes = {key: getattr(config, key, None) for key in (*_CUT, "shared_expert_intermediate_size")}
    changes = {key: -(-size // tp) for key, size in sizes.items() if size}
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    vars(config).update(changes, num_attention_heads=query, num_key_value_heads=key_value)
    config.head_dim, config.pad_token_id = size, None
    with torch.device("meta"):
        return type(whole)(config)


def blocks(model: TransformersModel) -> list[Block]:
    inner, layers = model.inner, fallback.decoder_layers(model.inner)
    if not layers:
        raise SnugfitError(
            f"The layers of {model.info.architecture} cannot be told apart; give an --adapter."
        )
    paths = {module: name for name, module in model.named_modules()}
    parent = paths[layers[0]].rsplit(".", 2)[0]
    beside = dict(model.get_submodule(parent).named_children())
    norms = [f"{parent}.{name}" for name in _FINAL_NORMS if name in beside][:1]
    if "project_out" in beside:  # OPT-350M's head is narrower
        norms.append(f"{parent}.project_out")
    head = paths[inner.get_output_embeddings()]
    later = *norms, head, paths[layers[0]].rpartition(".")[0]
    early = tuple(f"{parent}.{name}" for name in beside if f"{parent}.{name}" not in later)

    outputs = ("hidden", "arguments")
    found = [Block("embedding", "embedding", "", {"ids": "batch.ids"}, outputs, early, call=_embed)]

    def add(name: str, kind: Any, weights: Any, call: Any, index: int | None, **more: str) -> None:
        inputs = {"hidden": f"{found[-1].name}.hidden", **more}
        call = partial(_lowered, call)
        found.append(Block(name, kind, "", inputs, ("hidden",), tuple(weights), index, call))

    names = _halves(inner)
    for index, layer in enumerate(layers):
        path, rest = paths[layer], {"arguments": "embedding.arguments"}
        if not names:
            add(f"layer.{index}", "layer", [path], partial(_layer, path, index), index, **rest)
            continue
        first, second = ([f"{path}.{name}" for name in half] for half in (names[:2], names[2:]))
        add(f"attention.{index}", "attention", first, partial(_attend, first, index), index, **rest)
        kind = "experts" if hasattr(getattr(layer, names[3]), "experts") else "mlp"
        add(f"{kind}.{index}", kind, second, partial(_feed_forward, second), index)
    add("norm", "norm", norms, partial(_through, norms), None)
    inputs = {"hidden": "norm.hidden", "rows": "batch.loss_rows", "targets": "batch.targets"}
    return [*found, Block("head", "head", "", inputs, ("loss",), (head,), call=_loss)]


def batch(model: Any, ids: Tensor, targets: Tensor) -> Values:
    return packed_batch(model, ids, targets) | {"ids": ids}


def prepare(model: TransformersModel, block: Block, setting: Setting) -> None:
    """As `TransformersModel` and `add_lora` would."""
    if setting.method == "full":
        for parameter in block.parameters(model).values():
            parameter.requires_grad_()
        return
    bits, linears = setting.bits, {}
    for path, old in named_modules(model, block.weights):
        name = path.removeprefix("inner.")
        if name in model.info.linears:
            weight: Any = old.weight if isinstance(old, nn.Linear) else old.weight.T.contiguous()  # type: ignore[operator]
            new = SwappedLinear(name, weight, old.bias, bits, lambda: model.precision)  # type: ignore[arg-type]
            model.set_submodule(path, new)
            linears[name] = new.linear
        elif are_plain_experts(old):
            experts = SwappedExperts(name, old, bits, lambda: model.precision, {})
            model.set_submodule(path, experts)
        elif block.kind != "head" and not isinstance(old, nn.Embedding):
            for parameter in old.parameters(recurse=False):
                parameter.data = parameter.data.float()
    adapt(linears, model.info.linears, setting)


def _embed(model: TransformersModel, ids: Tensor) -> tuple[Tensor, list[Values]]:
    """Run the model with layers that only note their arguments: masks, positions and such."""
    layers, noted = fallback.decoder_layers(model.inner), []

    def note(layer: nn.Module, /, *arguments: Any, **keywords: Any) -> Tensor:
        names = list(inspect.signature(type(layer).forward).parameters)[1:]
        named = dict(zip(names, arguments, strict=False)) | keywords
        noted.append((named.pop(names[0]), named))
        if len(noted) == len(layers):
            raise _LastLayerReached
        return noted[0][0]

    forwards = [layer.forward for layer in layers]
    embedding = model.inner.get_input_embeddings()
    try:
        for layer in layers:
            layer.forward = partial(note, layer)
        with (
            suppress(_LastLayerReached),
            embedding.register_forward_hook(lambda _module, _inputs, output: output.float()),
        ):
            model.inner(input_ids=ids, use_cache=False)
    finally:
        for layer, forward in zip(layers, forwards, strict=True):
            layer.forward = forward
    return noted[0][0], [named for _, named in noted]


def _lowered(call: Callable[..., Tensor], model: TransformersModel, **inputs: Any) -> Tensor:
    lowers, device = model.autocasts and model.precision != "fp32", inputs["hidden"].device
    with torch.autocast(device.type, ACTIVATION_DTYPES[model.precision], enabled=lowers):
        return call(model, **inputs)


def _layer(path: str, index: int, model: nn.Module, hidden: Tensor, arguments: Any) -> Tensor:
    return _first(model.get_submodule(path)(hidden, **arguments[index]))


def _attend(paths: Any, index: int, model: nn.Module, hidden: Tensor, arguments: Any) -> Tensor:
    norm, attention = map(model.get_submodule, paths)
    return hidden + _first(attention(hidden_states=norm(hidden), **arguments[index]))


def _feed_forward(paths: list[str], model: nn.Module, hidden: Tensor) -> Tensor:
    return hidden + _through(paths, model, hidden)


def _through(paths: list[str], model: nn.Module, hidden: Tensor) -> Tensor:
    for path in paths:
        hidden = model.get_submodule(path)(hidden)
    return hidden


def _loss(model: TransformersModel, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    chosen = hidden.flatten(0, 1).float().index_select(0, rows) * model.logit_scale
    return model.head_losses(chosen, targets).mean()


def _first(result: Any) -> Tensor:
    return result[0] if isinstance(result, tuple) else result


ADAPTER = Adapter(build, blocks, batch, prepare)
