"""A field's value as text or as a list, however a table or a library stored it."""

import ast
import json
import math
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from snugfit.data.readers.json_files import Decimal, parse_json
from snugfit.data.readers.records import BadRow, check_nesting

_PADDING = re.compile(r"\A(?:\s*\n)?(?:[ \xa0](?=\S))?")


class Verbatim(str):
    """Text that the user asked for as it is, although it would parse."""


def as_text(value: object) -> str:
    """A field as text; what is missing is empty."""
    if isinstance(value, str):
        return value
    if isinstance(value, Decimal):
        return value.written
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, bytes):
        return value.decode("utf-8", "surrogateescape")
    if isinstance(value, (bool, dict, list, tuple)):
        return json.dumps(value, ensure_ascii=False, default=str)
    return str(value)


def trimmed(text: str) -> str:
    """Drop the white space around a cell, but keep indentation, which code needs."""
    text = text.rstrip()
    return _PADDING.sub("", text) if text[:1].isspace() else text


def is_set(value: object) -> bool:
    return bool(value) if isinstance(value, (list, dict)) else bool(as_text(value).strip())


def as_flag(value: object) -> bool | None:
    """None if it is neither true nor false, as a word or as 1 or 0."""
    text = as_text(value).strip().lower()
    return {"true": True, "1": True, "false": False, "0": False}.get(text.removesuffix(".0"))


def as_list(value: Any, what: str) -> list[Any]:
    """A list, which tables and some data sets store in a string."""
    if hasattr(value, "tolist"):  # pandas holds lists as arrays.
        value = value.tolist()
    if not isinstance(value, (list, tuple, Mapping)):
        text = as_text(value).strip()
        value = parse_cell(text, what) if text else None
    if isinstance(value, Mapping):
        return [value]
    if value is not None and not isinstance(value, (list, tuple)):
        raise BadRow(f"{what} is not a list")
    return list(value or ())


def unpacked(value: Any) -> Any:
    """The list or object that a cell stores in a string or an array, or else the cell itself."""
    if isinstance(value, Verbatim):
        return value
    if isinstance(value, str) and value.lstrip().startswith(("{", "[")):
        with suppress(BadRow):
            return parse_cell(value, "a cell")
    return value.tolist() if hasattr(value, "tolist") else value


def parse_cell(text: str, what: str) -> Any:
    """JSON, or the Python literal that pandas and csv write for a list or a dict."""
    try:
        return parse_json(text, what)
    except BadRow as fault:
        try:
            with warnings.catch_warnings(action="ignore"):  # of unknown escapes
                # numpy prints an array of objects one to a line, without commas.
                value = ast.literal_eval(text.strip().replace("}\n {", "}, {"))
            json.dumps(value)  # which refuses sets, bytes and the like
        except (SyntaxError, ValueError, TypeError, MemoryError, RecursionError):
            raise fault from None
    check_nesting(value)
    return value
