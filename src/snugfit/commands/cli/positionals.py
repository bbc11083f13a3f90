"""Positional arguments, with advice where one was probably meant for a flag."""

from collections.abc import Sequence
from pathlib import PurePath
from typing import Any, NamedTuple

from snugfit.errors import SnugfitError
from snugfit.options.declared import Declared
from snugfit.progress import log


class _Pair(NamedTuple):
    """A data flag and its path."""

    flag: str
    path: str

    @property
    def advice(self) -> str:
        return f"{self.flag} takes one path; repeat it for each"

    def is_like(self, word: str) -> bool:
        return PurePath(word).suffix == PurePath(self.path).suffix != ""


def positionals(
    words: list[str], fields: Sequence[Declared], line: Sequence[str]
) -> dict[str, Any]:
    """Assign `words` to the positional fields. `line` is the whole command line."""
    line = [part for word in line for part in (word.split("=", 1) if word[:2] == "--" else [word])]
    if line.count("--config") > 1:
        log.warning("Only the last --config is read.")
    followers, given = _after_data_flags(line, fields), dict[str, Any]()
    for field in fields:
        if not (field.option.positional and words):
            continue
        taken, words = (words, []) if field.is_list else (words[:1], words[1:])
        given[field.name] = taken if field.is_list else taken[0]
        if field.required and len(taken) == 1 and "--config" not in line:
            continue  # nothing else could fill the field
        for word in taken:
            # A test file that became training data would spoil a run with no other sign.
            if (pair := followers.get(word)) and (field.kind == "data" or pair.is_like(word)):
                log.warning("%s is taken as %s, since %s.", word, field.label, pair.advice)
    if words:
        pair = followers.get(words[0])
        advice = pair.advice if pair else "put text with spaces in quotes"
        raise SnugfitError(f"Unexpected argument {words[0]!r}; {advice}.")
    return given


def refuse_swallowed(given: dict[str, Any], fields: Sequence[Declared]) -> None:
    needed = [field for field in fields if field.option.positional and field.required]
    missing = [field.label for field in needed if field.name not in given and "config" not in given]
    for field in fields:
        if missing and field.kind == "names" and len(given.get(field.name, ())) > 1:
            raise SnugfitError(
                f"{field.label} takes every word after it; put {' and '.join(missing)} first."
            )


def _after_data_flags(words: Sequence[str], fields: Sequence[Declared]) -> dict[str, _Pair]:
    """Each word that follows a data flag and its path, as the rest of a shell's `*.csv` would."""
    flags = {f.label for f in fields if f.kind == "data" and not f.option.positional}
    triples = zip(words, words[1:], words[2:], strict=False)
    return {word: _Pair(name, path) for name, path, word in triples if name in flags}
