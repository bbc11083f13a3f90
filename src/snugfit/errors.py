"""The one error that users are meant to read."""


class SnugfitError(Exception):
    """Bad input or an impossible request. The message is one line: the cause, then what to do."""
