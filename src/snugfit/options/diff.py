"""The options of `diff`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class DiffOptions(Options):
    """Compare two checkpoints tensor by tensor."""

    model: Model
