"""What `--device` means on this machine."""

import re
from functools import cache

import torch

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.progress import log

_TEGRA = {53, 62, 72, 87, 101}  # these chips share no binaries with the cards of their generation


def choose_device(requested: str) -> torch.device:
    if requested == "auto":
        requested = "cuda" if torch.cuda.is_available() else "cpu"
        # By the first card, so that all the processes of a run choose alike.
        if requested == "cuda" and (mismatch := _mismatch(torch.device("cuda", 0))):
            _warn_of_fallback(mismatch)
            requested = "cpu"
    try:
        device = torch.device(requested)
        module = torch.get_device_module(device)
    except RuntimeError as error:
        raise SnugfitError(f"Unknown device {requested!r}; try cpu, cuda or mps.") from error
    if not module.is_available() or (device.index or 0) >= module.device_count():
        raise SnugfitError(f"The device {requested} is not available here; try --device cpu.")
    if device.type == "cuda" and (mismatch := _mismatch(device)):
        raise SnugfitError(f"{mismatch}; install a build that has, or use --device cpu.")
    ops.warn_of_missing_kernels(device)
    return device


@cache
def _warn_of_fallback(mismatch: str) -> None:
    log.warning("%s, so the CPU is used; for the GPU, install a build that has.", mismatch)


def _mismatch(device: torch.device) -> str | None:
    """Why PyTorch cannot use an NVIDIA card. Trying a kernel instead would take memory on it."""
    built = re.findall(r"(sm|compute)_(\d+)(a?)", " ".join(torch.cuda.get_arch_list()))
    if not built:  # AMD's targets have other names, and PyTorch does not check them either
        return None
    major, minor = torch.cuda.get_device_capability(device)
    if any(_runs(kind, int(target), exact, 10 * major + minor) for kind, target, exact in built):
        return None
    return (
        f"PyTorch {torch.__version__} has no code for the {torch.cuda.get_device_name(device)} "
        f"(compute capability {major}.{minor})"
    )


def _runs(kind: str, target: int, exact: str, card: int) -> bool:
    """A binary runs on later cards of its generation, and PTX on all later ones."""
    if exact:  # as sm_90a, which uses instructions of that chip alone
        return card == target
    if kind == "compute":
        return card >= target
    if _TEGRA & {target, card}:
        return card == target
    return card >= target and card // 10 == target // 10
