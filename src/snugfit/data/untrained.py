"""Spot a base model that ships a chat template whose tokens it never learned."""

from collections.abc import Iterable
from pathlib import Path

from snugfit.checkpoints.hub import weight_files
from snugfit.errors import SnugfitError

_HEADS = ("lm_head.weight", "embed_out.weight", "embed_tokens.weight", "wte.weight")


def is_untrained(folder: Path, token: int, others: Iterable[int]) -> bool:
    """Whether the token's output row is a twin of another's, so that no adapter can pick it.

    Pretraining pushes the rows of all tokens that never occur the same way. Only these few rows
    are read. Without readable weights the answer is no; loading the model reports on those.
    """
    from snugfit.checkpoints.weights import Weights  # late, as it imports PyTorch

    try:
        weights = Weights(weight_files(folder))
        heads = [name for head in _HEADS for name in weights.entries if name.endswith(head)]
        matrix = weights.lazy(heads[0], integers=False).map()  # packed codes tell nothing
        row = matrix[token].float()
    except (SnugfitError, IndexError):
        return False
    rows = matrix[[i for i in others if i != token and i < len(matrix)][:256]].float()
    return bool((rows @ row > 0.999 * rows.norm(dim=1) * row.norm()).any())
