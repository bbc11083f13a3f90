"""Our layers behind the interfaces of `nn.Linear` and of Transformers' experts."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.model.layers import Linear, frozen
from snugfit.ops.formats.grouped import Grouped, split_rows
from snugfit.ops.specs import Packed, Precision


def _linear(name: str, weight: Tensor | Packed, bias: Tensor | None, bits: int) -> Linear:
    linear = Linear(weight.shape[1], weight.shape[0])
    linear.bias = None if bias is None else frozen(bias.float())
    if isinstance(weight, Packed):
        linear.hold(weight)
    elif bits < 16:
        linear.quantize(weight, bits, f"{name}.weight")
    else:
        linear.weight = frozen(weight.detach())
    return linear


class SwappedLinear(nn.Module):
    def __init__(
        self,
        name: str,
        weight: Tensor | Packed,
        bias: Tensor | None,
        bits: int,
        precision: Precision | Callable[[], Precision],
    ) -> None:
        super().__init__()
        self.linear, self.precision = _linear(name, weight, bias, bits), precision
        self.out_features, self.in_features = weight.shape

    @property
    def weight(self) -> Tensor:
        """For the few models that multiply by a layer's weight instead of calling the layer."""
        return self.linear.merged_weight()

    @property
    def bias(self) -> Tensor | None:
        return self.linear.bias

    def forward(self, x: Tensor) -> Tensor:
        rows = x.reshape(-1, self.in_features).contiguous()
        precision = self.precision() if callable(self.precision) else self.precision
        y = ops.fused_linear(rows, [self.linear.weights()], precision)
        return y.to(x.dtype).view(*x.shape[:-1], self.out_features)


def are_plain_experts(module: nn.Module) -> bool:
    """Whether this is Transformers' usual stack of gated experts, with nothing added."""
    names = {name for name, _ in module.named_parameters()}
    gated = hasattr(module, "_apply_gate") and not getattr(module, "is_transposed", True)
    return gated and names == {"gate_up_proj", "down_proj"}


class SwappedExperts(nn.Module):
    """Experts hold most of a mixture's weights, as 3-D tensors that no `nn.Linear` owns."""

    def __init__(
        self,
        name: str,
        experts: Any,
        bits: int,
        precision: Callable[[], Precision],
        packed: Mapping[str, Grouped],
    ) -> None:
        super().__init__()

        def layers(part: str) -> nn.ModuleList:
            stack = getattr(experts, part)
            if whole := packed.get(f"{name}.{part}"):
                stack = split_rows(whole, stack.shape[1])
            return nn.ModuleList(_linear(name, weight, None, bits) for weight in stack)

        self.gate_up, self.down = layers("gate_up_proj"), layers("down_proj")
        del experts.gate_up_proj, experts.down_proj
        self.apply_gate, self.precision = experts._apply_gate, precision

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        def apply(linear: Any, x: Tensor) -> Tensor:
            return ops.fused_linear(x, [linear.weights()], self.precision()).to(x.dtype)

        total = torch.zeros_like(hidden_states)
        for expert in top_k_index.unique().tolist():
            rows, ranks = torch.where(top_k_index == expert)
            gated = self.apply_gate(apply(self.gate_up[expert], hidden_states[rows]))
            output = apply(self.down[expert], gated) * top_k_weights[rows, ranks, None]
            total.index_add_(0, rows, output)
        return total
