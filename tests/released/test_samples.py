"""What released versions stored must open for good. A new version adds a sample; none is remade."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import snugfit

RUN = {"steps": 3, "rank": 2, "lr": 0.01, "precision": "fp32", "samples": 0, "batch_size": 4}
LOSS_OF_THE_RUN = 3.769798


@pytest.fixture(autouse=True)
def _in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).with_name("samples"), tmp_path / "samples"))


def loss(model):
    return snugfit.eval(model, "data.jsonl", precision="fp32").models[0].loss


@pytest.mark.slow
def test_a_run():
    assert loss("run-1") == pytest.approx(LOSS_OF_THE_RUN, 1e-5)
    again = snugfit.finetune(
        "base", "data.jsonl", "run-1", eval_data="data.jsonl", resume=True, **RUN
    )
    assert (again.eval_loss_after, again.processes) == (pytest.approx(LOSS_OF_THE_RUN), 1)


@pytest.mark.slow
def test_a_stopped_run_ends_as_its_unbroken_twin_did(caplog):
    caplog.set_level("INFO")
    snugfit.finetune(
        "base", "data.jsonl", "stopped-run-1", eval_data="data.jsonl", resume=True, **RUN
    )
    assert "Resuming after step 1" in caplog.text
    assert loss("stopped-run-1") == pytest.approx(LOSS_OF_THE_RUN, 1e-4)


@pytest.mark.slow
def test_a_quantized_model():
    assert loss("quantized-1") == pytest.approx(5.205311, 1e-5)


@pytest.mark.slow
def test_a_stopped_quantization_aware_training(caplog):
    caplog.set_level("INFO")
    data = [{"text": f"parcel {n} is on its way"} for n in range(16)]
    options = {"steps": 3, "rank": 1, "precision": "fp32", "lr": 0.01, "type": "int8"}
    snugfit.quantize(
        "base", "stopped-1", method="qat", loss="data", data=data, resume=True, **options
    )
    assert "Resuming after step 2" in caplog.text
    assert loss("stopped-1") == pytest.approx(5.233968, 1e-4)


def test_a_quantized_module():
    module = snugfit.quantize_module(torch.nn.Sequential(torch.nn.Linear(64, 2)))
    module.load_state_dict(load_file("module-1.safetensors"))
    assert module(torch.linspace(-1, 1, 64)).tolist() == pytest.approx([0.239307, -0.669036], 1e-5)


def test_an_export_is_known_as_one():
    snugfit.export("base", "export-1", overwrite=True, verify=False)
    assert not Path("export-1/adapter_config.json").exists()


def test_a_converted_checkpoint():
    snugfit.convert("converted-1", "back", to="hf")
    ours, expected = (load_file(f"{name}/model.safetensors") for name in ("back", "base"))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_plan():
    converted = snugfit.convert("base", to="megatron", plan="plan-1.json", dry_run=True)
    assert (converted.tp, converted.pp) == (1, 2)


@pytest.mark.parametrize(("name", "bits"), [("profile-1.json", 4), ("profile-2.json", 8)])
def test_a_profile(name, bits):
    plan = snugfit.plan("base", profile=name, max_length=16)
    assert (plan.profiled, plan.base_bits) == (True, bits)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "expected"),
    [("run-2", 3.764193), ("export-2", LOSS_OF_THE_RUN), ("quantized-2", 3.794616)],
)
def test_a_model_of_version_2(name, expected):
    assert loss(name) == pytest.approx(expected, 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["run-1", "run-2"])
def test_a_runs_data_is_found_again(name, caplog):
    caplog.set_level("INFO")
    assert snugfit.quantize(name, "small").method == "gptq"
    assert f"the data that {name} was trained on" in caplog.text
