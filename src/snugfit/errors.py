"""The one error that users are meant to read, and its advice about a missing extra."""


class SnugfitError(Exception):
    """Bad input or an impossible request.

    The message is a sentence on one line: the cause, then what to do. It lacks a full stop only
    where it ends in something to copy, or in another library's words.
    """


def install_line(extra: str) -> str:
    return f"pip install 'snugfit[{extra}]'"
