"""The plan file: what `snugfit plan -o` writes, which is also what `--json` prints."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from snugfit.errors import SnugfitError, unreadable

FORMAT = "snugfit-plan"
VERSION = 1

_MOST_BYTES = 64 << 20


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


def read_document(path: Path, kind: str, version: int, writer: str) -> dict[str, Any]:
    """A JSON object of this `format`, no newer than `version`. `writer` is what makes one."""
    try:
        with path.open("rb") as file:
            content = file.read(_MOST_BYTES + 1)
        # Given bytes, this also reads the UTF-16 that PowerShell's `>` writes.
        stored = json.loads(content) if len(content) <= _MOST_BYTES else None
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError):
        stored = None
    if not isinstance(stored, dict) or stored.get("format") != kind:
        raise SnugfitError(f"{path} is not a file that `{writer}` wrote.")
    if type(stored.get("version")) is not int:
        raise SnugfitError(f"{path} is damaged: it has no version.")
    if stored["version"] > version:
        raise SnugfitError(
            f"{path} has format version {stored['version']}, and this Snugfit reads up to "
            f"{version}; upgrade Snugfit."
        )
    return stored
