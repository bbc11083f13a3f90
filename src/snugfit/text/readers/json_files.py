"""JSON Lines and JSON arrays, told apart by content and read one record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain, islice
from typing import Any, Self, TextIO

from snugfit.errors import SnugfitError
from snugfit.text.readers.characters import lines
from snugfit.text.readers.records import (
    MAX_RECORD_CHARACTERS,
    BadRow,
    Record,
    Records,
    check_nesting,
    checked,
    too_deep,
    too_large,
)

_BLOCK = 1 << 18
_WRAPPERS = ("data", "rows", "records", "examples", "items", "train")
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


def read_json(text: TextIO, name: str) -> Records:
    start = text.read(_BLOCK)
    text.seek(0)
    spread = _SPREAD.match(start, _skip(start, 0))
    if _LIST_A_LINE.match(start):
        spread = None
    values = _Scanner(text, name).values() if spread else _by_line(text, name)
    first = list(islice(values, 2))
    if len(first) == 1 and not start.lstrip().startswith("["):
        first = [(number, row) for number, only in first for row in _transposed(only)]
    for number, value in chain(first, values):
        if isinstance(value, BadRow):
            yield Record(number, value)
        else:
            yield from (checked(number, item) for item in _unwrapped(value))


def _unwrapped(value: Any) -> list[Any]:
    """The records of `{"data": [...]}` or of a list, or else the value itself."""
    if isinstance(value, list) and value and isinstance(value[0], dict):
        is_turn = any(value[0].keys() >= keys for keys in ({"role", "content"}, {"from", "value"}))
        return [{"messages": value}] if is_turn else value
    if isinstance(value, dict):
        for key in _WRAPPERS:
            inner = value.get(key)
            if inner and isinstance(inner, list) and isinstance(inner[0], dict) and len(value) <= 2:
                return inner
    return [value]


def _transposed(value: Any) -> list[Any]:
    """The rows of a table stored by column, as pandas writes one, or else the value itself."""
    if not isinstance(value, dict) or not value:
        return [value]
    columns = list(value.values())
    if all(isinstance(c, dict) and c and all(map(str.isdecimal, c)) for c in columns):
        indices = dict.fromkeys(chain.from_iterable(columns))
        return [{name: column.get(i) for name, column in value.items()} for i in indices]
    if all(isinstance(c, list) and c and len(c) == len(columns[0]) for c in columns) and not any(
        isinstance(column[0], dict) for column in columns
    ):
        return [dict(zip(value, row, strict=True)) for row in zip(*columns, strict=True)]
    return [value]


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
                raise SnugfitError(
                    f"{self._name}, line {line}: not valid JSON ({_reason(error)}); repair it."
                ) from None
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
