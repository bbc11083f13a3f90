"""Bytes to characters, whichever way the file was saved."""

import codecs
import io
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from snugfit.errors import SnugfitError
from snugfit.text.readers.records import MAX_RECORD_CHARACTERS, too_large

_BLOCK = 1 << 20
_MARKS = (  # UTF-32's little-endian mark starts with UTF-16's, so it goes first.
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
    (codecs.BOM_UTF8, "utf-8-sig"),
)
_BINARY_STARTS = (b"PK\x03\x04", b"PAR1\x15", b"%PDF-", b"\xd0\xcf\x11\xe0")
SURROGATE = re.compile("[\ud800-\udfff]")


def open_text(stream: BinaryIO, name: str) -> TextIO:
    """Decode with every kind of line end as "\\n".

    A stray byte becomes a lone surrogate, so that it is reported with the row that holds it.
    """
    encoding = _detect_encoding(stream, name)
    stream.seek(0)
    return io.TextIOWrapper(stream, encoding, errors="surrogateescape")


def lines(text: TextIO, name: str) -> Iterator[tuple[int, str]]:
    """Numbered lines, without the code fence that a paste from a chat leaves around them."""
    number, fenced = 0, False
    while line := text.readline(MAX_RECORD_CHARACTERS + 1):
        number += 1
        if len(line) > MAX_RECORD_CHARACTERS:
            raise too_large(name, number)
        if number == 1 and re.fullmatch(r"```\w*\s*", line):
            fenced = True
        elif not (fenced and line.strip() == "```"):
            yield number, line.removeprefix("\ufeff")  # Files joined with `cat` keep their marks.


def _detect_encoding(stream: BinaryIO, name: str) -> str:
    block = stream.read(_BLOCK)
    for mark, encoding in _MARKS:
        if block.startswith(mark):
            return encoding
    if block.startswith(b"version https://git-lfs"):
        raise SnugfitError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`.")
    even, odd = block[::2].count(0), block[1::2].count(0)
    if block.startswith(_BINARY_STARTS) or min(even, odd) > max(len(block) // 16, 2):
        raise SnugfitError(f"{name} is not a text file; check that its extension is right.")
    if max(even, odd) > max(len(block) // 16, 2):
        return "utf-16-le" if odd > even else "utf-16-be"

    while block and block.isascii():
        block = stream.read(_BLOCK)
    decoded = (block + stream.read(_BLOCK)).decode("utf-8", "surrogateescape")
    invalid = len(SURROGATE.findall(decoded))
    valid = len(decoded) - len(decoded.encode("ascii", "ignore")) - invalid
    if valid >= invalid:
        return "utf-8"
    # Western text has an accent here and there; other scripts' code pages give runs of them.
    runs = [len(run) for run in re.findall(rb"[\x80-\xff]+", block)]
    if 2 * sum(run for run in runs if run >= 4) > sum(runs):
        raise SnugfitError(f"{name} is not UTF-8, UTF-16 or Windows-1252; save it as UTF-8.")
    return "cp1252"
