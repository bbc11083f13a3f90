"""This process's rank and the world size, from its launcher's environment variables."""

import os
from typing import NamedTuple

from snugfit.errors import SnugfitError

RENDEZVOUS = "SNUGFIT_RENDEZVOUS"  # a file, which `--processes` names in place of a port


class ProcessPlace(NamedTuple):
    rank: int
    processes: int
    local_rank: int
    processes_per_node: int


def place() -> ProcessPlace:
    known = os.environ.keys()
    if not ({"RANK", "WORLD_SIZE"} <= known and {"MASTER_ADDR", RENDEZVOUS} & known):
        return ProcessPlace(0, 1, 0, 1)
    rank, processes = _number("RANK", 0), _number("WORLD_SIZE", 1)
    return ProcessPlace(
        rank, processes, _number("LOCAL_RANK", rank), _number("LOCAL_WORLD_SIZE", processes)
    )


def _number(variable: str, default: int) -> int:
    text = os.environ.get(variable, str(default))
    if not text.strip().isdecimal():
        raise SnugfitError(f"The variable {variable} is {text!r}, where torchrun sets a number.")
    return int(text)
