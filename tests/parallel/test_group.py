"""What NCCL and other releases of PyTorch need, as far as one process on a CPU can show it."""

import pytest
import torch
import torch.distributed as dist
from torch import nn

from snugfit.training.distributed import sharding
from snugfit.training.distributed.process_group import ProcessGroup
from snugfit.training.distributed.rendezvous import rendezvous


def test_packed_bytes_can_be_sharded_as_pytorch_2_11_does_it(monkeypatch):
    fully_shard = sharding.fully_shard

    def older(module, **options):
        for each in module.parameters():
            nn.Parameter(each.detach()).requires_grad_(each.requires_grad)
        return fully_shard(module, **options)

    monkeypatch.setattr(sharding, "fully_shard", older)
    layer, cpu = nn.Linear(2, 2), torch.device("cpu")
    layer.codes = nn.Parameter(torch.zeros(4, dtype=torch.uint8), requires_grad=False)
    with rendezvous(cpu):
        sharding.Sharder(ProcessGroup(), cpu)(layer)
    assert [each.requires_grad for each in layer.parameters()] == [True, True, False]
    assert nn.Parameter(torch.zeros(1)).requires_grad


def test_a_process_takes_its_gpu_in_a_group_that_the_caller_made(monkeypatch):
    chosen = []
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    with rendezvous(torch.device("cpu")), rendezvous(torch.device("cuda", 1)):
        assert chosen == [torch.device("cuda", 1)]


def test_a_process_that_fails_on_a_gpu_does_not_wait_for_the_others(monkeypatch):
    start = dist.init_process_group
    monkeypatch.setattr(dist, "init_process_group", lambda _, **options: start("gloo", **options))
    monkeypatch.setattr(dist, "destroy_process_group", lambda: pytest.fail("NCCL would wait"))
    with pytest.raises(torch.OutOfMemoryError), rendezvous(torch.device("cuda")):
        raise torch.OutOfMemoryError
    assert not dist.is_initialized()
