"""The one error that users are meant to read, and the wordings that many modules share."""

from pathlib import Path


class SnugfitError(Exception):
    """Bad input or an impossible request.

    The message is a sentence on one line: the cause, then what to do. It lacks a full stop only
    where it ends in something to copy, or in another library's words.
    """


def unreadable(path: Path, error: Exception) -> SnugfitError:
    return SnugfitError(f"Cannot read {path}: {reason_of(error)}.")


def reason_of(error: Exception) -> str:
    """The system's words without their number and path; not every `OSError` has them."""
    return (getattr(error, "strerror", None) or str(error)).rstrip(".")


def install_line(extra: str) -> str:
    return f"pip install 'snugfit[{extra}]'"
