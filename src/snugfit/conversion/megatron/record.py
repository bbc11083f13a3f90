"""What `convert` notes in its output, so that the way back restores the original files."""

from dataclasses import asdict, dataclass
from pathlib import Path

from snugfit.checkpoints.documents import parse_record, read_stored, write_config
from snugfit.checkpoints.hub import CONVERT_RECORD

VERSION = 1
# Inside a Megatron checkpoint: the config and the tokenizer, and tensors that Megatron has no
# place for.
HF_FOLDER = "hf"
UNCONVERTED = "unconverted.safetensors"


@dataclass(frozen=True)
class ConvertRecord:
    files: list[str]  # all that was written, folders too
    spellings: list[str]  # how the Hugging Face checkpoint stored its tensors
    padded_vocabulary: int | None

    def write(self, folder: Path) -> None:
        write_config(folder / CONVERT_RECORD, {"version": VERSION, **asdict(self)})


def read_record(folder: Path) -> ConvertRecord | None:
    path = folder / CONVERT_RECORD
    return parse_record(ConvertRecord, read_stored(path), path, VERSION) if path.is_file() else None


def is_untouched_output(folder: Path) -> bool:
    """Not if anything was added since, such as the checkpoints of a training run."""
    record = read_record(folder)
    return record is not None and set(contents(folder)) <= {CONVERT_RECORD, *record.files}


def contents(folder: Path) -> list[str]:
    paths = (path for path in folder.rglob("*") if path.name != ".DS_Store")
    return sorted(path.relative_to(folder).as_posix() for path in paths)
