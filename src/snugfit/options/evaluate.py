"""The options of `eval`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from snugfit.options import (
    DATA_HELP,
    MODEL_HELP,
    Data,
    Device,
    File,
    Overwrite,
    Precision,
    Processes,
)
from snugfit.options.declared import Option
from snugfit.options.reading import ReadingOptions


@dataclass(frozen=True)
class EvalOptions(ReadingOptions):
    """Score models on the same data."""

    models: Annotated[File | Sequence[File], Option(MODEL_HELP, positional=True, kind="paths")]
    data: Annotated[Data, Option(DATA_HELP, kind="data")]
    _: KW_ONLY

    generate: Annotated[bool, Option("also answer each prompt and count exact matches")] = False
    max_new_tokens: Annotated[
        int | None, Option("longest answer (default: enough for the expected ones)", at_least=1)
    ] = None
    max_length: Annotated[
        int | None,
        Option("cut examples to N tokens (default: as the run did, or only raw text)", at_least=2),
    ] = None
    batch_size: Annotated[int, Option("prompts answered at once", at_least=1)] = 16
    report: Annotated[File | None, Option("also write this HTML page")] = None
    overwrite: Overwrite = False
    precision: Precision = "auto"
    device: Device = "auto"
    processes: Processes = None
