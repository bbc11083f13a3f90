"""The `snugfit` command. Results go to stdout; notes, progress and errors go to stderr."""

import os
import signal
import sys
from collections.abc import Sequence
from contextlib import suppress

from snugfit.commands.cli.arguments import parse
from snugfit.commands.cli.terminal import command_output, one_line
from snugfit.errors import SnugfitError
from snugfit.signals import interrupted_by_sigterm
from snugfit.training.distributed.place import place

_FAILED, _BAD_ARGUMENTS = 1, 2
_SIGNALLED = 128  # shells add the number of the signal
_SIGPIPE = 13


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command and return its exit status."""
    status = _BAD_ARGUMENTS
    try:
        with command_output(), interrupted_by_sigterm():
            request = parse(sys.argv[1:] if arguments is None else arguments)
            status = _FAILED
            if isinstance(request, str):
                print(request)
                outcome = 0
            else:
                from snugfit.commands.cli.dispatch import run

                outcome = run(request)
            sys.stdout.flush()
        return outcome
    except KeyboardInterrupt as stop:
        if place().local_rank == 0:
            _tell(str(stop) or "Interrupted.")
        return _SIGNALLED + getattr(stop, "signal_number", signal.SIGINT)
    except BrokenPipeError:
        # Python flushes stdout once more on its way out, and would complain again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _SIGNALLED + _SIGPIPE
    except (SnugfitError, OSError) as error:
        _tell(f"error: {error}")
    except (MemoryError, RuntimeError) as error:
        if not (advice := _out_of_memory(error)):
            raise
        _tell(f"error: {advice}")
    return status


def _out_of_memory(error: Exception) -> str | None:
    """Advice if memory ran out, which PyTorch often reports as a plain RuntimeError."""
    if isinstance(error, MemoryError) or "allocate memory" in str(error):
        return "Out of memory; close other programs, or lower --memory or --max-length."
    if "out of memory" in str(error) or "CUBLAS_STATUS_ALLOC_FAILED" in str(error):
        return "The GPU is out of memory; close other programs that use it, or use --device cpu."
    return None


def _tell(message: str) -> None:
    with suppress(OSError):
        print(one_line(message), file=sys.stderr)
