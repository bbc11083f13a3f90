"""What NCCL and other releases of PyTorch need, as far as one process on a CPU can show it."""

import torch
from torch import nn

from snugfit.parallel import sharding
from snugfit.parallel.group import process_group
from snugfit.parallel.team import Team


def test_packed_bytes_can_be_sharded_as_pytorch_2_11_does_it(monkeypatch):
    fully_shard = sharding.fully_shard

    def older(module, **options):
        for each in module.parameters():
            nn.Parameter(each.detach()).requires_grad_(each.requires_grad)
        return fully_shard(module, **options)

    monkeypatch.setattr(sharding, "fully_shard", older)
    layer, cpu = nn.Linear(2, 2), torch.device("cpu")
    layer.codes = nn.Parameter(torch.zeros(4, dtype=torch.uint8), requires_grad=False)
    with process_group(cpu):
        sharding.Sharder(Team(), cpu)(layer)
    assert [each.requires_grad for each in layer.parameters()] == [True, True, False]
    assert nn.Parameter(torch.zeros(1)).requires_grad
