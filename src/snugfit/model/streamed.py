"""A forward pass that holds one block at a time, for a model that need not fit in memory."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.files.adapter import Adapter
from snugfit.model.batch import Batch
from snugfit.model.config import DecoderConfig
from snugfit.model.decoder import Decoder
from snugfit.model.layers import Linear, Matrix, frozen, placeholder
from snugfit.ops.specs import Packed

Read = Callable[[str], Tensor | Packed]


@torch.no_grad()
def streamed_logits(
    config: DecoderConfig, read: Read, adapter: Adapter | None, batch: Batch
) -> Tensor:
    """In fp32, on the batch's device. `read` gives a tensor by its name in a checkpoint."""
    model, device = Decoder(config).eval(), batch.ids.device
    model.check_ids(batch.ids)
    names = {module: name for name, module in model.named_modules()}

    def fill(root: nn.Module) -> None:
        for module in root.modules():
            for attribute, _ in list(module.named_parameters(recurse=False)):
                tensor = read(f"{names[module]}.{attribute}")
                if isinstance(tensor, Tensor):
                    tensor = tensor.float() if tensor.ndim == 1 else tensor
                    setattr(module, attribute, frozen(tensor))
                else:
                    assert isinstance(module, Matrix)
                    module.hold(tensor)
            if adapter and isinstance(module, Linear) and names[module] in adapter.matrices:
                scale = adapter.settings.scale_of(names[module])
                module.adapt(*adapter.matrices[names[module]], scale, 0.0)
        root.to(device)

    def empty(root: nn.Module) -> None:
        for module in root.modules():
            for attribute, _ in list(module.named_parameters(recurse=False)):
                setattr(module, attribute, placeholder(0))

    embedding = model.model.embed_tokens
    fill(embedding)
    x, rotations = model.embed(batch.ids, batch.spans)
    if model.lm_head is not None:
        empty(embedding)
    for block in model.model.blocks:
        fill(block)
        x = block(x, "fp32", rotations[block.rope], batch.spans)
        empty(block)
    for module in filter(None, (model.model.norm, model.lm_head)):
        fill(module)
    return model.head_logits(ops.rms_norm(x, model.model.norm.norm()))
