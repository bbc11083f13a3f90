import random

import psutil
import pytest
import torch

from snugfit import ops
from snugfit.ops.backends.buffers import Pool, empty


def test_a_block_is_reused_only_after_its_last_view_is_gone():
    pool = Pool()
    first = pool.empty(512, 512, torch.float32)
    address, view = first.data_ptr(), first[100:]
    del first
    second = pool.empty(512, 512, torch.float32)
    assert second.data_ptr() != address
    del view
    assert pool.empty(500, 1024, torch.bfloat16).data_ptr() == address


@pytest.mark.slow
def test_live_tensors_never_share_memory():
    pool, rng, live = Pool(), random.Random(0), {}
    for mark in range(200):
        live[mark] = pool.empty(rng.randint(1, 400), 256, torch.float32).fill_(mark)
        if len(live) > 5:
            del live[rng.choice(list(live))]
        assert all((tensor == key).all() for key, tensor in live.items())


def test_growing_batches_do_not_each_keep_a_block():
    pool = Pool()
    for rows in range(200, 2000, 50):
        pool.empty(rows, 256, torch.float32)
    assert sum(map(len, pool._idle.values())) == 1


def test_a_wide_tensor_keeps_its_block_from_narrow_ones():
    pool = Pool()
    narrow = pool.empty(512, 256, torch.float32)
    address = pool.empty(512, 512, torch.float32).data_ptr()
    assert pool.empty(512, 256, torch.float32).data_ptr() not in (address, narrow.data_ptr())


@pytest.mark.slow
def test_a_job_gives_its_buffers_back():
    resident = psutil.Process().memory_info
    with ops.releasing_buffers():
        empty(8192, 4096, torch.float32).fill_(1)
        held = resident().rss
    assert held - resident().rss > 100 << 20


def test_recomputation_draws_the_same_dropout_and_trains_without_an_input_gradient():
    layer = torch.nn.Sequential(torch.nn.Dropout(0.5), torch.nn.Linear(8, 8), torch.nn.Tanh())
    x, seen = torch.randn(5, 8), []
    for run in lambda y: layer(y), lambda y: ops.recompute(layer, y):
        torch.manual_seed(0)
        layer.zero_grad()
        run(run(x)).sum().backward()
        seen.append((layer[1].weight.grad, torch.rand(1)))
    torch.testing.assert_close(*seen)
