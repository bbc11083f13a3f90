"""The options of `profile`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class ProfileOptions(Options):
    """Measure the time and memory of each block of a model."""

    model: Model
