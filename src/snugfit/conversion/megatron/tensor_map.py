"""A model's Hugging Face tensors, and the operators that turn them into Megatron's."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import torch

from snugfit.checkpoints.streaming.lazy import LazyTensor, same_bits
from snugfit.conversion.megatron.keys import text_prefix
from snugfit.conversion.megatron.model import experts_of, has_all_biases, towers_of
from snugfit.families.megatron import DECODER_LAYER, Names, under
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Experts, Shapes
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
    Tie,
    Transpose,
)
from snugfit.operators.base import Value
from snugfit.operators.patterns import matches

Tensors = dict[str, LazyTensor]

_HEAD_TOO, _HEAD_ONLY = "head_too", "head_only"  # the spellings of a tied model


class TensorMap:
    """A *spelling* is another way to store the same model. `shapes` has the usual one."""

    def __init__(self, model: ModelSpec) -> None:
        self.model = model
        self.form = form = model.family.megatron_form(model)
        self.embedding, self.head = form.prefix + form.embedding, f"{form.prefix}lm_head.weight"
        self.shapes: Shapes = {}
        operators: list[Operator] = []
        for tower in reversed(towers_of(model).values()):
            self.shapes |= tower.shapes
            operators += self._operators(tower.names, tower.num_heads, tower.num_heads)
        self.shapes |= under(form.prefix, form.shapes())
        names = {
            text_prefix(model) + target: [form.prefix + source for source in sources]
            for target, sources in form.names().items()
        }
        attention = model.attentions[0]
        operators += self._operators(names, attention.num_heads, attention.num_kv_heads)
        self.to_megatron = Chain(*operators, *_zero_biases(model))

        # Each with a pattern that only its names match, and the way to the usual spelling.
        self._spellings = {
            spelling: (list(renames)[-1], Chain(*map(Rename, renames, renames.values())))
            for spelling, renames in form.spellings.items()
        }
        if experts := experts_of(model):
            layer = form.prefix + "model.layers.{layer}."
            self._spellings["stacked_experts"] = _stacked_experts(experts, layer)

    def megatron_shapes(self) -> Shapes:
        empty = {name: LazyTensor(shape, torch.float32) for name, shape in self.shapes.items()}
        return {name: each.shape for name, each in self.to_megatron.apply(empty).items()}

    def usual_spelling(self, stored: Tensors) -> tuple[Tensors, list[str]]:
        """The tensors under their usual names, and the spellings that they were stored in."""
        spellings = [
            spelling
            for spelling, (sign, _) in self._spellings.items()
            if any(matches(name, [sign]) for name in stored)
        ]
        tensors = self._from_spellings(spellings).apply(stored)
        if self.model.tied and self.head in tensors:
            if self.embedding not in tensors:
                spellings.append(_HEAD_ONLY)
                tensors[self.embedding] = tensors.pop(self.head)
            elif same_bits(tensors[self.head], tensors[self.embedding]):
                spellings.append(_HEAD_TOO)
                del tensors[self.head]
        return tensors, spellings

    def original_spelling(self, tensors: Tensors, spellings: Collection[str]) -> Tensors:
        if self.head not in tensors and _HEAD_TOO in spellings:
            tensors = Tie(self.embedding, self.head).apply(tensors)
        if self.head not in tensors and _HEAD_ONLY in spellings:
            tensors = Rename(self.embedding, self.head).apply(tensors)
        return self._from_spellings(spellings).revert(tensors)

    def set_aside(self, tensors: Tensors) -> tuple[Tensors, Tensors]:
        """The tensors that Megatron has a place for, and the others."""
        patterns = [*self.form.derived, *self.form.unconverted()]
        aside = {name: tensor for name, tensor in tensors.items() if matches(name, patterns)}
        return {name: tensor for name, tensor in tensors.items() if name not in aside}, aside

    def _from_spellings(self, spellings: Collection[str]) -> Chain:
        return Chain(*(way for name, (_, way) in self._spellings.items() if name in spellings))

    def _operators(self, names: Names, heads: int, kv_heads: int) -> Iterator[Operator]:
        for target, sources in names.items():
            if self.form.transposed and ".linear_" in target:
                yield from (Transpose(source.replace("*", "weight")) for source in sources)
            is_qkv = target.endswith("linear_qkv.*")
            match sources:
                case [query, key, value]:
                    key_bias, value_bias = key.replace("*", "bias"), value.replace("*", "bias")
                    if self._shape(value_bias) and not self._shape(key_bias):
                        yield _ZeroKeyBias(key_bias, like=value_bias)
                    yield MergeQKV(query, key, value, target, heads=heads, groups=kv_heads)
                case [_, _] if is_qkv:  # the first projections of latent attention
                    rows = [self._shape(source.replace("*", "weight"))[0] for source in sources]
                    yield Concatenate(sources, target, rows)
                case [gate, up]:
                    yield MergeGateUp(gate, up, target)
                case [source]:
                    yield Rename(source, target)
                    if is_qkv:
                        yield InterleaveQKV(target, heads=heads, groups=kv_heads)

    def _shape(self, name: str) -> tuple[int, ...]:
        """In the first layer. Empty if there is no such tensor."""
        return self.shapes.get(name.format(layer=0), ())


class _ZeroKeyBias(AddZeros):
    """A key's bias adds the same to all of a query's scores, which softmax ignores where no RoPE
    follows. So whatever training leaves in it can be dropped."""

    def revert(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        return {name: each for name, each in tensors.items() if not matches(name, [self.name])}


@dataclass(frozen=True)
class _Reversed(Operator):
    operator: Operator

    def apply(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        return self.operator.revert(tensors)

    def revert(self, tensors: Mapping[str, Value]) -> dict[str, Value]:
        return self.operator.apply(tensors)


def _stacked_experts(experts: Experts, layer: str) -> tuple[str, Chain]:
    """The spelling in which Transformers 5 holds experts in memory."""
    gate, up, down = (f"{layer}{linear.name}.weight" for linear in experts.expert.linears)
    stacks = f"{layer}mlp.experts."
    gate_up = stacks + "{expert}.gate_up"
    return f"{stacks}gate_up_proj", Chain(
        Rename(f"{layer}mlp.gate.*", f"{layer}{experts.router.name}.*"),
        SplitExperts(f"{stacks}down_proj", down),
        SplitExperts(f"{stacks}gate_up_proj", gate_up),
        _Reversed(MergeGateUp(gate, up, gate_up)),
    )


def _zero_biases(model: ModelSpec) -> list[Operator]:
    """For a model with biases only in its attention, or only in its MLP."""
    if not has_all_biases(model):
        return []
    attention, mlp = model.layers[0]
    lacking = []
    if not attention.linears[-1].bias:
        lacking += ["self_attention.linear_qkv", "self_attention.linear_proj"]
    if not mlp.linears[-1].bias:
        lacking += ["mlp.linear_fc1", "mlp.linear_fc2"]
    layer = text_prefix(model) + DECODER_LAYER
    return [AddZeros(f"{layer}{name}.bias", like=f"{layer}{name}.weight") for name in lacking]
