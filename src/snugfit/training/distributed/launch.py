"""`--processes`: what `torchrun` does for one machine, but a failure comes back as one error."""

import logging
import os
import pickle
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, TypeVar

from snugfit import hardware
from snugfit.errors import SnugfitError
from snugfit.progress import log
from snugfit.signals import handling_signals
from snugfit.training.distributed.place import RENDEZVOUS, place
from snugfit.training.distributed.process_group import LostProcess, ProcessGroup

Result = TypeVar("Result")

_POLL_SECONDS = 0.02
# Once one has failed, the others get a moment to end by themselves, and then to clean up.
_STOPPING = ((2.0, subprocess.Popen.terminate), (20.0, subprocess.Popen.kill))


def needs_launching(group: ProcessGroup) -> bool:
    return group.size > place().processes


def threads_of_each(group: ProcessGroup) -> int:
    """`OMP_NUM_THREADS` counts for each process, as under torchrun."""
    asked = os.environ.get("OMP_NUM_THREADS", "")
    if asked.isdecimal() and int(asked):
        return int(asked)
    return max(hardware.usable_cpus() // group.per_node, 1)


def launch(
    group: ProcessGroup, command: Callable[[Any], Result], options: Any, remedy: str
) -> Result:
    """Run `command(options)` in each process of the group, and return rank 0's result."""
    with tempfile.TemporaryDirectory(prefix="snugfit-") as name, ExitStack() as stack:
        folder, workers = Path(name), list[subprocess.Popen[bytes]]()
        job = command, options, log.isEnabledFor(logging.INFO)
        try:
            (folder / "job").write_bytes(pickle.dumps(job))
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise SnugfitError(f"The rows cannot be sent to other processes ({error}).") from error

        received: list[int] = []

        def forward(number: int, _frame: object) -> None:
            if number == signal.SIGINT and number in received:
                raise KeyboardInterrupt  # kills them: one that is in a collective ignores signals
            received.append(number)
            for worker in workers:
                worker.send_signal(number)

        for rank in range(group.size):
            workers.append(stack.enter_context(_start(group, rank, folder)))
            stack.callback(workers[-1].kill)
        with handling_signals(forward):
            ended = list(_in_order_of_ending(workers))
        outcomes = {
            rank: _outcome(folder, rank, workers[rank].returncode, remedy) for rank in ended
        }
    # The first to fail for a reason of its own is the cause.
    failures = [each for each in outcomes.values() if isinstance(each, BaseException)]
    if failures:
        raise min(failures, key=lambda each: isinstance(each, LostProcess))
    return outcomes[0]


def _start(group: ProcessGroup, rank: int, folder: Path) -> subprocess.Popen[bytes]:
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    variables = {
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), loopback),
        **os.environ,
        **dict.fromkeys(("RANK", "LOCAL_RANK"), str(rank)),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(group.size)),
        RENDEZVOUS: str(folder / "rendezvous"),
        "OMP_NUM_THREADS": str(threads_of_each(group)),
        "PYTHONPATH": os.pathsep.join(sys.path),
    }
    # A worker ends when its stdin does, and has a session of its own so as to get each signal once.
    command = [sys.executable, "-P", "-m", "snugfit.commands.cli.worker", str(folder)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, env=variables, start_new_session=True)


def _in_order_of_ending(workers: list[subprocess.Popen[bytes]]) -> Iterator[int]:
    running, stopping, failed_at = dict(enumerate(workers)), list(_STOPPING), None
    while running:
        time.sleep(_POLL_SECONDS)
        for rank in [rank for rank, worker in running.items() if worker.poll() is not None]:
            if running.pop(rank).returncode and failed_at is None:
                failed_at = time.monotonic()
            yield rank
        if failed_at is not None and stopping and time.monotonic() - failed_at > stopping[0][0]:
            _, stop = stopping.pop(0)
            for worker in running.values():
                stop(worker)


def _outcome(folder: Path, rank: int, status: int, remedy: str) -> Any:
    if (path := folder / str(rank)).exists():
        return pickle.loads(path.read_bytes())  # only this user can write to the folder
    if status == -signal.SIGINT:
        return KeyboardInterrupt()
    fate = f"ended with status {status}"
    if status < 0:
        fate = f"was killed by signal {-status}"
    if status == -signal.SIGKILL:
        fate += ", perhaps for want of memory"
    return SnugfitError(f"Process {rank} {fate}; {remedy}.")
