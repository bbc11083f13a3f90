"""How far one model's predictions are from another's, with only one of them in memory.

Only the reference's head is kept, with a file of its final hidden states. Its logits, which would
be far larger, are recomputed from those a few rows at a time.
"""

from collections.abc import Sequence
from contextlib import ExitStack
from typing import IO

import torch
from torch import Tensor, nn

from snugfit.errors import SnugfitError
from snugfit.model.base import LanguageModel, apply_head
from snugfit.model.batch import Batch

_LOGITS_AT_ONCE = 1 << 23
_TOKEN_STEP = 16


class Reference:
    def __init__(self, model: LanguageModel, file: IO[bytes]) -> None:
        self._head, self._precision = model.head(), model.precision
        self._softcap, self._file = model.logit_softcap, file
        self.vocabulary, self._hidden_size = self._head.weight.shape

    def record(self, hidden: Tensor) -> None:
        try:
            self._file.write(hidden.float().cpu().numpy().tobytes())
            self._file.flush()
        except OSError as error:
            raise SnugfitError(
                f"Cannot keep the first model's predictions: {error.strerror}; "
                "use --limit, or set TMPDIR to a larger disk."
            ) from error

    def rewind(self) -> None:
        self._file.seek(0)

    def compare(self, model: LanguageModel, hidden: Tensor) -> tuple[Tensor, int]:
        """Over the next recorded rows: the KL(reference ‖ model) of each, and how many agree."""
        divergences, agreed = [], 0
        for rows in hidden.split(max(1, _LOGITS_AT_ONCE // self.vocabulary)):
            stored = bytearray(self._file.read(4 * len(rows) * self._hidden_size))
            recorded = torch.frombuffer(stored, dtype=torch.float32).view(len(rows), -1)
            theirs = apply_head(
                recorded.to(rows.device), self._head, self._precision, self._softcap
            )
            theirs, ours = theirs.log_softmax(1), model.head_logits(rows).log_softmax(1)
            agreed += int((theirs.argmax(1) == ours.argmax(1)).sum())
            gap = torch.sub(theirs, ours, out=ours)
            divergences.append(gap.mul_(theirs.exp_()).sum(1))
        return torch.cat(divergences), agreed


def block_outputs(model: LanguageModel, batch: Batch) -> list[Tensor]:
    """Each block's output at a few of the tokens."""
    outputs: dict[nn.Module, list[Tensor]] = {block: [] for block in model.blocks()}

    def take(block: nn.Module, _inputs: object, output: Tensor | tuple[Tensor, ...]) -> None:
        y = output if isinstance(output, Tensor) else output[0]
        outputs[block].append(y.flatten(0, -2)[1::_TOKEN_STEP].to("cpu", torch.float32, copy=True))

    with ExitStack() as hooks:
        for block in outputs:
            hooks.enter_context(block.register_forward_hook(take))
        model.hidden(batch)
    return [torch.cat(parts) for parts in outputs.values() if parts]


def block_errors(ours: Sequence[Tensor], theirs: Sequence[Tensor]) -> list[float]:
    """Each block's mean error, relative to the size of `theirs`. Empty if the shapes differ."""
    if [each.shape for each in ours] != [each.shape for each in theirs]:
        return []
    pairs = zip(ours, theirs, strict=True)
    return [float(((a - b).norm(dim=1) / b.norm(dim=1).clamp(min=1e-30)).mean()) for a, b in pairs]
