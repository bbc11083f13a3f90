"""A forward pass that holds one block at a time, for a model that need not fit in memory."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.files.adapter import Adapter
from snugfit.model.base import apply_head
from snugfit.model.batch import Batch
from snugfit.model.config import DecoderConfig
from snugfit.model.decoder import Decoder
from snugfit.model.layers import Matrix, frozen, placeholder
from snugfit.model.lora import adapt_layers
from snugfit.model.saved_modules import EMBEDDING, HEAD
from snugfit.ops.specs import Packed, Projection


class Tensors(NamedTuple):
    """A model's tensors, by their names in a checkpoint."""

    read: Callable[[str], Tensor | Packed]
    panels: Callable[[str], Iterable[Tensor]]  # the embedding or the head, a few rows at a time


@torch.no_grad()
def streamed_logits(
    config: DecoderConfig, tensors: Tensors, adapter: Adapter | None, batch: Batch
) -> Tensor:
    """In fp32, on the batch's device."""
    model, device = Decoder(config).eval(), batch.device
    model.check_ids(batch.ids)
    names = {module: name for name, module in model.named_modules()}

    @contextmanager
    def filled(root: nn.Module) -> Iterator[None]:
        for module in root.modules():
            for attribute, _ in list(module.named_parameters(recurse=False)):
                tensor = tensors.read(f"{names[module]}.{attribute}")
                if isinstance(tensor, Tensor):
                    tensor = tensor.float() if tensor.ndim == 1 else tensor
                    setattr(module, attribute, frozen(tensor))
                else:
                    assert isinstance(module, Matrix)
                    module.hold(tensor)
        if adapter:
            adapt_layers({names[module]: module for module in root.modules()}, adapter, device)
        root.to(device)
        yield
        for module in root.modules():
            for attribute, _ in list(module.named_parameters(recurse=False)):
                setattr(module, attribute, placeholder(0))

    # The tables are the largest tensors, so not even they are held whole.
    ids, places = batch.ids.unique(return_inverse=True)
    rows, first = [], 0
    for panel in tensors.panels(EMBEDDING):
        rows.append(panel[ids[(ids >= first) & (ids < first + len(panel))] - first])
        first += len(panel)
    model.model.embed_tokens.weight = frozen(torch.cat(rows).to(device))
    x, rotations = model.embed(places, batch.spans, device)
    for block in model.model.blocks:
        with filled(block):
            x = block(x, "fp32", rotations[block.rope], batch.spans)
    with filled(model.model.norm):
        x = ops.rms_norm(x, model.model.norm.norm())
    heads = (
        Projection(each.to(device)) for each in tensors.panels(EMBEDDING if config.tied else HEAD)
    )
    return torch.cat([apply_head(x, head, "fp32", config.logit_softcap) for head in heads], dim=1)
