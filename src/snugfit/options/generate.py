"""The options of `generate`."""

from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from snugfit.errors import SnugfitError
from snugfit.options import Data, Device, MaxNewTokens, Model, Precision
from snugfit.options.declared import Option
from snugfit.options.reading import ReadingOptions


@dataclass(frozen=True)
class GenerateOptions(ReadingOptions):
    """Answer a prompt or a file of prompts, or chat."""

    model: Model
    prompt: Annotated[str | None, Option("the text to answer", positional=True)] = None
    _: KW_ONLY

    prompts: Annotated[
        Data | None, Option("a data file, or a text file with a prompt on each line", kind="data")
    ] = None
    system: Annotated[str | None, Option("a system message to put before the prompt")] = None
    max_new_tokens: MaxNewTokens = 256
    temperature: Annotated[float, Option("0 always takes the likeliest token", at_least=0)] = 0.0
    top_k: Annotated[int, Option("sample from the K likeliest tokens; 0 is all", at_least=0)] = 0
    top_p: Annotated[
        float, Option("sample from the likeliest tokens that add up to P", above=0, at_most=1)
    ] = 1.0
    seed: Annotated[
        int | None, Option("seed for sampling (default: a new one)", at_least=0, below=2**63)
    ] = None
    batch_size: Annotated[int, Option("prompts answered at once", at_least=1)] = 16
    precision: Precision = "auto"
    device: Device = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompts is not None:
            raise SnugfitError("Give a prompt or --prompts, not both.")
