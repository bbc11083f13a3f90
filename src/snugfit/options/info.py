"""The options of `info`."""

from dataclasses import dataclass
from typing import Annotated

from snugfit.declared import Option, Options
from snugfit.options import MODEL_HELP, File


@dataclass(frozen=True)
class InfoOptions(Options):
    """Describe this machine, and a model or run."""

    model: Annotated[File | None, Option(MODEL_HELP, positional=True)] = None
