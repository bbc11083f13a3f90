"""`snugfit_export.json`: what an export wrote, and what its files alone do not say of it."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, get_args

from snugfit.checkpoints.documents import parse_record, read_stored, write_config
from snugfit.options import PrecisionName

NOTE = "snugfit_export.json"
VERSION = 2


@dataclass(frozen=True)
class AdapterBase:
    """How an adapter that was exported alone is to be run."""

    identity: str  # a digest of the base's files
    bits: int
    precision: str

    def __post_init__(self) -> None:
        if self.precision not in get_args(PrecisionName):
            raise ValueError(f"{self.precision} is not a precision")


@dataclass(frozen=True)
class ExportNote:
    format: str
    files: list[str]
    fine_tuned: bool
    base: AdapterBase | None = None

    def write(self, folder: Path) -> None:
        write_config(folder / NOTE, {"version": VERSION, **asdict(self)})


def read_export_note(folder: Path) -> ExportNote | None:
    path = folder / NOTE
    if not path.is_file():
        return None
    return parse_record(ExportNote, read_stored(path), path, VERSION, _upgrade, complete=True)


def _upgrade(stored: dict[str, Any]) -> dict[str, Any]:
    # Version 1 does not say whether the model is fine-tuned. Assuming so only adds calibration.
    return stored | {"fine_tuned": True, "base": None} if stored["version"] == 1 else stored
