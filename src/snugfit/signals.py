"""Ctrl-C, SIGTERM and a closed terminal: as an exception, or as a request that can wait."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from snugfit.progress import log


class Interrupted(KeyboardInterrupt):
    """A run stopped on a signal, after saving."""

    def __init__(self, message: str, signal_number: int) -> None:
        super().__init__(message)
        self.signal_number = signal_number

    def __reduce__(self) -> tuple[Any, ...]:
        return Interrupted, (str(self), self.signal_number)


@contextmanager
def handling_signals(handler: Callable[[int, Any], None], *numbers: int) -> Iterator[None]:
    """By default, all those that ask a process to stop."""
    if not numbers:
        numbers = signal.SIGINT, signal.SIGTERM
        if hasattr(signal, "SIGHUP") and signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # nohup
            numbers += (signal.SIGHUP,)
    if threading.current_thread() is not threading.main_thread():
        numbers = ()  # Python lets no other thread set a handler
    previous = {number: signal.signal(number, handler) for number in numbers}
    try:
        yield
    finally:
        for number, former in previous.items():
            signal.signal(number, signal.SIG_DFL if former is None else former)


def interrupted_by_sigterm() -> AbstractContextManager[None]:
    """So that a half-written output is removed, as after Ctrl-C."""

    def stop(number: int, _frame: object) -> None:
        raise Interrupted("Terminated.", number)

    return handling_signals(stop, signal.SIGTERM)


@contextmanager
def deferred_signals() -> Iterator[list[int]]:
    """Yield the list of signals received so far. A second Ctrl-C interrupts at once."""
    received: list[int] = []

    def note(number: int, _frame: object) -> None:
        if number == signal.SIGINT and number in received:
            raise KeyboardInterrupt
        received.append(number)
        if number == signal.SIGINT:
            log.info("Saving after this step; press Ctrl-C again to stop without saving.")

    with handling_signals(note):
        yield received
