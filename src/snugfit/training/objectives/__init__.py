"""What training minimises. Each objective is a module here, and the loop does all the rest."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from snugfit.data import Example, Examples
from snugfit.model import Batch, LanguageModel

# One loss for each item, such as a trained token or a pair of answers, and any metrics by name.
# The loop reports the mean of each over a whole step, or over all of the held-out rows.
Losses = tuple[Tensor, dict[str, Tensor]]


class TrainingRows(Protocol):
    """The units that are shuffled and batched. A row's sequences stay in one micro-batch."""

    @property
    def lengths(self) -> NDArray[np.int64]: ...  # of each row, in tokens of all its sequences

    @property
    def trained_lengths(self) -> NDArray[np.int64]: ...

    def __len__(self) -> int: ...

    def subset(self, indices: Sequence[int]) -> Iterable[Example]: ...  # these rows' sequences


class Objective(ABC):
    def rows(self, examples: Examples) -> TrainingRows:
        """By default each sequence is a row. This is called before any weight is loaded."""
        return examples

    @abstractmethod
    def losses(self, model: LanguageModel, batch: Batch) -> Losses:
        """`batch` holds the sequences of some whole rows, in the order that `subset` gives."""
