"""Reversible steps between the ways in which checkpoints name and arrange their tensors.

Each operator is immutable. `apply` and `revert` take a dict of tensors and return a new one,
passing through whatever they do not match. The tensors may be PyTorch's or, from `read_tensors`,
lazy ones that stay on disk.

In a name, `{layer}`, `{expert}` or any other word in braces matches a number, and `*` any text.
"""

from snugfit.operators.base import Chain, Operator
from snugfit.operators.files import read_tensors, write_tensors
from snugfit.operators.merging import Concatenate, InterleaveQKV, MergeGateUp, MergeQKV
from snugfit.operators.reshaping import (
    AddZeros,
    Rename,
    ResizeVocabulary,
    SplitExperts,
    Tie,
    Transpose,
)
from snugfit.operators.splits import (
    Columns,
    Gated,
    Rows,
    Split,
    TensorParallel,
    UnevenColumns,
    UnevenQKV,
    UnevenRows,
)

__all__ = [
    "AddZeros",
    "Chain",
    "Columns",
    "Concatenate",
    "Gated",
    "InterleaveQKV",
    "MergeGateUp",
    "MergeQKV",
    "Operator",
    "Rename",
    "ResizeVocabulary",
    "Rows",
    "Split",
    "SplitExperts",
    "TensorParallel",
    "Tie",
    "Transpose",
    "UnevenColumns",
    "UnevenQKV",
    "UnevenRows",
    "read_tensors",
    "write_tensors",
]
