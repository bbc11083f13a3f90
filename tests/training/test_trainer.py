import copy
import json
import math
import subprocess
import sys

import pytest
import torch
from torch import nn
from torch.nn import functional

from snugfit import SnugfitError, Trainer
from snugfit.training import scaler
from snugfit.training.trainer import MOST_SKIPS_IN_A_ROW


def network(*middle):
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), *middle, nn.Tanh(), nn.Linear(16, 5))


def batch(rows, seed=0):
    random = torch.Generator().manual_seed(seed)
    return torch.randn(rows, 6, generator=random), torch.randint(5, (rows,), generator=random)


def losses_of(model):
    return lambda b: functional.cross_entropy(model(b[0]), b[1], reduction="none")


def trainer_of(model, **settings):
    return Trainer(model, losses_of(model), **{"lr": 0.01, **settings})


def weights(model):
    return torch.cat([t.detach().flatten().float() for t in model.state_dict().values()])


@pytest.mark.parametrize("clip", [0.0, 0.1])
def test_steps_equal_torch_adamw_with_clipping(clip):
    ours, theirs = network(nn.LayerNorm(16)), network(nn.LayerNorm(16))
    trainer = trainer_of(ours, weight_decay=0.3, clip=clip)
    matrices = [p for p in theirs.parameters() if p.ndim > 1]
    vectors = [p for p in theirs.parameters() if p.ndim == 1]
    groups = [{"params": matrices, "weight_decay": 0.3}, {"params": vectors, "weight_decay": 0}]
    optimizer = torch.optim.AdamW(groups, lr=0.01, foreach=False)
    for seed in range(25):
        step = trainer.step([batch(9, seed)])
        loss = losses_of(theirs)(batch(9, seed)).mean()
        optimizer.zero_grad()
        loss.backward()
        norm = nn.utils.clip_grad_norm_(theirs.parameters(), clip or math.inf)
        optimizer.step()
        assert (step.loss, step.grad_norm) == pytest.approx((loss.item(), norm.item()), rel=1e-4)
    torch.testing.assert_close(weights(ours), weights(theirs))


@pytest.mark.parametrize("schedule", ["cosine", "linear", "constant"])
def test_schedule_follows_transformers_after_a_warm_up_that_wastes_no_step(schedule):
    from transformers import get_scheduler

    optimizer = torch.optim.SGD(network().parameters(), lr=0.01)
    peer = get_scheduler(schedule, optimizer, num_warmup_steps=4, num_training_steps=12)
    trainer = trainer_of(network(), schedule=schedule, warmup=4, steps=12)
    rates = [trainer.step([batch(2)]).lr for _ in range(12)]
    assert rates[:4] == pytest.approx([0.0025, 0.005, 0.0075, 0.01])
    assert rates[4:] == pytest.approx([0.01 * peer.lr_lambdas[0](done) for done in range(4, 12)])


@pytest.mark.parametrize("sizes", [(1, 50), (50, 1), (17, 0, 1, 33), (1,) * 51])
def test_any_split_of_a_batch_gives_the_same_update(sizes):
    whole, split = network(), network()
    x, y = batch(51)
    expected = trainer_of(whole).step([(x, y)])
    step = trainer_of(split).step(zip(x.split(sizes), y.split(sizes), strict=True))
    assert (step.loss, step.grad_norm) == pytest.approx((expected.loss, expected.grad_norm), 1e-5)
    torch.testing.assert_close(weights(split), weights(whole))


@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.bfloat16), ("fp16", torch.half)])
def test_mixed_precision_computes_in_16_bits_and_reports_unscaled_gradients(precision, dtype):
    model, seen = network(), []
    model.register_forward_hook(lambda _module, _input, output: seen.append(output.dtype))
    step = trainer_of(model, precision=precision).step([batch(20)])
    assert step.grad_norm == pytest.approx(trainer_of(network()).step([batch(20)]).grad_norm, 0.02)
    assert seen == [dtype]
    assert {p.dtype for p in model.parameters()} == {torch.float32}


def test_a_16_bit_weight_gathers_updates_too_small_for_it():
    model = nn.Linear(1, 1, bias=False, dtype=torch.bfloat16)
    nn.init.ones_(model.weight)
    trainer = Trainer(model, model, lr=1e-3, weight_decay=0)  # bf16 steps by 4e-3 below 1
    for _ in range(100):
        trainer.step([torch.ones(1, dtype=torch.bfloat16)] * 2)
    assert model.weight.item() == pytest.approx(0.9, abs=4e-3)


def test_transposed_frozen_and_unused_parameters():
    plain, odd = network(), network()
    odd[0].weight = nn.Parameter(odd[0].weight.detach().T.contiguous().T)
    odd.unused = nn.Parameter(torch.ones(2, 2))
    for model in (plain, odd):
        model[-1].requires_grad_(False)
        trainer_of(model).step([batch(4), batch(3)])
    torch.testing.assert_close(odd[0].weight, plain[0].weight)
    assert torch.equal(odd[-1].weight, network()[-1].weight)
    assert torch.equal(odd.unused, torch.ones(2, 2))


