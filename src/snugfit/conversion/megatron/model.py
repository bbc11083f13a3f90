"""Which models Megatron can build, and what its code asks of their `ModelSpec`."""

from collections.abc import Mapping
from typing import Any

from snugfit.errors import SnugfitError
from snugfit.families import families, find_family, read_spec
from snugfit.families.megatron import find_sublayer
from snugfit.families.multimodal import Multimodal, Tower
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Experts, LatentAttention, Mlp


def read_megatron_spec(values: Mapping[str, Any], where: str = "config.json") -> ModelSpec:
    """`read_spec`, for a model that Megatron can build."""
    if not find_family(values).megatron:
        known = [name for name, family in families().items() if family.megatron]
        raise SnugfitError(
            f"{where}: no Megatron form is known for model_type {values.get('model_type')!r:.60}; "
            f"the families are {', '.join(known)}."
        )
    model = read_spec(values, where)
    family = model.family
    has_biases = family.optional("attention_bias") or family.optional("mlp_bias")
    if has_biases and (model.num_experts or latent_of(model)):
        raise SnugfitError(
            f"{where}: Megatron has no {family.model_type} with attention_bias or mlp_bias."
        )
    return model


def towers_of(model: ModelSpec) -> dict[str, Tower]:
    return model.family.towers if isinstance(model.family, Multimodal) else {}


def latent_of(model: ModelSpec) -> LatentAttention | None:
    return find_sublayer(model, LatentAttention)


def experts_of(model: ModelSpec) -> Experts | None:
    return find_sublayer(model, Experts)


def has_experts(model: ModelSpec, layer: int) -> bool:
    return isinstance(model.layers[layer][-1], Experts)


def mlp_size(model: ModelSpec) -> int:
    """Megatron wants one even if every layer has experts."""
    mlp = find_sublayer(model, Mlp)
    return mlp.intermediate_size if mlp else model.family.size("intermediate_size")


def shared_expert_size(experts: Experts) -> int:
    return experts.matmuls[-1].in_features if experts.matmuls else 0


def has_all_biases(model: ModelSpec) -> bool:
    """Apart from QKV, Megatron gives a bias to every linear layer or to none."""
    return any(sublayer.linears[-1].bias for sublayer in model.layers[0] if sublayer.matmuls)
