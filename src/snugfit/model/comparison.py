"""How far one model's predictions are from another's, with only one of them in memory.

The reference leaves behind its head, and a file of what went into it. Its logits, which would be
far larger, are made again from those a few rows at a time.
"""

from typing import IO

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.model.base import LanguageModel, apply_head

_LOGITS_AT_ONCE = 1 << 23


class Reference:
    def __init__(self, model: LanguageModel, file: IO[bytes]) -> None:
        self._head, self._precision = model.head(), model.precision
        self._softcap, self._file = model.logit_softcap, file
        self.vocabulary, self._width = self._head.weight.shape

    def record(self, hidden: Tensor) -> None:
        try:
            self._file.write(hidden.float().cpu().numpy().tobytes())
            self._file.flush()
        except OSError as error:
            raise SnugfitError(
                f"cannot keep the first model's predictions: {error.strerror}; "
                "use --limit, or set TMPDIR to a larger disk"
            ) from error

    def rewind(self) -> None:
        self._file.seek(0)

    def compare(self, model: LanguageModel, hidden: Tensor) -> tuple[float, int]:
        """Over the next recorded rows: the sum of KL(reference ‖ model), and how many agree."""
        divergence, agreed = 0.0, 0
        for rows in hidden.split(max(1, _LOGITS_AT_ONCE // self.vocabulary)):
            stored = bytearray(self._file.read(4 * len(rows) * self._width))
            recorded = torch.frombuffer(stored, dtype=torch.float32).view(len(rows), -1)
            theirs = apply_head(
                recorded.to(rows.device), self._head, self._precision, self._softcap
            )
            theirs, ours = theirs.log_softmax(1), model.head_logits(rows).log_softmax(1)
            agreed += int((theirs.argmax(1) == ours.argmax(1)).sum())
            gap = torch.sub(theirs, ours, out=ours)
            divergence += float(gap.mul_(theirs.exp_()).sum())
        return divergence, agreed
