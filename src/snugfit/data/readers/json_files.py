"""JSON Lines and JSON arrays, told apart by content and read one record at a time."""

import json
import re
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import Any, Self, TextIO

from snugfit.data.columns import DataColumns
from snugfit.data.readers.characters import lines
from snugfit.data.readers.json_tables import table_rows, unwrapped
from snugfit.data.readers.records import (
    MAX_RECORD_CHARACTERS,
    BadRow,
    Records,
    SourceRecord,
    TooLarge,
    check_nesting,
    checked,
    too_deep,
    too_large,
)
from snugfit.errors import SnugfitError

MAX_TABLE_CHARACTERS = 256_000_000
"""For a table that is one JSON object. It is parsed whole, since it may be stored by column."""

_BLOCK = 1 << 18
_OPENING = re.compile(r'(?:\[\s*){0,2}(?=\{\s*"[^"\n]*"\s*:)')
_NESTED = re.compile(r'\{.*?"\s*:\s*[\[{]', re.DOTALL)  # An object that holds an array or object.
# A file that starts with an array, or with an object that goes on past its first line. (If another
# object starts on the next line, the first is a broken row of JSON Lines.)
_SPREAD = re.compile(r"\[|\{(?:.*[^\s}])?(?<!\},)[ \t]*\n\s*[^\s{]")
_LIST_A_LINE = re.compile(r"\s*\[ *\{.*\][ \t]*\n\s*\[")
_FILLER = re.compile(r"(?:[\s,]+|(?://|```).*\n|```\Z)*+")


class Decimal(float):
    """A JSON number that remembers how it was written: `1.10` as an answer is not `1.1`."""

    written: str

    def __new__(cls, written: str) -> Self:
        number = super().__new__(cls, written)
        number.written = written
        return number


_DECODER = json.JSONDecoder(parse_float=Decimal, strict=False)


def parse_json(text: str, what: str) -> Any:
    """Parse JSON that is stored inside a string."""
    value = _parse(text, what)
    check_nesting(value)
    return value


def starts_as_json(text: TextIO) -> bool:
    """Whether a .txt file starts with a JSON object that is not just quoted before some prose."""
    start = _start(text)
    if not (opening := _OPENING.match(start)):
        return False
    try:
        end = _skip(start, _DECODER.raw_decode(start, opening.end())[1])
    except (ValueError, RecursionError):
        return True  # It is long or broken; if broken, the reader will say where.
    return start[end : end + 1] in ("", "{", "[", "]")


def read_json(
    text: TextIO, name: str, columns: DataColumns, note: Callable[[str], None]
) -> tuple[str, Records]:
    """What the records' numbers count, and the records."""
    start = _start(text)
    values = _Scanner(text, name).values() if _is_spread(start) else _by_line(text, name)
    try:
        first = list(islice(values, 1))
    except TooLarge:
        if _NESTED.match(start) and (rows := _large_table(text, name, columns, note)):
            return "record", _records(enumerate(rows, 1), columns)
        raise
    first += islice(values, 1)
    is_alone = len(first) == 1 and start.startswith("{")
    if is_alone and (rows := table_rows(first[0][1], name, columns, note)):
        return "record", _records(enumerate(rows, 1), columns)
    return "line", _records(chain(first, values), columns)


def _start(text: TextIO) -> str:
    """The first block of the file, from its first value."""
    start = text.read(_BLOCK)
    text.seek(0)
    return start[_skip(start, 0) :]


def _is_spread(start: str) -> bool:
    """Whether the file is other than one value a line."""
    if _SPREAD.match(start):
        return not _LIST_A_LINE.match(start)
    try:
        return "\n" in start[: _DECODER.raw_decode(start)[1]]
    except (ValueError, RecursionError) as error:
        # A broken row fails soon; a long value fails only where `start` ends.
        parsed = start[: getattr(error, "pos", 0)]
        return sum(bool(line.strip()) for line in parsed.split("\n")) > 100


def _records(values: Iterable[tuple[int, Any]], columns: DataColumns) -> Records:
    for number, value in values:
        if isinstance(value, BadRow):
            yield SourceRecord(number, value)
        else:
            yield from (checked(number, row) for row in unwrapped(value, columns))


