"""The one error that users are meant to read, and its advice about a missing extra."""


class SnugfitError(Exception):
    """Bad input or an impossible request. The message is one line: the cause, then what to do."""


def install_line(extra: str) -> str:
    return f"pip install 'snugfit[{extra}]'"
