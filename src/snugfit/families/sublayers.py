"""The residual sublayers that layers are made of. Each declares its tensors and what it costs.

A name is that of a module in a Hugging Face checkpoint, within its layer.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from typing import ClassVar, Literal, NamedTuple

from snugfit.families.config import Config

Shapes = dict[str, tuple[int, ...]]


class LinearSpec(NamedTuple):
    """A linear layer. These are the weights that get quantized and adapted."""

    name: str
    in_features: int
    out_features: int
    bias: bool = False

    @property
    def short_name(self) -> str:
        """As LoRA's targets name it, such as `q_proj`."""
        return self.name.rpartition(".")[2]

    def tensors(self) -> Shapes:
        return _module(self.name, (self.out_features, self.in_features), self.bias)


class NormSpec(NamedTuple):
    """RMSNorm, which scales by `offset + weight`, or with a bias LayerNorm."""

    name: str
    size: int
    eps: float
    offset: float = 0.0
    bias: bool = False

    def tensors(self) -> Shapes:
        return _module(self.name, (self.size,), self.bias)


class Matmul(NamedTuple):
    """Linear layers that share an input, and so are computed as one."""

    linears: tuple[LinearSpec, ...]
    parallel: Literal["column", "row", "replicated"]  # how tensor parallelism splits it

    @property
    def in_features(self) -> int:
        return self.linears[0].in_features

    @property
    def out_features(self) -> int:
        return sum(linear.out_features for linear in self.linears)

    @property
    def size(self) -> int:
        return self.in_features * self.out_features


@dataclass(frozen=True, eq=False)
class RopeSpec:
    parameters: Config  # in the layout of `rope_parameters`
    may_be_partial: bool = False  # the family honours `partial_rotary_factor`


@dataclass(frozen=True, kw_only=True)
class Sublayer:
    """`x + residual_scale * post_norm(f(pre_norm(x)))`, where a subclass says what `f` is."""

    kind: ClassVar[Literal["attention", "mlp", "experts"]]  # as a profile names its block

    matmuls: tuple[Matmul, ...]  # in the order in which they run
    pre_norm: NormSpec | None = None
    inner_norms: tuple[NormSpec, ...] = ()
    post_norm: NormSpec | None = None
    residual_scale: float = 1.0

    @property
    def linears(self) -> list[LinearSpec]:
        return [linear for matmul in self.matmuls for linear in matmul.linears]

    @property
    def outer_norms(self) -> list[NormSpec]:
        return [norm for norm in (self.pre_norm, self.post_norm) if norm]

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.tensors().values()))

    @cached_property
    def vector_parameters(self) -> int:
        """Those of its norms and biases."""
        return sum(shape[0] for shape in self.tensors().values() if len(shape) == 1)

    @property
    def active_weights(self) -> int:
        """The weights that one token is multiplied by, at two FLOPs each."""
        return sum(matmul.size for matmul in self.matmuls)

    def mixing_flops(self, length: int) -> float:
        """The forward FLOPs of a token besides those, in a sequence of `length` tokens."""
        return 0.0

    @property
    def saved_values(self) -> int:
        """The activations that a token must keep for the backward pass: the matmuls' outputs."""
        return sum(matmul.out_features for matmul in self.matmuls)

    def tensors(self) -> Shapes:
        return _tensors([*self.linears, *self.inner_norms, *self.outer_norms])


@dataclass(frozen=True, kw_only=True)
class Attention(Sublayer):
    """`inner_norms`, if any, are those of the queries and the keys: of a head, or of all heads."""

    kind = "attention"

    num_heads: int
    num_kv_heads: int
    head_dim: int  # of queries and keys
    v_head_dim: int
    scale: float
    window: int = 0  # 0 sees every earlier token
    softcap: float = 0.0
    rope: RopeSpec | None = field(default=None, compare=False)  # it changes no size or cost

    def mixing_flops(self, length: int) -> float:
        window = min(self.window or length, length)
        keys = window - window * (window - 1) / (2 * length)  # that the average token sees
        return 2 * self.num_heads * (self.head_dim + self.v_head_dim) * keys


@dataclass(frozen=True, kw_only=True)
class LatentAttention(Attention):
    """DeepSeek's MLA. `inner_norms` are those of the compressed queries, and keys and values."""

    q_lora_rank: int  # 0 if queries are not compressed
    kv_lora_rank: int
    rope_head_dim: int


@dataclass(frozen=True, kw_only=True)
class Mlp(Sublayer):
    kind = "mlp"

    activation: str  # as Transformers names it

    @property
    def intermediate_size(self) -> int:
        return self.matmuls[-1].in_features

    @property
    def gated(self) -> bool:
        return self.matmuls[0].out_features > self.intermediate_size


@dataclass(frozen=True, kw_only=True)
class Experts(Sublayer):
    """Each token goes through `top_k` experts, and through `matmuls`, the shared expert."""

    kind = "experts"

    router: LinearSpec
    router_bias: str | None = None  # the name of a tensor that only steers the choice
    expert: Mlp  # its names have `{expert}` for the index
    top_k: int

    @property
    def num_experts(self) -> int:
        return self.router.out_features

    @property
    def active_weights(self) -> int:
        router = self.router.in_features * self.num_experts
        return super().active_weights + router + self.top_k * self.expert.active_weights

    @property
    def saved_values(self) -> int:
        return super().saved_values + self.top_k * self.expert.saved_values

    def tensors(self) -> Shapes:
        shapes = super().tensors() | self.router.tensors()
        if self.router_bias:
            shapes[self.router_bias] = (self.num_experts,)
        for name, shape in self.expert.tensors().items():
            shapes |= {name.format(expert=index): shape for index in range(self.num_experts)}
        return shapes


def _module(name: str, shape: tuple[int, ...], bias: bool) -> Shapes:
    return {f"{name}.weight": shape} | ({f"{name}.bias": shape[:1]} if bias else {})


def _tensors(modules: Iterable[LinearSpec | NormSpec]) -> Shapes:
    return {name: shape for module in modules for name, shape in module.tensors().items()}
