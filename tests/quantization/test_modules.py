"""The methods on modules that Snugfit knows nothing about."""

import copy
import pickle

import pytest
import torch
from tiny_models import load_peer, save_tiny_model
from torch import nn

import snugfit
from snugfit import SnugfitError


@pytest.fixture
def network():
    torch.manual_seed(0)
    layers = nn.Linear(64, 128), nn.ReLU(inplace=True), nn.Dropout(0.1), nn.Linear(128, 96)
    return nn.Sequential(*layers, nn.GELU(), nn.Linear(96, 10, bias=False)).eval()


@pytest.fixture
def inputs():
    torch.manual_seed(1)
    return torch.randn(12, 8, 32, 16) @ torch.randn(16, 64) + 0.1 * torch.randn(12, 8, 32, 64)


def error(network, inputs, **options):
    small = snugfit.quantize_module(copy.deepcopy(network), **options)
    return ((small(inputs[-1]) - network(inputs[-1])).norm() / network(inputs[-1]).norm()).item()


def test_each_method_packs_the_layers_and_ranks_as_it_should(network, inputs):
    data = list(inputs[:-1])
    nearest, calibrated = error(network, inputs), error(network, inputs, data=data)
    assert 0 < error(network, inputs, method="dynamic") < 0.02 < calibrated < 0.7 * nearest < 0.2
    assert error(network, inputs, data=iter(data), bits_per_weight=4.5) < calibrated
    small = snugfit.quantize_module(network, override={"5": 16})
    assert isinstance(small[5], nn.Linear) and not small[0].training
    assert sum(each.nbytes for each in small[0].parameters()) == 64 * 128 * 4.5 / 8 + 4 * 128
    assert torch.equal(pickle.loads(pickle.dumps(small))(inputs[0]), small(inputs[0]))


@pytest.mark.parametrize("rank", [None, 4])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"type": "int3", "asymmetric": True},
        {"type": "int4", "group_size": "tensor"},
        {"type": "nf4"},
    ],
)
def test_a_converted_module_computes_what_the_trained_one_did(network, inputs, options, rank):
    wanted = network(inputs).detach()
    student = snugfit.prepare_qat(copy.deepcopy(network), rank=rank, **options).eval()
    before = (student(inputs[-1]) - wanted[-1]).norm()
    optimizer = torch.optim.Adam(student.parameters(), 2e-4)
    for step in range(60):
        optimizer.zero_grad()
        (student(inputs[step % 11]) - wanted[step % 11]).square().mean().backward()
        optimizer.step()
    faked, weight = student(inputs[-1]), student[0].weight
    assert (faked - wanted[-1]).norm() < 0.95 * before
    snugfit.convert_qat(student)
    assert torch.equal(student[0].weight, weight)
    torch.testing.assert_close(student(inputs[-1]), faked)


def test_a_transformers_model_keeps_its_tied_head(tmp_path):
    peer, ids = load_peer(save_tiny_model(tmp_path, "gpt2")), torch.randint(260, (4, 2, 50))
    wanted = peer(ids[0]).logits
    snugfit.prepare_qat(peer, type="int6", data=[{"input_ids": each} for each in ids])
    faked = peer(ids[0]).logits
    torch.testing.assert_close(snugfit.convert_qat(peer)(ids[0]).logits, faked, atol=1e-4, rtol=0)
    assert 0 < (faked - wanted).norm() < 0.1 * wanted.norm()
    assert peer.lm_head.weight is peer.transformer.wte.weight


def test_a_layer_that_is_used_twice_or_never_is_handled(inputs, caplog):
    shared, spare = nn.Linear(64, 64), nn.Identity()
    spare.unused = nn.Linear(64, 4)
    network = nn.Sequential(shared, shared, spare)
    snugfit.quantize_module(network, data=[inputs[0]], bits_per_weight=5)
    assert network[0] is network[1] is not shared and "never reached 2.unused" in caplog.text


def test_a_refusal_leaves_the_module_as_it_was(network):
    for options, message in [
        ({"method": "gptq"}, "needs `data`"),
        ({"bits_per_weight": 4}, "need `data`"),
        ({"group_size": 64}, "do not divide the 96 inputs of 5"),
        ({"method": "qat"}, "prepare_qat"),
        ({"data": [torch.full((2, 64), torch.nan)]}, "NaN"),
    ]:
        with pytest.raises(SnugfitError, match=message):
            snugfit.quantize_module(network, **options)
    assert type(network[0]) is nn.Linear
    with pytest.raises(SnugfitError, match="quantized or prepared already"):
        snugfit.quantize_module(snugfit.quantize_module(network))
