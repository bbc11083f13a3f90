"""The last step of a conversion: open the output as any other checkpoint, and compare."""

from pathlib import Path

from snugfit.checkpoints.streaming.lazy import LazyTensor, same_bits
from snugfit.conversion.checkpoint import Checkpoint
from snugfit.conversion.hugging_face import open_hugging_face
from snugfit.conversion.megatron.folder import find_iteration
from snugfit.conversion.megatron.opening import open_megatron
from snugfit.errors import SnugfitError

_SAMPLED_ROWS = 5


def read_back(folder: Path, source: Checkpoint) -> None:
    """Every name, shape and type, and some rows of every tensor. `diff` compares all rows."""
    iteration = find_iteration(folder)
    written = open_megatron(iteration) if iteration else open_hugging_face(str(folder))
    both = iteration is not None and source.layout is not None
    wanted, found = (
        (each.tensors if both else each.as_hugging_face()) | each.unconverted
        for each in (source, written)
    )
    for name in wanted | found:
        if name not in wanted or name not in found or not _agree(wanted[name], found[name]):
            raise SnugfitError(
                f"{name!r} did not read back as it was written, so nothing was kept; "
                "check the disk, and that the source is not being changed."
            )


def _agree(wanted: LazyTensor, found: LazyTensor) -> bool:
    if (wanted.shape, wanted.dtype) != (found.shape, found.dtype):
        return False
    if wanted.is_computed:  # a row of a merged tensor costs as much as all of it
        return True
    if len(wanted.shape) < 2 or not wanted.nbytes:
        return same_bits(wanted, found)
    rows = {(wanted.shape[0] - 1) * step // (_SAMPLED_ROWS - 1) for step in range(_SAMPLED_ROWS)}
    return all(same_bits(wanted.select(0, row), found.select(0, row)) for row in rows)
