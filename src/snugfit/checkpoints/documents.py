"""Small JSON files: other tools' configs, and our own records, which carry a version."""

import dataclasses
import json
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from snugfit.errors import SnugfitError, unreadable

_LARGEST_DOCUMENT_BYTES = 64 << 20  # so that a wrong file, of weights, is not read
_ABSOLUTE_PATH = re.compile(r"([A-Za-z]:)?[/\\]")

Record = TypeVar("Record")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError) as error:
        raise SnugfitError(f"{path} is not valid JSON: {error}.") from error
    if not isinstance(content, dict):
        raise SnugfitError(f"{path} should hold a JSON object.")
    return content


def read_json_if_any(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


def write_config(path: Path, values: dict[str, Any]) -> None:
    """Not atomic, so for a folder that is still to be moved into place."""
    path.write_text(json.dumps(values, indent=2) + "\n", encoding="utf-8")


def without_paths(values: dict[str, Any]) -> dict[str, Any]:
    """Transformers notes in a config where its files lay, which an export must not pass on."""
    return {
        key: without_paths(value) if isinstance(value, dict) else value
        for key, value in values.items()
        if not (key.endswith(("_path", "_file")) and _ABSOLUTE_PATH.match(str(value)))
    }


def parse_record(
    kind: type[Record],
    stored: Any,
    where: Path | str,
    version: int,
    upgrade: Callable[[dict[str, Any]], Any] | None = None,
    complete: bool = False,
) -> Record:
    """Check parsed JSON against the annotations of `kind`, usually a dataclass, and build one.

    `version` is the newest that can be read, and `where` names the record in errors. `upgrade`
    turns a record of any readable version into the fields of `kind`. Unknown keys are ignored. A
    missing field takes its default, unless the record must be `complete`. Further checks go in
    `msgspec.Meta` annotations, or in a `__post_init__` that raises ValueError.
    """
    if not isinstance(stored, dict) or type(stored.get("version")) is not int:
        raise SnugfitError(f"{where} is damaged: it has no version.")
    if stored["version"] > version:
        raise SnugfitError(
            f"{where} has format version {stored['version']}, and this Snugfit reads up to "
            f"{version}; upgrade Snugfit."
        )
    try:  # `upgrade` sees unchecked values, so it can fail in any of these ways
        values = upgrade(stored) if upgrade else stored
        if complete and dataclasses.is_dataclass(kind):
            values = {each.name: values[each.name] for each in dataclasses.fields(kind)}
        return msgspec.convert(values, kind)
    except (msgspec.ValidationError, LookupError, TypeError, ValueError, AttributeError) as error:
        raise SnugfitError(f"{where} is damaged: a field is missing or wrong ({error}).") from None


def read_stored(path: Path) -> Any:
    """The JSON of a record in one of our folders, for `parse_record`."""
    stored = _parsed(path)
    if stored is None:
        raise SnugfitError(f"{path} is damaged: it is not JSON.")
    return stored


def read_document(path: Path, kind: str, writer: str) -> dict[str, Any]:
    """The JSON of a file that the user names, whose `format` is `kind`. `writer` makes one."""
    stored = _parsed(path, _LARGEST_DOCUMENT_BYTES)
    if not isinstance(stored, dict) or stored.get("format") != kind:
        raise SnugfitError(f"{path} is not a file that `{writer}` wrote.")
    return stored


def is_document(kind: str, path: Path) -> bool:
    """Whether `read_document` would know it as one of this kind."""
    stored = _parsed(path, _LARGEST_DOCUMENT_BYTES) if path.is_file() else None
    return isinstance(stored, dict) and stored.get("format") == kind


def _parsed(path: Path, most_bytes: int = -1) -> Any:
    """None if it is not JSON, as a file that is cut off at `most_bytes` is not."""
    try:
        with path.open("rb") as file:
            # Given bytes, this also reads the UTF-16 that PowerShell's `>` writes.
            return json.loads(file.read(most_bytes))
    except OSError as error:
        raise unreadable(path, error) from error
    except (ValueError, RecursionError):
        return None
