import json
import os
import subprocess
import sys

import pytest
from tiny_models import save_tiny_model

import snugfit
from snugfit import SnugfitError
from snugfit.commands.cli import main

SMALL = {
    "hidden_size": 64,
    "intermediate_size": 256,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "vocab_size": 512,
}
QUICK = {"repeats": 2, "max_length": 16, "device": "cpu"}


def by_kind(profile, **setting):
    blocks = (b for b in profile.blocks if all(getattr(b, k) == v for k, v in setting.items()))
    return {block.kind: block for block in blocks}


@pytest.mark.slow
def test_each_setting_is_measured_from_a_config_alone(config):
    lists = {"micro_batch": [1, 2], "tp": "1,2", "precision": "fp32,bf16"}
    profile = snugfit.profile(config(**SMALL), method="lora", **lists, **QUICK)
    assert len(profile.blocks) == 5 * 8
    one = by_kind(profile, micro_batch=1, tp=1, precision="fp32")
    mlp = one["mlp"]
    assert mlp.layers == list(range(32))
    assert mlp.frozen_bytes == 3 * 64 * 256 * 2 + 64 * 4
    assert mlp.trained_bytes == 3 * 16 * (64 + 256) * 4
    # Its input, the gate and up projections, and three adapters' low-rank activations.
    assert mlp.saved_bytes == 16 * 4 * (64 + 2 * 256 + 3 * 16)
    assert mlp.transient_bytes >= 16 * 4 * 2 * 256  # the gradient of those projections
    assert min(mlp.forward_seconds, mlp.backward_seconds, mlp.recompute_seconds) > 0
    twice = by_kind(profile, micro_batch=2, tp=1, precision="fp32")
    assert twice["mlp"].saved_bytes == 2 * mlp.saved_bytes
    shard = by_kind(profile, micro_batch=1, tp=2, precision="fp32")
    for kind in ("embedding", "attention", "mlp", "head"):
        assert shard[kind].frozen_bytes == pytest.approx(one[kind].frozen_bytes / 2, rel=0.02)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["qlora", "full"])
@pytest.mark.parametrize(
    ("family", "settings", "kinds"),
    [
        ("gemma3_text", {"layer_types": ["sliding_attention", "full_attention"]}, "attention " * 2),
        ("olmo2", {}, "attention mlp"),
        ("gpt2", {}, "attention mlp"),
        ("mixtral", {"num_local_experts": 4}, "attention experts"),
        ("phi", {}, "layer"),
    ],
)
def test_other_families_are_profiled_and_planned(tmp_path, method, family, settings, kinds):
    model, path = save_tiny_model(tmp_path / "model", family, **settings), tmp_path / "p.json"
    (model / "model.safetensors").unlink()
    tp = "1,2" if family in ("mixtral", "olmo2") else 1
    profile = snugfit.profile(model, path, method=method, tp=tp, **QUICK)
    found = [block.kind for block in profile.blocks if block.tp == 1]
    assert all(found.count(kind) == kinds.split().count(kind) for kind in kinds.split())
    assert all(block.fits for block in profile.blocks) and profile.blocks[1].trained_bytes
    assert snugfit.plan(model, profile=path).method == method


