"""The files that go with a model's weights: its config, tokenizer, templates and licence."""

import re
import shutil
from pathlib import Path

from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.hub import NAMED_TEMPLATES, SMALL_FILES, TOKENIZER_FILES, licence_files
from snugfit.data.sandbox import compile_template
from snugfit.errors import SnugfitError

_COMPANION = re.compile(
    r"(?!snugfit_|adapter_|.*\.index\.json$)(.*\.(json|txt|model|jinja|py|tiktoken|md)"
    r"|tokenizer\.model\..*|spk_dict\.pt)"
)
# In a SentencePiece model, a protobuf: the tags of a piece, and of the settings that follow them.
_PIECE, _TRAINER_SPEC = 0x0A, 0x12


def copy_companions(source: Path, target: Path) -> None:
    for path in _companions(source):
        copy = target / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        shutil.copyfile(path, copy)


def check_companions(folder: Path) -> None:
    """They are only copied, so a file that was cut off would otherwise show after training."""
    for path in _companions(folder):
        if path.suffix == ".json" and path.name in (*SMALL_FILES, *TOKENIZER_FILES):
            read_json(path)
        elif (path.name == "tokenizer.model" and _is_cut_off(path.read_bytes())) or (
            path.suffix == ".jinja" and not _compiles(path.read_bytes())
        ):
            raise SnugfitError(f"{path} is truncated or damaged; download or copy it again.")


def _companions(folder: Path) -> list[Path]:
    found = {x for x in folder.iterdir() if x.is_file() and _COMPANION.fullmatch(x.name)}
    return sorted({*found, *licence_files(folder), *folder.glob(f"{NAMED_TEMPLATES}/*.jinja")})


def _compiles(template: bytes) -> bool:
    try:
        compile_template(template.decode(), {})
    except (SnugfitError, UnicodeDecodeError):
        return False
    return bool(template)


def _is_cut_off(model: bytes) -> bool:
    """Follows the lengths of its fields. Llama 3 keeps a text file under the same name."""
    if model and model[0] != _PIECE:
        return False
    at, tags = 0, set()
    while at < len(model):
        tag, at = _varint(model, at)
        length, at = _varint(model, at)
        tags.add(tag)
        at += length
    return at > len(model) or _TRAINER_SPEC not in tags


def _varint(content: bytes, at: int) -> tuple[int, int]:
    """The number, and where it ends: past the content, if that ends first."""
    value = 0
    for count, byte in enumerate(content[at : at + 10]):
        value |= (byte & 0x7F) << 7 * count
        if byte < 0x80:
            return value, at + count + 1
    return 0, len(content) + 1
