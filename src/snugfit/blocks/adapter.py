"""What an adapter declares, and how its blocks run."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from operator import attrgetter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from snugfit.checkpoints.adapter import LoraSettings
from snugfit.checkpoints.profile import Kind
from snugfit.errors import SnugfitError
from snugfit.ops.specs import ACTIVATION_DTYPES, Precision
from snugfit.options.method import BASE_BITS, Method

Values = dict[str, Any]


@dataclass(frozen=True)
class Block:
    name: str
    kind: Kind
    module: str  # the path from the model to a module or to one of its methods; "" is the model
    inputs: Mapping[str, str]  # each argument's source: `batch.NAME` or `BLOCK.OUTPUT`
    outputs: tuple[str, ...]  # names for what the call returns, in order
    weights: tuple[str, ...]  # paths of the modules or parameters that it computes with
    layer: int | None = None
    # What the model does around the module, such as a residual sum: `call(module, **inputs)`.
    call: Callable[..., Any] | None = None

    def __call__(self, model: nn.Module, inputs: Mapping[str, Any]) -> Values:
        target: Any = attrgetter(self.module)(model) if self.module else model
        result = self.call(target, **inputs) if self.call else target(**inputs)
        results = result if isinstance(result, tuple) else (result,)
        if len(results) < len(self.outputs):
            raise SnugfitError(f"The block {self.name} returns fewer values than it names.")
        return dict(zip(self.outputs, results, strict=False))

    def take(self, values: Mapping[str, Any]) -> Values:
        """Its inputs, from what the batch and earlier blocks gave."""
        for source in self.inputs.values():
            if source not in values:
                raise SnugfitError(f"The block {self.name} reads {source}, which nothing gave.")
        return {argument: values[source] for argument, source in self.inputs.items()}

    def give(self, outputs: Mapping[str, Any]) -> Values:
        return {f"{self.name}.{name}": value for name, value in outputs.items()}

    def parameters(self, model: nn.Module) -> dict[str, nn.Parameter]:
        found: dict[str, nn.Parameter] = {}
        for path in self.weights:
            held = attrgetter(path)(model)
            found |= held.named_parameters(path) if isinstance(held, nn.Module) else {path: held}
        return found


@dataclass(frozen=True)
class Setting:
    """How a model is to be built for measuring."""

    method: Method
    precision: Precision
    lora: LoraSettings | None
    tp: int  # build one of so many tensor-parallel shards
    device: torch.device
    base_bits: int | None = None  # by default, the method's own

    @property
    def bits(self) -> int:
        return self.base_bits or BASE_BITS[self.method]


def train_everything(model: nn.Module, block: Block, setting: Setting) -> None:
    if setting.method != "full":
        raise SnugfitError("This adapter has no LoRA; use --method full.")
    for parameter in block.parameters(model).values():
        parameter.data = parameter.data.to(ACTIVATION_DTYPES[setting.precision])
        parameter.requires_grad_()


@dataclass(frozen=True)
class Adapter:
    # The model of the config in this folder, with its parameters on the meta device.
    build: Callable[[Path, Setting], Any]
    blocks: Callable[[Any], list[Block]]
    # The `batch.` values, from the model and `[examples, length]` ids and targets.
    # A target of -100 carries no loss.
    batch: Callable[[Any, Tensor, Tensor], Values]
    # Readies a block for the method, once its parameters hold random values.
    prepare: Callable[[Any, Block, Setting], None] = train_everything
    # Whatever must be in force while the model is built and run.
    context: Callable[[Setting], AbstractContextManager[Any]] = nullcontext


def chain(model: nn.Module, blocks: Iterable[Block], batch: Mapping[str, Any]) -> Values:
    """Run the blocks in order. Returns every value by its source's name."""
    values = from_batch(batch)
    for block in blocks:
        values |= block.give(block(model, block.take(values)))
    return values


def from_batch(batch: Mapping[str, Any]) -> Values:
    return {f"batch.{name}": value for name, value in batch.items()}


@contextmanager
def weightless() -> Iterator[None]:
    """Modules built here have their parameters on the meta device, and real buffers."""

    def emptied(_module: nn.Module, _name: str, parameter: Any) -> Any:
        if parameter is None or parameter.is_meta:
            return None
        return nn.Parameter(torch.empty_like(parameter, device="meta"), parameter.requires_grad)

    with nn.modules.module.register_module_parameter_registration_hook(emptied):
        yield
