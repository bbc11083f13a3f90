"""The options of `diff`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from snugfit.options import File
from snugfit.options.convert import CHECKPOINT_HELP, HfConfig
from snugfit.options.declared import Option, Options


@dataclass(frozen=True)
class DiffOptions(Options):
    """Compare two checkpoints tensor by tensor."""

    a: Annotated[File, Option(CHECKPOINT_HELP, positional=True)]
    b: Annotated[File, Option("another; either may also be a .safetensors file", positional=True)]
    _: KW_ONLY

    hf_config: HfConfig = None
