import pytest
import torch

from snugfit.ops.backends import native


@pytest.fixture(params=[name for name in native.ISAS if name != native.REFERENCE])
def isa(request, monkeypatch):
    """Each instruction set that this CPU has."""
    monkeypatch.setenv("SNUGFIT_ISA", request.param)
    return request.param


@pytest.fixture
def use_threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)