def saved_scale(trainer, folder):
    trainer.save(folder)
    return json.loads((folder / "state.json").read_text())["scaler"]["scale"]


def test_an_inf_in_fp16_skips_the_step_and_halves_the_scale(tmp_path, monkeypatch):
    monkeypatch.setattr(scaler, "GROWTH_INTERVAL", 3)
    model = network()
    trainer = trainer_of(model, precision="fp16")
    before, scale = weights(model), saved_scale(trainer, tmp_path / "a")
    x, y = batch(4)
    x[0, 0] = math.inf
    step = trainer.step([batch(4), (x, y)])
    assert (step.skipped, step.grad_norm, trainer.steps_skipped) == (True, None, 1)
    assert torch.equal(weights(model), before)
    assert saved_scale(trainer, tmp_path / "b") == scale / 2
    assert not any(trainer.step([batch(4)]).skipped for _ in range(3))
    assert weights(model).isfinite().all()
    assert saved_scale(trainer, tmp_path / "c") == scale


def test_a_finite_loss_with_nan_gradients_is_skipped_and_many_stop_the_run():
    model = network()
    trainer = Trainer(model, lambda b: (model(b[0]) * 0).sqrt() + 1, lr=0.01)
    for _ in range(MOST_SKIPS_IN_A_ROW - 1):
        step = trainer.step([batch(3)])
        assert (step.loss, step.grad_norm, step.skipped) == (1.0, None, True)
    with pytest.raises(SnugfitError, match="in a row; lower --lr"):
        trainer.step([batch(3)])
    assert torch.equal(weights(model), weights(network()))


def test_nan_weights_are_never_saved(tmp_path):
    model = network()
    trainer = trainer_of(model)
    model[0].bias.data[0] = math.nan
    assert trainer.step([batch(2)]).loss is None
    with pytest.raises(SnugfitError, match="not saved"):
        trainer.save(tmp_path / "checkpoint")
    assert not list(tmp_path.iterdir())


def test_evaluation_is_a_mean_over_items_and_leaves_training_unchanged():
    def run(evaluating):
        model = network(nn.Dropout(0.5), nn.BatchNorm1d(16))
        trainer = Trainer(model, lambda b: losses_of(model)(b) * torch.rand(()), lr=0.01)
        for seed in range(3):
            if evaluating:
                trainer.evaluate([batch(5)])
            trainer.step([batch(8, seed)])
        return weights(model)

    assert torch.equal(run(evaluating=True), run(evaluating=False))
    model = network(nn.Dropout(0.5))
    x, y = batch(51)
    mean = functional.cross_entropy(copy.deepcopy(model).eval()(x), y).item()
    assert trainer_of(model).evaluate([(x[:1], y[:1]), (x[1:], y[1:])]) == pytest.approx(mean)


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_a_checkpoint_continues_bit_for_bit(tmp_path, precision, monkeypatch):
    monkeypatch.setattr(scaler, "GROWTH_INTERVAL", 2)

    def start():
        model = network(nn.Dropout(0.3), nn.BatchNorm1d(16))
        return model, trainer_of(model, steps=8, schedule="cosine", warmup=2, precision=precision)

    unbroken, first = start()
    for seed in range(8):
        if seed == 3:
            first.save(tmp_path / "checkpoint", {"row": 3})
        first.step([batch(8, seed)])
    resumed, second = start()
    assert second.load(tmp_path / "checkpoint") == {"row": 3}
    for seed in range(3, 8):
        second.step([batch(8, seed)])
    assert torch.equal(weights(resumed), weights(unbroken))


def test_a_foreign_newer_or_damaged_checkpoint_is_refused(tmp_path):
    trainer, folder = trainer_of(network()), tmp_path / "checkpoint"
    trainer.save(folder)
    with pytest.raises(SnugfitError, match="exists"):
        trainer.save(folder)
    with pytest.raises(SnugfitError, match="another model"):
        trainer_of(nn.Linear(6, 5)).load(folder)
    (folder / "tensors.safetensors").write_bytes(b"cut")
    with pytest.raises(SnugfitError, match="damaged"):
        trainer.load(folder)
    (folder / "state.json").write_text('{"version": 99}')
    with pytest.raises(SnugfitError, match="upgrade"):
        trainer.load(folder)


@pytest.mark.parametrize(
    "settings", [{"lr": -1}, {"schedule": "cosine"}, {"schedule": "x"}, {"precision": "fp8"}]
)
def test_bad_arguments_are_named(settings):
    with pytest.raises(SnugfitError, match=next(iter(settings))):
        trainer_of(network(), **settings)


@pytest.mark.slow
def test_a_step_does_not_import_dynamo():
    program = """
import sys, torch, snugfit
model = torch.nn.Linear(2, 2)
snugfit.Trainer(model, model, lr=0.1, precision="bf16").step([torch.ones(2)])
assert "torch._dynamo" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)
