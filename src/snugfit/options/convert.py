"""The options of `convert`."""

from dataclasses import dataclass

from snugfit.declared import Options
from snugfit.options import Model


@dataclass(frozen=True)
class ConvertOptions(Options):
    """Convert a checkpoint between Hugging Face and Megatron layouts."""

    model: Model