@pytest.mark.slow
def test_a_block_that_does_not_fit_is_recorded_and_the_others_are_measured(
    config, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(snugfit.hardware, "free_memory", lambda: 4 << 20)
    model, path = config(**SMALL | {"vocab_size": 1 << 24}), tmp_path / "p.json"
    assert main(["profile", str(model), "-o", str(path), "--max-length", "16,4096"]) == 0
    assert "does not fit" in capsys.readouterr().out
    blocks = json.loads(path.read_text())["blocks"]
    fitted = {(block["kind"], block["length"]) for block in blocks if block["fits"]}
    assert {("attention", 16), ("mlp", 16), ("norm", 16)} <= fitted
    assert not fitted & {("embedding", 16), ("head", 16), ("mlp", 4096)}
    assert blocks[0]["frozen_bytes"] == 2 * 64 << 24
    with pytest.raises(SnugfitError, match="no embedding block that fitted"):
        snugfit.plan(model, profile=path)


def test_a_plan_adds_up_the_profiles_times(config, tmp_path):
    model, path = config(**SMALL), tmp_path / "p.json"
    snugfit.profile(model, path, method="lora", **QUICK)
    stored = json.loads(path.read_text())
    for block in stored["blocks"]:
        block.update(forward_seconds=1, backward_seconds=2, recompute_seconds=0.5)
        block.update(optimizer_seconds=0.25 * bool(block["trained_bytes"]))
    path.write_text(json.dumps(stored))

    def seconds(model, **pins):
        plan = snugfit.plan(model, profile=path, batch_size=4, max_length=16, micro_batch=1, **pins)
        return plan.strategies[0].step_seconds

    assert seconds(model) == pytest.approx(4 * 3 * (64 + 3) + 64 * 0.25)
    assert seconds(model, recompute_layers=5) - seconds(model) == pytest.approx(4 * 10 * 0.5)
    assert seconds(config(**SMALL, num_hidden_layers=2)) == pytest.approx(4 * 3 * 7 + 1)
    with pytest.raises(SnugfitError, match="whose blocks are not those of"):
        seconds(config())
    with pytest.raises(SnugfitError, match="measured on a CPU"):
        seconds(model, gpu="h100")
    times = {"forward_seconds": -1}, {"forward_seconds": 0}
    for change in (*times, {"length": 0}, {"saved_bytes": None}, {"kind": []}):
        path.write_text(json.dumps(stored | {"blocks": [stored["blocks"][0] | change]}))
        with pytest.raises(SnugfitError, match="is damaged"):
            seconds(model)


@pytest.mark.slow
def test_the_adapter_in_the_manual_works(config, tmp_path, pytestconfig):
    manual = (pytestconfig.rootpath / "docs/plan.md").read_text()
    (tmp_path / "mine.py").write_text(manual.split("```python\n")[1].split("```")[0])
    profile = snugfit.profile(config(**SMALL), adapter=tmp_path / "mine.py", **QUICK)
    assert [block.kind for block in profile.blocks] == ["embedding", "layer", "head"]
    assert profile.blocks[1].layers == [0, 1, 2, 3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": "1,3"}, "--tp 3 does not divide the 4 heads"),
        ({"micro_batch": "1,x"}, "--micro-batch must be whole numbers"),
        ({"precision": "fp8"}, "--precision must be among"),
        ({"targets": "query"}, "No layer matches"),
        ({"adapter": "nope"}, "auto, megatron or a Python file"),
        ({"max_length": 1 << 20, "micro_batch": 1 << 20}, "tokens in a micro-batch"),
    ],
)
def test_a_bad_request_is_explained(config, options, message):
    with pytest.raises(SnugfitError, match=message):
        snugfit.profile(config(**SMALL), **QUICK | options)


def test_a_model_that_does_not_run_in_blocks_is_explained(tmp_path, monkeypatch):
    monkeypatch.setattr("snugfit.planning.trial.Trial.forward", lambda _: [][0])
    with pytest.raises(SnugfitError, match=r"IndexError.*give an --adapter"):
        snugfit.profile(save_tiny_model(tmp_path, "bloom"), **QUICK)


@pytest.mark.slow
def test_under_torchrun_collectives_are_measured_and_planned_with(config, tmp_path):
    model, path = config(**SMALL), tmp_path / "p.json"
    launch = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 2"
    words = f"-m snugfit profile {model} -o {path} --max-length 16 --repeats 2 --device cpu --json"
    loopback = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [sys.executable, *launch.split(), *words.split()]
    done = subprocess.run(command, capture_output=True, text=True, env=loopback)
    assert done.returncode == 0, done.stderr
    stored = json.loads(done.stdout)
    assert stored | {"model": model.name} == json.loads(path.read_text())
    assert len({each["operation"] for each in stored["collectives"]}) == 5

    for each in stored["collectives"]:
        each["seconds"] = 1.0
    for each in stored["blocks"]:
        each["spread"] = 0
    path.write_text(json.dumps(stored))
    plan = snugfit.plan(model, profile=path, batch_size=1, max_length=16, tp=2, recompute="none")
    # Two sums each way in a layer, one in the embedding, and four in the head.
    assert plan.strategies[0].communication_seconds == pytest.approx(32 * 4 + 1 + 4)
