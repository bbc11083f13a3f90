"""The options of `info`."""

from dataclasses import dataclass
from typing import Annotated

from snugfit.options import MODEL_HELP, File
from snugfit.options.declared import Option, Options


@dataclass(frozen=True)
class InfoOptions(Options):
    """Describe this machine, and a model or run."""

    model: Annotated[File | None, Option(MODEL_HELP, positional=True)] = None
