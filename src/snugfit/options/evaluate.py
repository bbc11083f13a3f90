"""The options of `eval`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from snugfit.declared import Option, Options
from snugfit.options import (
    DATA_HELP,
    DEFAULT_MAX_LENGTH,
    MODEL_HELP,
    Data,
    Device,
    Encoding,
    File,
    Header,
    Limit,
    Overwrite,
    Precision,
    Processes,
    PromptColumn,
    ResponseColumn,
    SkipBadRows,
    TextColumn,
)


@dataclass(frozen=True)
class EvalOptions(Options):
    """Score models on the same data."""

    models: Annotated[File | Sequence[File], Option(MODEL_HELP, positional=True, kind="paths")]
    data: Annotated[Data, Option(DATA_HELP, kind="data")]
    _: KW_ONLY

    generate: Annotated[bool, Option("also answer each prompt and count exact matches")] = False
    max_new_tokens: Annotated[
        int | None, Option("longest answer (default: enough for the expected ones)", at_least=1)
    ] = None
    prompt_column: PromptColumn = None
    response_column: ResponseColumn = None
    text_column: TextColumn = None
    header: Header = None
    encoding: Encoding = None
    max_length: Annotated[
        int | None,
        Option(
            f"most tokens in an example (default: the run's, or {DEFAULT_MAX_LENGTH})", at_least=2
        ),
    ] = None
    limit: Limit = None
    skip_bad_rows: SkipBadRows = False
    batch_size: Annotated[int, Option("prompts answered at once", at_least=1)] = 16
    report: Annotated[File | None, Option("also write this HTML page")] = None
    overwrite: Overwrite = False
    precision: Precision = "auto"
    device: Device = "auto"
    processes: Processes = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("text_column", "prompt_column")
        self.refuse_together("text_column", "response_column")
