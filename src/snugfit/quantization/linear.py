"""The packed layer that takes the place of a linear one in a user's module."""

from typing import Any

import torch
from torch import Tensor

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.formats.grouped import Grouped, blank
from snugfit.formats.scheme import Scheme
from snugfit.model.swapped import SwappedLinear
from snugfit.ops.specs import Precision, Projection

_VERSION = "1"


class QuantizedLinear(SwappedLinear):
    """Its `state_dict` names the scheme, since several have codes and scales of the same shapes."""

    format: Tensor  # the bytes of "VERSION SCHEME"
    like: Tensor  # empty; it has the type that the weight would have, through any cast
    precision: Precision

    def __init__(self, old: Any, weight: Grouped, precision: Precision) -> None:
        super().__init__("", weight, old.bias, False, precision)
        self.register_buffer("like", old.weight.new_empty(0), persistent=False)
        self.register_buffer("format", self._named(weight.scheme))
        self.train(old.training)
        # Hooks are part of what a layer computes.
        vars(self).update({k: v for k, v in vars(old).items() if k.startswith("_forward_")})

    @property
    def weight(self) -> Tensor:
        return self.linear.merged_weight().to(self.like.dtype)

    def forward(self, input: Tensor) -> Tensor:  # as nn.Linear names it
        rows = input.reshape(input.shape[:-1].numel(), self.in_features).contiguous()
        weight, bias, lora = self.linear.projection()
        # The kernels take these in fp32, whatever the module has been cast to.
        lora = lora and lora._replace(a=lora.a.float(), b=lora.b.float())
        layer = Projection(weight, None if bias is None else bias.float(), lora)
        y = ops.project(rows.float() if rows.itemsize > 4 else rows, [layer], self.precision)
        return y.to(input.dtype).view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        lora = "" if self.linear.lora_A is None else f", LoRA of rank {len(self.linear.lora_A)}"
        return f"{self.in_features} -> {self.out_features}, {self.linear.scheme}{lora}"

    def _load_from_state_dict(self, state: Any, prefix: str, *rest: Any) -> None:
        if (stored := state.get(f"{prefix}format")) is not None:
            scheme = self._read(stored, prefix.removesuffix("."))
            self.format = self._named(scheme)
            if scheme != self.linear.scheme:
                self.linear.hold(blank(self.linear.shape, scheme), self.like.device)
        super()._load_from_state_dict(state, prefix, *rest)

    def _named(self, scheme: Scheme) -> Tensor:
        text = f"{_VERSION} {scheme}".encode()
        return torch.tensor(list(text), dtype=torch.uint8, device=self.like.device)

    def _read(self, stored: Tensor, name: str) -> Scheme:
        try:
            version, text = bytes(stored.tolist()).decode().split()
            if version == _VERSION and (scheme := Scheme.parse(text)).fits(self.linear.shape):
                return scheme
        except (ValueError, TypeError):
            pass
        raise SnugfitError(f"The saved {name} is damaged, of another shape, or of a newer Snugfit.")
