"""`snugfit_export.json`: what an export wrote, and what its files alone do not say of it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import get_args

from snugfit.checkpoints.documents import read_versioned, write_config
from snugfit.errors import SnugfitError
from snugfit.options import PrecisionName

NOTE = "snugfit_export.json"
VERSION = 2


@dataclass(frozen=True)
class AdapterBase:
    """How an adapter that was exported alone is to be run."""

    identity: str  # a digest of the base's files
    bits: int
    precision: str


@dataclass(frozen=True)
class ExportNote:
    format: str
    files: list[str]
    fine_tuned: bool
    base: AdapterBase | None = None

    def write(self, folder: Path) -> None:
        write_config(folder / NOTE, {"version": VERSION, **asdict(self)})


def read_export_note(folder: Path) -> ExportNote | None:
    if not (folder / NOTE).is_file():
        return None
    stored = read_versioned(folder / NOTE, VERSION)
    if stored["version"] == 1:
        stored |= {"fine_tuned": True, "base": None}  # it does not say, and calibrating is safe
    match stored:
        case {"format": str(kind), "files": list(files), "fine_tuned": bool(tuned), "base": base}:
            match base:
                case None:
                    return ExportNote(kind, list(map(str, files)), tuned)
                case {"identity": str(identity), "bits": int(bits), "precision": precision} if (
                    precision in get_args(PrecisionName)
                ):
                    base = AdapterBase(identity, bits, precision)
                    return ExportNote(kind, list(map(str, files)), tuned, base)
    raise SnugfitError(f"{folder / NOTE} is damaged: a field is missing or wrong.")
