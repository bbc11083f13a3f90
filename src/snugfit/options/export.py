"""The options of `export`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class ExportOptions(Options):
    """Write a model in a format that other tools serve."""

    model: Model
