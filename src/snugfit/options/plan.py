"""The options of `plan`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class PlanOptions(Options):
    """Find the fastest way to train a model that fits the hardware."""

    model: Model
