"""These run on a GPU, or else on a simulated one in a process that test_simulated_gpu.py starts."""

import os
from contextlib import contextmanager

import pytest
import torch

IS_SIMULATED = "SNUGFIT_SIMULATE_GPU" in os.environ

if IS_SIMULATED:
    import simulated_gpu
elif not torch.cuda.is_available():
    collect_ignore_glob = ["*"]


@pytest.fixture
def device():
    if not IS_SIMULATED:
        yield torch.device("cuda", 0)
        return
    with simulated_gpu.Running():
        yield simulated_gpu.DEVICE


@pytest.fixture
def waits(recwarn):
    """A context, whose list gains an entry for each time that the host waited for the device."""

    @contextmanager
    def watch():
        found, seen = [], simulated_gpu.waits if IS_SIMULATED else recwarn.list
        seen.clear()
        if not IS_SIMULATED:
            torch.cuda.set_sync_debug_mode("warn")
        try:
            yield found
        finally:
            if not IS_SIMULATED:
                torch.cuda.set_sync_debug_mode("default")
        found += [each for each in seen if IS_SIMULATED or "called a synchron" in str(each.message)]

    return watch


@pytest.fixture(params=["fp32", "fp16", "bf16"])
def precision(request):
    if request.param == "bf16" and not IS_SIMULATED and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("this GPU has no bf16")
    return request.param
