"""Our decoder with one block in memory at a time."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.model.batch import Batch
from snugfit.model.config import read_config
from snugfit.model.decoder import Decoder
from snugfit.model.layers import frozen, placeholder
from snugfit.model.merging import Merged
from snugfit.model.rope import Rope
from snugfit.ops.specs import Rotation, Span


class Stream(NamedTuple):
    """A batch on its way through the blocks."""

    x: Tensor
    rotations: dict[Rope, Rotation]
    spans: Sequence[Span]


class StreamedDecoder:
    def __init__(self, source: Merged, device: torch.device) -> None:
        self.source, self.device = source, device
        self.model = Decoder(read_config(source.config, "the config")).eval()
        self.model.precision = ops.choose_precision("auto", device, quantized=True)
        self._names = {module: name for name, module in self.model.named_modules()}

    def weight_name(self, module: nn.Module) -> str:
        return f"{self._names[module]}.weight"

    def fill(self, module: nn.Module, without: Collection[str] = ()) -> None:
        for owner, attribute, name in self._places(module):
            if name not in without:
                tensor = self.source.read(name).to(self.device)
                setattr(owner, attribute, frozen(tensor if tensor.ndim > 1 else tensor.float()))

    @contextmanager
    def loaded(self, *modules: nn.Module) -> Iterator[None]:
        for module in modules:
            self.fill(module)
        yield
        for module in modules:
            for owner, attribute, name in self._places(module):
                setattr(owner, attribute, placeholder(*self.source.layout[name].shape))

    def _places(self, module: nn.Module) -> list[tuple[nn.Module, str, str]]:
        return [
            (owner, attribute, f"{self._names[owner]}.{attribute}")
            for owner in module.modules()
            for attribute, _ in owner.named_parameters(recurse=False)
        ]

    def embed(self, batches: Sequence[Batch]) -> list[Stream]:
        with self.loaded(self.model.model.embed_tokens):
            for batch in batches:
                self.model.check_ids(batch.ids)
            embed = partial(self.model.embed, device=self.device)
            return [Stream(*embed(each.ids, each.spans), each.spans) for each in batches]
