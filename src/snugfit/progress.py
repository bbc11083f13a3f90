"""Notes, warnings and progress bars, on the `snugfit` logger.

A library caller sees warnings only; the command turns on INFO, and with it the bars.
"""

import logging
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Protocol

log = logging.getLogger("snugfit")

_SECONDS_BETWEEN_LINES = 10.0


@contextmanager
def silenced(silent: bool) -> Iterator[None]:
    """Log only errors, as every process but rank 0 does."""
    level = log.level
    if silent:
        log.setLevel(logging.ERROR)
    try:
        yield
    finally:
        log.setLevel(level)


class Advance(Protocol):
    def __call__(self, amount: int = 1, status: str = "") -> None: ...


@contextmanager
def progress(
    label: str, total: int | None = None, unit: str = "it", done: int = 0
) -> Iterator[Advance]:
    """Yield a function that advances a bar, or logs a line now and then if stderr is piped."""
    from tqdm import tqdm

    style: dict[str, Any] = {"unit": unit, "unit_scale": unit == "B", "initial": done}
    if not total and unit != "B":
        style["bar_format"] = "{desc}: {n_fmt} [{elapsed}, {rate_fmt}{postfix}]"
    if log.isEnabledFor(logging.INFO) and sys.stderr.isatty():
        with tqdm(desc=label, total=total, leave=False, dynamic_ncols=True, **style) as bar:

            def draw(amount: int = 1, status: str = "") -> None:
                bar.set_postfix_str(status, refresh=False)
                bar.update(amount)

            yield draw
        return

    started = logged = time.monotonic()

    def write(amount: int = 1, status: str = "") -> None:
        nonlocal done, logged
        done += amount
        now = time.monotonic()
        if now - logged >= _SECONDS_BETWEEN_LINES:
            logged = now
            meter = tqdm.format_meter(
                done, total or 0, now - started, 0, label, postfix=status, **style
            )
            log.info("%s", meter)

    yield write