def _large_table(
    text: TextIO, name: str, columns: DataColumns, note: Callable[[str], None]
) -> list[Any] | None:
    """The rows of an object that is too large for a record, if it is a table and the whole file."""
    text.seek(0)
    whole = text.read(MAX_TABLE_CHARACTERS + 1)
    if len(whole) > MAX_TABLE_CHARACTERS:
        raise SnugfitError(
            f"{name} starts with a JSON object that is too large for a record, and is over the "
            f"limit of {MAX_TABLE_CHARACTERS:,} characters for a table; save it as JSON Lines."
        )
    try:
        value, end = _DECODER.raw_decode(whole, _skip(whole, 0))
        rows = table_rows(value, name, columns, note) if _skip(whole, end) == len(whole) else None
        for number, row in enumerate(rows or (), 1):
            if len(str(row)) > MAX_RECORD_CHARACTERS:
                raise too_large(name, number, "record")
    except RecursionError:
        raise SnugfitError(f"{name}: {too_deep()}.") from None
    except ValueError as error:
        raise _invalid(name, getattr(error, "lineno", 1), error) from None
    return rows


def _invalid(name: str, line: int, error: ValueError) -> SnugfitError:
    return SnugfitError(f"{name}, line {line}: not valid JSON ({_reason(error)}); repair it.")


def _parse(text: str, what: str) -> Any:
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise too_deep() from None
    except ValueError as error:
        raise BadRow(f"{what} is not valid JSON ({_reason(error)})") from None


def _reason(error: ValueError) -> str:
    if isinstance(error, json.JSONDecodeError):
        return f"{error.msg.removesuffix(' at')} at column {error.colno}"
    return "a number is too long"


def _skip(text: str, position: int) -> int:
    filler = _FILLER.match(text, position)
    return filler.end() if filler else position


def _by_line(text: TextIO, name: str) -> Iterator[tuple[int, Any]]:
    for number, line in lines(text, name):
        line = line.strip()
        if line and not line.startswith("//"):
            try:
                yield number, _parse(line.removesuffix(","), "it")
            except BadRow as fault:
                yield number, fault


class _Scanner:
    """The values of a top-level array, or of a series of objects, through a sliding buffer."""

    def __init__(self, text: TextIO, name: str) -> None:
        self._text, self._name = text, name
        self._buffer, self._position, self._line = "", 0, 1

    def values(self) -> Iterator[tuple[int, Any]]:
        in_array = False
        while character := self._peek():
            if character == ("]" if in_array else "["):
                in_array = not in_array
                self._move_to(self._position + 1)
            else:
                yield self._line, self._value()
        if in_array:
            raise SnugfitError(f"{self._name}, line {self._line}: the file is cut short; no ']'.")

    def _peek(self) -> str:
        while True:
            if len(self._buffer) - self._position < 1024:
                self._read_more()
            end = _skip(self._buffer, self._position)
            if end == self._position:
                return self._buffer[end : end + 1]
            self._move_to(end)

    def _value(self) -> Any:
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except RecursionError:
                raise SnugfitError(f"{self._name}, line {self._line}: {too_deep()}.") from None
            except ValueError as error:
                at = getattr(error, "pos", self._position)
                line = self._line + self._buffer.count("\n", self._position, at)
                if len(self._buffer) - at < 16 or str(error).startswith("Unterminated"):
                    if len(self._buffer) - self._position > MAX_RECORD_CHARACTERS:
                        raise too_large(self._name, self._line) from None
                    if self._read_more():
                        continue
                # Past a fault in an array there is no telling where the next record starts.
                raise _invalid(self._name, line, error) from None
            if end - self._position > MAX_RECORD_CHARACTERS:
                raise too_large(self._name, self._line)
            self._move_to(end)
            return value

    def _read_more(self) -> bool:
        rest = self._buffer[self._position :]
        more = self._text.read(max(_BLOCK, len(rest)))  # Doubling keeps a long record linear.
        if more:
            self._buffer, self._position = rest + more, 0
        return bool(more)

    def _move_to(self, position: int) -> None:
        self._line += self._buffer.count("\n", self._position, position)
        self._position = position
