"""Parquet and xlsx, through the `tables` extra."""

import datetime
import importlib
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice
from types import ModuleType
from typing import Any, BinaryIO

from snugfit.errors import SnugfitError, install_line
from snugfit.text.columns import Columns
from snugfit.text.readers.header import SAMPLE_ROWS, Row, filled, find_header
from snugfit.text.readers.records import BadRow, Records, checked


def read_parquet(stream: BinaryIO, name: str) -> Records:
    parquet = _extra("pyarrow.parquet", name)
    with _reading(name, "Parquet"):
        file = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
        batches = file.iter_batches(batch_size=256, use_threads=False)
        for number, row in enumerate((row for batch in batches for row in batch.to_pylist()), 1):
            yield checked(number, row)


def sheet_rows(
    stream: BinaryIO, name: str, columns: Columns, note: Callable[[str], None]
) -> Iterator[Row]:
    """The first sheet with a familiar header, or else the one with the most cells at its top."""
    openpyxl = _extra("openpyxl", name)

    def fitness(sheet: Any) -> tuple[int, int]:
        rows = islice(_rows(sheet), SAMPLE_ROWS)
        grid = [
            row.cells for row in rows if not isinstance(row.cells, BadRow) and filled(row.cells)
        ]
        score = find_header(grid, columns)[0]
        return score, 0 if score else sum(len(filled(cells)) for cells in grid)

    with _reading(name, "xlsx"):
        with warnings.catch_warnings(action="ignore"):  # They are about styles that we never read.
            book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
        sheet = max(book.worksheets, key=fitness)
        if others := [repr(other.title) for other in book.worksheets if other is not sheet]:
            note(f"{name}: read the sheet {sheet.title!r}, and not {', '.join(others)}.")
        yield from _rows(sheet)


def _rows(sheet: Any) -> Iterator[Row]:
    sheet.reset_dimensions()  # Some programs record a wrong size, which would hide rows.
    for number, cells in enumerate(sheet.iter_rows(), 1):
        yield Row(number, [_as_shown(cell) for cell in cells])


def _as_shown(cell: Any) -> str:
    """A cell as its author sees it: 7 in the format `000` is `007`."""
    value = cell.value
    if value is None or cell.data_type == "e":  # A formula's error is no text to train on.
        return ""
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, (int, float)):
        if not (style := re.fullmatch(r"(0+)(?:\.(0+))?(%?)", cell.number_format or "")):
            return f"{value:.15g}"
        digits, decimals, percent = len(style[1]), len(style[2] or ""), style[3]
        width = digits + decimals + bool(decimals)
        return f"{value * (100 if percent else 1):0{width}.{decimals}f}{percent}"
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date().isoformat()
    return re.sub(r"(_x000D_|\r)\n?", "\n", str(value))


def _extra(module: str, name: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError:
        raise SnugfitError(f"To read {name}, run: {install_line('tables')}") from None


@contextmanager
def _reading(name: str, kind: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The libraries let the errors of zip, XML and Thrift through.
        reason = str(error).partition("\n")[0]
        raise SnugfitError(f"{name} is not a readable {kind} file: {reason}") from error
