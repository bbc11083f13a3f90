"""Files, folders and Python iterables as streams of records."""

import gzip
import os
import re
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TextIO, cast

from snugfit.errors import SnugfitError, unreadable
from snugfit.text.columns import Columns
from snugfit.text.readers.binary_tables import read_parquet, sheet_rows
from snugfit.text.readers.characters import open_text
from snugfit.text.readers.delimited import delimited_rows
from snugfit.text.readers.header import find_header, table_records
from snugfit.text.readers.json_files import read_json
from snugfit.text.readers.records import Records, checked

Rows = Iterable[Mapping[str, Any]]
Source = str | os.PathLike[str] | Rows

_JSON = (".json", ".jsonl", ".ndjson")
_PROSE = (".txt", ".md")
_SUFFIXES = (".csv", ".tsv", *_JSON, ".parquet", ".xlsx", *_PROSE)
_FORMATS = f"the formats are {', '.join(_SUFFIXES)}, each also as .gz"


class Opened(NamedTuple):
    """A source being read: either records or one long text."""

    name: str
    unit: str
    """What a record's number counts, for messages."""
    records: Records | None = None
    prose: TextIO | None = None
    bytes_read: Callable[[], int] = int


def expand(sources: Source | Sequence[Source], note: Callable[[str], None]) -> list[Path | Rows]:
    """Each file and iterable, with folders replaced by their files."""
    several = isinstance(sources, (list, tuple)) and not (sources and hasattr(sources[0], "keys"))
    expanded: list[Path | Rows] = []
    for source in cast(Sequence[Source], sources if several else [sources]):
        if isinstance(source, (str, os.PathLike)):
            expanded += _files(Path(source).expanduser(), note)
        elif hasattr(source, "iterrows"):  # Iterating a DataFrame gives its column names.
            raise SnugfitError("Pass a DataFrame as `frame.to_dict('records')`.")
        elif isinstance(source, Mapping) or not isinstance(source, Iterable):
            raise SnugfitError(
                f"Data must be paths or an iterable of dicts, not a {type(source).__name__}; "
                "of a dataset with splits, pass one split."
            )
        else:
            expanded.append(source)
    return expanded


@contextmanager
def opened(source: Path | Rows, columns: Columns, note: Callable[[str], None]) -> Iterator[Opened]:
    if not isinstance(source, Path):
        yield Opened("The data", "row", (checked(*row) for row in enumerate(source, 1)))
        return
    name = str(source)
    with read_errors(source), source.open("rb") as file:
        zipped = file.read(2) == b"\x1f\x8b"  # By content: browsers unzip and keep the name.
        file.seek(0)
        stream = cast(BinaryIO, gzip.GzipFile(fileobj=file)) if zipped else file
        suffix = _suffix(source)
        if suffix == ".parquet":
            yield Opened(name, "row", read_parquet(stream, name), None, file.tell)
            return
        if suffix == ".xlsx":
            records = table_records(
                sheet_rows(stream, name, columns, note), name, columns, note, True
            )
            yield Opened(name, "row", records, None, file.tell)
            return
        with open_text(stream, name) as text:
            if text.encoding == "cp1252":
                note(f"{name} is not UTF-8, and was read as Windows-1252.")
            if suffix in _JSON:
                yield Opened(name, "line", read_json(text, name), None, file.tell)
            elif suffix in _PROSE and not _is_tabbed_table(text, columns):
                yield Opened(name, "line", None, text, file.tell)
            else:
                rows = delimited_rows(text, name, "," if suffix == ".csv" else "\t", columns)
                records = table_records(rows, name, columns, note, ragged=False)
                yield Opened(name, "line", records, None, file.tell)


@contextmanager
def read_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, zlib.error, UnicodeError) as error:
        raise unreadable(path, error) from error


def _is_tabbed_table(text: TextIO, columns: Columns) -> bool:
    """Excel saves tab-separated tables as .txt; a header or a named column says so."""
    cells = text.readline(1 << 16).split("\t")
    text.seek(0)
    return len(cells) > 1 and (bool(columns.given) or find_header([cells], columns)[0] == 2)


def _suffix(path: Path) -> str:
    return Path(path.name.lower().removesuffix(".gz")).suffix


def _files(path: Path, note: Callable[[str], None]) -> list[Path]:
    with read_errors(path):
        if path.is_dir():
            return _folder(path, note)
        if not path.exists():
            raise SnugfitError(f"No such data file or folder: {path}")
        if _suffix(path) not in _SUFFIXES or not path.is_file():
            raise SnugfitError(f"Cannot tell the format of {path}; {_FORMATS}.")
        return [path]


def _folder(folder: Path, note: Callable[[str], None]) -> list[Path]:
    files, others = [], []
    for path in sorted(folder.rglob("*")):
        inner = path.relative_to(folder)
        if not path.is_file() or any(part.startswith((".", "~$")) for part in inner.parts):
            continue
        if _suffix(path) in _SUFFIXES and path.stem.upper() not in ("README", "LICENSE"):
            files.append(path)
        else:
            others.append(str(inner))
    if not files:
        raise SnugfitError(f"{folder} holds no data files; {_FORMATS}.")
    if others:
        more = f" and {len(others) - 5:,} more" if len(others) > 5 else ""
        note(f"{folder}: left out {', '.join(others[:5])}{more}.")
    splits = [path.name for path in files if re.match(r"(train|test|valid|val|dev)\b", path.name)]
    if len({name.startswith("train") for name in splits}) == 2:
        note(f"{folder} holds several splits, and all are read; name one file to keep them apart.")
    return files
