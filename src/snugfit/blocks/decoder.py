"""The adapter for Snugfit's own decoder."""

import dataclasses
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.blocks.adapter import Adapter, Block, Setting, Values
from snugfit.errors import SnugfitError
from snugfit.model.decoder import Decoder
from snugfit.model.layers import Linear, RmsNorm
from snugfit.model.loading import decoder_config
from snugfit.model.lora import choose_targets
from snugfit.ops.specs import Span


def build(folder: Path, setting: Setting) -> Decoder:
    config, tp = decoder_config(folder), setting.tp
    assert config
    attention = []
    for heads, rope in config.attention:
        query, key_value = shard_heads(heads.query, heads.key_value, tp)
        attention.append((heads._replace(query=query, key_value=key_value), rope))
    shard = dataclasses.replace(
        config,
        attention=tuple(attention),
        mlp_width=-(-config.mlp_width // tp),
        vocabulary=-(-config.vocabulary // tp),
    )
    model = Decoder(shard)
    model.precision = setting.precision
    return model.to(torch.float32 if setting.method == "full" else config.stored_dtype)


def shard_heads(query: int, key_value: int, tp: int) -> tuple[int, int]:
    """With more ranks than key/value heads, several ranks hold a copy of one."""
    if query % tp or (key_value % tp and tp % key_value):
        raise SnugfitError(
            f"--tp {tp} does not divide the {query} heads and their {key_value} key/value heads."
        )
    return query // tp, max(key_value // tp, 1)


def blocks(model: Decoder) -> list[Block]:
    table, spans = "model.embed_tokens", {"spans": "batch.spans"}
    inputs = {"ids": "batch.ids", **spans}
    found = [Block("embedding", "embedding", "embed", inputs, ("hidden", "rotations"), (table,))]
    for index, layer in enumerate(model.model.blocks):
        # In Llama, the norm that is named "post attention" is the one before the MLP.
        names = [name for name, _ in layer.named_children()]
        early = ["self_attn", "input_layernorm", *["post_attention_layernorm"] * layer.family.gemma]
        first = tuple(f"model.layers.{index}.{name}" for name in early)
        second = tuple(f"model.layers.{index}.{name}" for name in names if name not in early)
        inputs = {"x": f"{found[-1].name}.hidden", "rotations": "embedding.rotations", **spans}
        call = partial(_attend, index)
        name = f"attention.{index}"
        found.append(Block(name, "attention", "", inputs, ("hidden",), first, index, call))
        inputs, call = {"x": f"{name}.hidden"}, partial(_feed_forward, index)
        found.append(Block(f"mlp.{index}", "mlp", "", inputs, ("hidden",), second, index, call))
    inputs = {"x": f"{found[-1].name}.hidden"}
    norm = Block("norm", "norm", "model.norm", inputs, ("hidden",), ("model.norm",), call=_norm)
    inputs = {"hidden": "norm.hidden", "rows": "batch.loss_rows", "targets": "batch.targets"}
    weights = ("lm_head" if model.lm_head else table,)
    return [*found, norm, Block("head", "head", "", inputs, ("loss",), weights, call=_loss)]


def batch(_model: Any, ids: Tensor, targets: Tensor) -> Values:
    rows = (targets.flatten() >= 0).nonzero()[:, 0]
    spans = (Span(ids.shape[1]),) * len(ids)
    return {
        "ids": ids.flatten(),
        "spans": spans,
        "loss_rows": rows,
        "targets": targets.flatten()[rows],
    }


def prepare(model: Decoder, block: Block, setting: Setting) -> None:
    """As `load_model` and `add_lora` would."""
    for parameter in block.parameters(model).values():
        if parameter.ndim == 1:
            parameter.data = parameter.data.float()
        parameter.requires_grad_(setting.method == "full")
    owned = dict(named_modules(model, block.weights))
    linears = {name: module for name, module in owned.items() if isinstance(module, Linear)}
    if setting.bits < 16:
        for name, linear in linears.items():
            assert linear.weight is not None
            linear.quantize(linear.weight, setting.bits, name)
    adapt(linears, model.info.linears, setting)


def adapt(linears: dict[str, Linear], every: Iterable[str], setting: Setting) -> None:
    """Give random adapters to those of `linears` that are targets among `every` linear layer."""
    if lora := setting.lora:
        for name in linears.keys() & choose_targets(list(every), lora.targets):
            outputs, inputs = linears[name].shape
            shapes = (lora.rank, inputs), (outputs, lora.rank)
            a, b = (0.02 * torch.randn(shape, device=setting.device) for shape in shapes)
            linears[name].adapt(a, b, lora.scale, lora.dropout)


def named_modules(model: nn.Module, paths: Iterable[str]) -> list[tuple[str, nn.Module]]:
    return [pair for path in paths for pair in model.get_submodule(path).named_modules(prefix=path)]


def _attend(index: int, model: Decoder, x: Tensor, rotations: Any, spans: Sequence[Span]) -> Tensor:
    layer = model.model.blocks[index]
    return layer.layer(model.precision).attend(x, rotations[layer.rope], spans)


def _feed_forward(index: int, model: Decoder, x: Tensor) -> Tensor:
    return model.model.blocks[index].layer(model.precision).feed_forward(x)


def _norm(norm: RmsNorm, x: Tensor) -> Tensor:
    return ops.rms_norm(x, norm.norm())


def _loss(model: Decoder, hidden: Tensor, rows: Tensor, targets: Tensor) -> Tensor:
    return model.head_losses(hidden.index_select(0, rows), targets).mean()


ADAPTER = Adapter(build, blocks, batch, prepare)
