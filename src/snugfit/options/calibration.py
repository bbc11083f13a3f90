"""The options of the commands that round weights, and so may need text to calibrate on."""

import inspect
from dataclasses import dataclass
from typing import Annotated

from snugfit.options import Data, Seed
from snugfit.options.declared import Option
from snugfit.options.reading import ReadingOptions

CALIBRATION_LENGTH = 512
FEWEST_CALIBRATION_TOKENS = 256


@dataclass(frozen=True, kw_only=True)
class CalibrationOptions(ReadingOptions):
    data: Annotated[
        Data | None,
        Option(
            "text to calibrate on (default: a run's own data, or what the model writes)",
            kind="data",
            section="calibration",
        ),
    ] = None
    calibration_tokens: Annotated[
        int, Option("how much text to calibrate on", at_least=FEWEST_CALIBRATION_TOKENS)
    ] = 32_768
    max_length: Annotated[
        int | None,
        Option(
            f"cut examples to N tokens (default: only raw text, at {CALIBRATION_LENGTH})",
            at_least=2,
        ),
    ] = None
    seed: Seed = 0

    def warn_of_unused_reading(self) -> None:
        if self.data is None:
            self.warn_of_unused(inspect.get_annotations(ReadingOptions), "without --data")
