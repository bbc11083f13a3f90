"""The rows inside a JSON value, as pandas and web APIs lay them out."""

from collections.abc import Callable, Iterable
from itertools import chain
from typing import Any, TypeGuard

from snugfit.data.columns import KNOWN, METADATA, DataColumns, canonical
from snugfit.data.readers.header import named_columns
from snugfit.data.readers.records import BadRow
from snugfit.errors import SnugfitError, quoted

_WRAPPERS = ("train", "data", "rows", "records", "examples", "items", "results", "result")
_OPENERS = ("system", "developer", "user", "human")


def unwrapped(value: Any, columns: DataColumns) -> list[Any]:
    """The rows in one of a file's many values: a list of them, a page of them, or just itself."""
    if _is_turns(value):
        return [{"messages": value}]
    if _is_rows(value):
        return value
    if isinstance(value, dict):
        for key in _WRAPPERS:
            if _is_rows(value.get(key)) and not _familiarity(value, columns, key):
                return value[key]
    return [value]


def table_rows(
    value: Any, name: str, columns: DataColumns, note: Callable[[str], None]
) -> list[Any] | None:
    """The rows of an object that is a whole file; None if it is a single record."""
    if not isinstance(value, dict):
        return None
    # Some APIs wrap twice: {"data": {"items": [...]}}.
    inner = [value[key] for key in _WRAPPERS if isinstance(value.get(key), dict)]
    candidates = [value, *inner] if _familiarity(value, columns) < 2 else [value]
    tables = (_table(each, name, columns, note) for each in candidates if each)
    return next(filter(None, tables), None)


def _table(
    value: dict[str, Any], name: str, columns: DataColumns, note: Callable[[str], None]
) -> list[Any] | None:
    if rows := _split(value):
        return rows
    if (key := _wrapper(value, name, columns)) is None:
        return _by_column(value) or _by_row(value, columns)
    others = [k for k in value if k != key and (_is_rows(value[k]) or _familiar([k], columns))]
    if others:
        note(f"{name}: read the records under {key!r}, and not {quoted(others)}.")
    return value[key]


def _wrapper(value: dict[str, Any], name: str, columns: DataColumns) -> str | None:
    """The key of the rows in `{"version": 1, "data": [...]}`."""
    keys = [key for key, inner in value.items() if _is_rows(inner)]
    for key in filter(keys.__contains__, _WRAPPERS):
        if _familiarity(value[key][0], columns) >= _familiarity(value, columns, key):
            return key
    # A single record may hold lists of objects too, such as its tools.
    keys = [key for key in keys if not _familiarity(value, columns, key)]
    if len(keys) > 1:
        raise SnugfitError(
            f"{name} has records under {quoted(keys)}; put those to read under 'data'."
        )
    return keys[0] if keys else None


def _split(value: dict[str, Any]) -> list[Any] | None:
    """pandas' `orient="split"`: the columns' names, and a list of cells for each row."""
    names, rows = value.get("columns"), value.get("data", value.get("rows"))
    if not (isinstance(names, list) and _is_list_of(rows, list)):
        return None
    return [
        dict(zip(map(str, names), cells, strict=True))
        if isinstance(cells, list) and len(cells) == len(names)
        else BadRow(f"it is not a list of {len(names)} cells, one for each column")
        for cells in rows
    ]


def _by_column(value: dict[str, Any]) -> list[Any] | None:
    """pandas' default, where a column maps row numbers to cells, or columns that are lists."""
    columns = list(value.values())
    if all(isinstance(c, dict) and c and all(map(str.isdecimal, c)) for c in columns):
        indices = dict.fromkeys(chain.from_iterable(columns))
        return [{name: column.get(i) for name, column in value.items()} for i in indices]
    if all(isinstance(c, list) and len(c) == len(columns[0]) and not _is_turns(c) for c in columns):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return None


def _by_row(value: dict[str, Any], columns: DataColumns) -> list[Any] | None:
    """pandas' `orient="index"`: each row under its number or id."""
    rows = list(value.values())
    if not all(isinstance(row, dict) for row in rows) or _familiarity(value, columns):
        return None
    is_numbered = all(map(str.isdecimal, value))
    return rows if is_numbered or (len(rows) > 1 and _familiarity(rows[0], columns)) else None


def _familiarity(fields: dict[str, Any], columns: DataColumns, without: str | None = None) -> int:
    """How much an object looks like an example: 2 for a conversation, or two familiar names."""
    if any(map(_is_turns, fields.values())):
        return 2
    return min(len(_familiar(fields.keys() - {without}, columns)), 2)


def _familiar(keys: Iterable[str], columns: DataColumns) -> set[str]:
    return set(map(canonical, keys)) & ((KNOWN - METADATA) | named_columns(columns))


def _is_rows(value: Any) -> bool:
    return _is_list_of(value, dict) and not _is_turns(value)


def _is_turns(value: Any) -> bool:
    if not _is_list_of(value, dict):
        return False
    first = {canonical(key): field for key, field in value[0].items()}
    is_usual = first.keys() >= {"role", "content"} or first.keys() >= {"from", "value"}
    return is_usual or first.get("role", first.get("from")) in _OPENERS


def _is_list_of(value: Any, kind: type) -> TypeGuard[list[Any]]:
    return isinstance(value, list) and bool(value) and isinstance(value[0], kind)
