"""A model cut into blocks that can be built, run and measured one at a time.

An adapter declares the cut. Chained, its blocks compute the model's own loss:

    values = chain(model, adapter.blocks(model), adapter.batch(model, ids, targets))
    values["head.loss"]
"""

from snugfit.blocks.adapter import Adapter, Block, Setting, chain

__all__ = ["Adapter", "Block", "Setting", "chain"]
