"""What `convert` notes in its output, so that the way back restores the original files."""

from dataclasses import asdict, dataclass
from pathlib import Path

from snugfit.checkpoints.documents import read_versioned, write_config
from snugfit.checkpoints.hub import CONVERT_RECORD
from snugfit.errors import SnugfitError

VERSION = 1
# Inside a Megatron checkpoint: the config and the tokenizer, and tensors that Megatron has no
# place for.
HF_FOLDER = "hf"
UNCONVERTED = "unconverted.safetensors"


@dataclass(frozen=True)
class Record:
    files: list[str]  # all that was written, folders too
    spellings: list[str]  # how the Hugging Face checkpoint stored its tensors
    padded_vocabulary: int | None

    def write(self, folder: Path) -> None:
        write_config(folder / CONVERT_RECORD, {"version": VERSION, **asdict(self)})


def read_record(folder: Path) -> Record | None:
    if not (folder / CONVERT_RECORD).is_file():
        return None
    match read_versioned(folder / CONVERT_RECORD, VERSION):
        case {"files": list(files), "spellings": list(spellings), "padded_vocabulary": rows}:
            return Record(list(map(str, files)), list(map(str, spellings)), rows)
    raise SnugfitError(f"{folder / CONVERT_RECORD} is damaged: a field is missing or wrong.")


def is_untouched_output(folder: Path) -> bool:
    """Not if anything was added since, such as the checkpoints of a training run."""
    record = read_record(folder)
    return record is not None and set(contents(folder)) <= {CONVERT_RECORD, *record.files}


def contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name != ".DS_Store")
    return sorted(path.relative_to(folder).as_posix() for path in paths)
