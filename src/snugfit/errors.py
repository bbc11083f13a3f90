"""The one error that users are meant to read, and the wordings that many modules share."""

from collections.abc import Sequence
from pathlib import Path


class SnugfitError(Exception):
    """Bad input or an impossible request.

    The message is a sentence on one line: the cause, then what to do. It lacks a full stop only
    where it ends in something to copy, or in another library's words.
    """


def unreadable(path: Path, error: Exception) -> SnugfitError:
    return SnugfitError(f"Cannot read {path}: {reason_of(error)}.")


def reason_of(error: Exception) -> str:
    """The `strerror` of an error that has one, which leaves out the errno and the path."""
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


def listed(items: Sequence[str], most: int = 5) -> str:
    """The first few items, and a count of the rest."""
    shown = ", ".join(items[:most])
    return f"{shown} and {len(items) - most:,} more" if len(items) > most else shown


def quoted(names: Sequence[str]) -> str:
    return listed([repr(name[:60]) for name in names], 20)


def install_line(extra: str) -> str:
    return f"pip install 'snugfit[{extra}]'"
