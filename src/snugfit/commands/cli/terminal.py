"""Writing to a terminal or a pipe. Text from files and models cannot send control codes."""

import io
import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from snugfit.progress import log

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    """Spell out control characters other than tabs and line breaks."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r\n", "\n"))


def one_line(text: str) -> str:
    return printable(text).replace("\n", "\\n")


def highlighted(text: str) -> str:
    """Mark text in reverse video, or with brackets where there is no colour."""
    if sys.stdout.isatty() and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb":
        return f"\x1b[7m{text}\x1b[0m"
    return f"[[{text}]]"


class _Notes(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        from tqdm import tqdm  # its `write` keeps a note from landing on top of a bar

        label = "warning: " if record.levelno >= logging.WARNING else ""
        try:
            tqdm.write(label + printable(record.getMessage()), sys.stderr)
        except (OSError, RuntimeError):
            return  # a closed terminal, or a signal in mid-write, must not cost the run


@contextmanager
def command_output() -> Iterator[None]:
    """Show our notes on stderr, and keep the warnings of dependencies off it."""
    for name in ("HF_HUB_VERBOSITY", "TRANSFORMERS_VERBOSITY"):
        os.environ.setdefault(name, "error")
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")
    handler, level = _Notes(), log.level
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            if not sys.warnoptions:
                warnings.simplefilter("ignore")
            yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
