"""The plan file: what `snugfit plan -o` writes: what `--json` prints, but for absolute paths."""

from dataclasses import dataclass
from pathlib import Path

from snugfit.checkpoints.documents import read_document
from snugfit.errors import SnugfitError

FORMAT = "snugfit-plan"
VERSION = 1


@dataclass(frozen=True)
class PlannedLayout:
    """How a plan's first strategy splits the weights."""

    tp: int
    pp: int
    vpp: int
    ep: int  # each expert is also cut `tp` ways
    # Layers in each of the `pp * vpp` chunks, in the model's order. Chunk c is on stage c % pp.
    layers_per_chunk: tuple[int, ...]
    fits: bool


def read_plan(path: Path) -> PlannedLayout:
    stored = read_document(path, FORMAT, VERSION, "snugfit plan -o")
    try:
        best = stored["strategies"][0]
        sizes = {key: best[key] for key in ("tp", "pp", "vpp", "ep")}
        chunks, fits = tuple(best["layers_per_chunk"]), best["fits"]
    except (LookupError, TypeError):
        raise SnugfitError(f"{path} is damaged: it holds no whole strategy.") from None
    if not all(type(n) is int and n > 0 for n in (*sizes.values(), *chunks)):
        raise SnugfitError(f"{path} is damaged: its sizes must be whole numbers above 0.")
    pp = sizes["pp"]
    if len(chunks) != pp * sizes["vpp"] or best.get("layers_per_stage") != [
        sum(chunks[stage::pp]) for stage in range(pp)
    ]:
        raise SnugfitError(
            f"{path} is damaged: pp, vpp, layers_per_stage and layers_per_chunk disagree."
        )
    return PlannedLayout(**sizes, layers_per_chunk=chunks, fits=bool(fits))
