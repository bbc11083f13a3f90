"""The options of `quantize`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class QuantizeOptions(Options):
    """Make a smaller model."""

    model: Model
