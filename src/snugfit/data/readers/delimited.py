"""CSV and TSV, with whichever separator the file really has."""

import csv
import io
import re
from collections import Counter, deque
from collections.abc import Iterator
from itertools import islice
from typing import Self, TextIO

from snugfit.data.columns import DataColumns
from snugfit.data.readers.characters import lines
from snugfit.data.readers.header import SAMPLE_ROWS, Row, filled, find_header, sound_rows
from snugfit.data.readers.records import MAX_RECORD_CHARACTERS, BadRow, too_large

_SEPARATORS = ",;\t|"


def starts_as_table(text: TextIO, columns: DataColumns) -> bool:
    """Spreadsheets also save tables as .txt; a familiar header or a named column says so."""
    line = text.read(1 << 16).lstrip("\n").partition("\n")[0]
    text.seek(0)
    for separator in _SEPARATORS:
        cells = [cell.strip(' "') for cell in line.split(separator)]
        if separator == "\t" and len(cells) > 1 and columns.given:
            return True
        # Prose has commas too, but it has phrases between them.
        is_prose = separator != "\t" and any(len(cell.split()) > 2 for cell in cells)
        if not is_prose and find_header([cells], columns)[0] == 2:
            return True
    return False


def delimited_rows(text: TextIO, name: str, usual: str, columns: DataColumns) -> Iterator[Row]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    start = text.read(1 << 18)
    text.seek(0)
    source = lines(text, name)
    if declared := re.match(r'"?sep=(.)"?\n', start):  # Excel's own way to say it.
        separator = declared[1]
        next(source)
    else:
        separator = max(usual + _SEPARATORS, key=lambda mark: _fitness(start, name, mark, columns))
    return _rows(source, name, separator, start)


def _fitness(start: str, name: str, separator: str, columns: DataColumns) -> tuple[int, float]:
    """A familiar header counts most, then the share of rows that split alike."""
    source = lines(io.StringIO(start), name)
    rows = list(islice(_rows(source, name, separator, start), SAMPLE_ROWS))
    grid = list(sound_rows(rows).values())
    score, top = find_header(grid, columns)
    if score and len(grid[top]) == 1:
        return score, 0
    widths = Counter(len(cells) for cells in grid if len(filled(cells)) > 1)
    broken = sum(isinstance(row.cells, BadRow) for row in rows)
    share = max(widths.values(), default=0) / max(len(grid) + broken, 1)
    return score, share if share >= 0.5 else 0


def _is_padded(start: str, separator: str) -> bool:
    """Whether a space follows nearly every separator; otherwise one may be indentation."""
    return start.count(separator + " ") > 0.9 * start.count(separator)


def _rows(
    source: Iterator[tuple[int, str]], name: str, separator: str, start: str
) -> Iterator[Row]:
    buffer, padded = _LineBuffer(source, name), _is_padded(start, separator)
    # Many TSVs quote nothing, and a cell may start with a quote. A doubled quote rules that out.
    may_be_unquoted = separator == "\t" and not re.search(r'[\n\t]"[^"]+""', start)
    reader = csv.reader(buffer, delimiter=separator, skipinitialspace=padded, strict=True)
    while True:
        buffer.start_row()
        try:
            cells = next(reader, None)
        except csv.Error:
            number, line = buffer.give_back_all_but_first()
            if separator == "\t":
                yield Row(number, line.rstrip("\n").split("\t"))
            else:
                yield Row(number, BadRow("a quote is unclosed, or not doubled inside a cell"))
            continue
        if cells is None:
            return
        if may_be_unquoted and len(buffer.taken) > 1 and _swallows_rows(buffer.taken, cells):
            last = buffer.taken[-1][0]
            fault = (
                f"its quote closes on line {last}, so these lines may be one row or several "
                "(if they are one, save the table as CSV or JSON Lines)"
            )
            yield Row(buffer.give_back_all_but_first()[0], BadRow(fault))
        else:
            yield Row(buffer.taken[0][0], cells)


def _swallows_rows(taken: list[tuple[int, str]], cells: list[str]) -> bool:
    """Whether the lines of a quoted cell would also be rows of a TSV that quotes nothing."""
    grid = [line.split("\t") for _, line in taken if line.strip()]
    is_row = [len(split) == len(grid[0]) and len(filled(split)) > 1 for split in grid]
    mostly_rows = is_row[0] and is_row[-1] and 2 * sum(is_row) > len(is_row)
    return mostly_rows and any("\t" in cell for cell in cells)


class _LineBuffer:
    """Lines for the csv module that can be taken back: an unclosed quote costs only its row."""

    def __init__(self, source: Iterator[tuple[int, str]], name: str) -> None:
        self._source, self._name = source, name
        self._returned: deque[tuple[int, str]] = deque()
        self.start_row()

    def start_row(self) -> None:
        self.taken: list[tuple[int, str]] = []
        self._size = 0

    def give_back_all_but_first(self) -> tuple[int, str]:
        self._returned.extendleft(reversed(self.taken[1:]))
        return self.taken[0]

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        number, line = self._returned.popleft() if self._returned else next(self._source)
        self.taken.append((number, line))
        self._size += len(line)
        if self._size > MAX_RECORD_CHARACTERS:
            raise too_large(self._name, self.taken[0][0])
        return line
