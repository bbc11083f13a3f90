"""Bytes to characters: UTF-8, what a byte-order mark says, or the encoding that the user names."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import BinaryIO, TextIO

from snugfit.data.readers.records import (
    MAX_RECORD_CHARACTERS,
    BadRow,
    Records,
    SourceRecord,
    leaves,
    too_large,
)
from snugfit.errors import SnugfitError

SURROGATE = re.compile("[\ud800-\udfff]")

_BLOCK = 1 << 20
_BINARY_STARTS = (b"PK\x03\x04", b"PAR1\x15", b"%PDF-", b"\xd0\xcf\x11\xe0")
_UNDECODED = "\udcff"  # Stands for bytes that do not decode. Sound text has no lone surrogate.
codecs.register_error("snugfit.mark", lambda error: (_UNDECODED, error.end))

# What a wrong encoding leaves in the text, and the encodings to try. The last two are valid UTF-8.
_DAMAGE = {
    _UNDECODED: (
        "a damaged character",
        "Excel writes cp1252 for Western languages, cp1250 for Central European ones, cp1251 for "
        "Cyrillic, cp932 for Japanese, gbk for Chinese and cp949 for Korean",
    ),
    "\0": ("a null character", "UTF-16 without a byte-order mark is utf-16-le or utf-16-be"),
    "\x1b$": ("an ISO 2022 escape sequence", "for Japanese that is iso2022_jp"),
}


def open_text(stream: BinaryIO, name: str, encoding: str | None) -> TextIO:
    """Decode with every kind of line end as "\\n". A byte-order mark overrules `encoding`."""
    try:
        "".encode(encoding or "utf-8")
    except (LookupError, ValueError):
        raise SnugfitError(
            f"--encoding must name a text encoding, such as cp1252 or gbk, not {encoding!r:.60}."
        ) from None
    start = stream.read(64)
    stream.seek(0)
    if start.startswith(b"version https://git-lfs"):
        raise SnugfitError(f"{name} is a Git LFS pointer, not the data; run `git lfs pull`.")
    if start.startswith(_BINARY_STARTS):
        raise SnugfitError(f"{name} is not a text file; check that its extension is right.")
    if (marked := json.detect_encoding(start)) in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = marked
    return io.TextIOWrapper(stream, encoding or "utf-8", errors="snugfit.mark")


def find_damage(text: TextIO, name: str) -> SnugfitError | None:
    """The error for the first damaged line, if any.

    It is raised where there is more damage than a few broken rows explain, or where the header may
    be damaged: skipping rows is no cure for a wrong encoding.
    """
    first, count, line = None, 0, 1
    while block := text.read(_BLOCK) + text.readline(_BLOCK):
        found = [(block.index(sign), sign) for sign in _DAMAGE if sign in block]
        if found and first is None:
            position, sign = min(found)
            first = line + block.count("\n", 0, position), sign
        count += sum(block.count(sign) for _, sign in found)
        line += block.count("\n")
    text.seek(0)
    if first is None:
        return None
    number, sign = first
    error = SnugfitError(f"{name}, line {number}: {_explained(sign, text)}; if not, repair it.")
    if number == 1 or count > 1 + line // 100:
        raise error
    return error


def with_damage_as_bad_rows(records: Records, text: TextIO) -> Records:
    for number, fields in records:
        content = "\n".join(leaves(fields))
        sign = next((sign for sign in _DAMAGE if sign in content), None)
        yield SourceRecord(number, BadRow(_explained(sign, text)) if sign else fields)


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


def _explained(sign: str, text: TextIO) -> str:
    what, usual = _DAMAGE[sign]
    encoding = text.encoding.removesuffix("-sig").upper()
    return (
        f"it holds {what} when read as {encoding}. If the whole file is in another encoding, "
        f"name that with --encoding ({usual})"
    )
