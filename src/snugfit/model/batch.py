"""Examples laid end to end, with no padding."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from snugfit.ops import send
from snugfit.ops.specs import Span


class Tokenized(Protocol):
    @property
    def ids(self) -> NDArray[Any]: ...

    @property
    def trained(self) -> NDArray[Any]:
        """Which tokens are to be predicted. The first cannot be: nothing comes before it."""


@dataclass(frozen=True)
class Batch:
    ids: Tensor  # [tokens], on the host: checking them must not wait for a device
    spans: tuple[Span, ...]
    loss_rows: Tensor  # [trained tokens]: the rows whose next token carries loss
    targets: Tensor  # [trained tokens]: those next tokens

    @classmethod
    def pack(cls, examples: Iterable[Tokenized], device: torch.device | str = "cpu") -> Self:
        examples = list(examples)
        ids = np.concatenate([example.ids for example in examples], dtype=np.int64)
        # An example's last row predicts nothing, so no target crosses into the next example.
        predicts = np.concatenate([np.append(example.trained[1:], False) for example in examples])
        rows = np.flatnonzero(predicts)
        return cls(
            torch.from_numpy(ids),
            tuple(Span(len(example.ids)) for example in examples),
            send(torch.from_numpy(rows), device),
            send(torch.from_numpy(ids[rows + 1]), device),
        )

    @property
    def device(self) -> torch.device:
        return self.targets.device

    @property
    def tokens(self) -> int:
        return len(self.ids)

    @property
    def trained_tokens(self) -> int:
        return len(self.targets)
