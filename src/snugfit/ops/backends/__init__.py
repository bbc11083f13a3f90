"""Which backend, and which precision, suit a device."""

from types import ModuleType
from typing import cast

import torch
from torch import Tensor

from snugfit.ops.backends import cpu, native, reference
from snugfit.ops.specs import Precision
from snugfit.progress import log


def _level(device: torch.device | str) -> str:
    return native.level() if torch.device(device).type == "cpu" else native.REFERENCE


def backend(x: Tensor) -> ModuleType:
    """`cpu` or `reference`: modules with the same functions."""
    return cpu if x.is_cpu and native.level() != native.REFERENCE else reference


def kernels(device: torch.device | str) -> str:
    """The family of kernels in use: `avx512`, `avx2`, `neon`, `portable` or `reference`."""
    return _level(device).partition("-")[0]


def describe_kernels(device: torch.device | str) -> str:
    level = _level(device)
    if level != native.REFERENCE:
        threads = torch.get_num_threads()
        return f"native {level} kernels on {threads} thread{'s' * (threads > 1)}"
    if native.load_error and torch.device(device).type == "cpu":
        return f"the slow reference path, as the native kernels did not load ({native.load_error})"
    return f"the PyTorch reference path on {device}"


def choose_precision(
    requested: str, device: torch.device | str, quantized: bool, trains_base: bool = False
) -> Precision:
    """Resolve `auto` to the fastest precision that is safe for this device and base."""
    level = _level(device)
    has_int8 = level != native.REFERENCE and not trains_base
    if requested == "int8" and not has_int8:
        log.warning("int8 needs the native CPU kernels and a frozen base: using auto instead")
    elif requested != "auto":
        return cast(Precision, requested)
    # A base that was left in 16 bits was left so for accuracy: int8 would round it.
    if has_int8 and quantized and level != "portable":
        return "int8"
    if torch.device(device).type == "cuda":
        return "bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"
    return "bf16" if level == "avx512-bf16" else "fp32"
