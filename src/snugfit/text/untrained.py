"""Spot a base model that ships a chat template whose tokens it never learned."""

import json
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

_HEADS = ("lm_head.weight", "embed_tokens.weight", "wte.weight")
_TYPES = {"F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_MAX_HEADER_BYTES = 100_000_000  # safetensors' own limit.


def is_untrained(folder: Path, token: int, others: Iterable[int]) -> bool:
    """Whether the token's output row is a twin of another's, so that no adapter can pick it.

    Pretraining pushes the rows of all tokens that never occur the same way. Only these few rows
    are read. Without readable weights the answer is no; loading the model reports on those.
    """
    try:
        rows = _output_rows(folder, [token, *[other for other in others if other != token][:256]])
    except (OSError, ValueError, LookupError, TypeError):
        return False
    norms = np.linalg.norm(rows, axis=1)
    return bool(np.any(rows[1:] @ rows[0] > 0.999 * norms[1:] * norms[0]))


def _output_rows(folder: Path, ids: list[int]) -> NDArray[np.float32]:
    found = {}
    for path in folder.glob("*.safetensors"):
        with path.open("rb") as file:
            size = min(int.from_bytes(file.read(8), "little"), _MAX_HEADER_BYTES)
            for name, entry in dict(json.loads(file.read(size))).items():
                for rank, head in enumerate(_HEADS):
                    if name.endswith(head):
                        found[rank] = (path, 8 + size + entry["data_offsets"][0], entry)
    path, offset, entry = found[min(found)]
    matrix = np.memmap(path, _TYPES[entry["dtype"]], "r", offset, tuple(entry["shape"]))
    rows = np.array(matrix[[i for i in ids if i == ids[0] or i < len(matrix)]])
    if entry["dtype"] == "BF16":
        return (rows.astype(np.uint32) << 16).view(np.float32)
    return rows.astype(np.float32)
