"""What a change to the kernels or the loop must not move: the loss curve and the peak memory."""

import json
import subprocess
import sys

import pytest
from tiny_models import save_tiny_model

from snugfit import ops

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(ops.kernels("cpu") == "reference", reason="no native kernels"),
]

# Of the reference path in fp32, on an 8-bit base.
CURVE = [6.6108, 5.0509, 3.9712, 3.2532, 2.6983, 2.4386, 2.1693, 1.9505, 1.7719, 1.7923]


def test_the_int8_loss_curve_follows_the_reference(tune, outcome, monkeypatch):
    options = {"steps": 10, "base_bits": 8, "eval_fraction": 0, "lr": 3e-3, "device": "cpu"}
    tune("int8", precision="int8", **options)
    monkeypatch.setenv("SNUGFIT_ISA", "reference")
    tune("reference", precision="fp32", **options)
    int8, reference = ([row["loss"] for row in outcome(name)[1]] for name in ("int8", "reference"))
    assert reference == pytest.approx(CURVE, rel=1e-3)
    assert int8 == pytest.approx(CURVE, rel=0.025)  # it strays by up to 1%


def test_the_peak_memory_is_a_little_under_the_prediction(tmp_path):
    """In a fresh process. Activations are about a quarter of the peak, more than the margin."""
    shape = {"hidden_size": 128, "intermediate_size": 2048, "num_hidden_layers": 8}
    model, data = save_tiny_model(tmp_path / "model", **shape), tmp_path / "data.json"
    data.write_text(json.dumps([{"prompt": str(n), "response": "x" * 100} for n in range(8)]))
    command = [sys.executable, "-m", "snugfit", "finetune", model, data, "-o", tmp_path / "run"]
    command += ["--steps=2", "--samples=0", "--eval-fraction=0", "--precision=int8", "--device=cpu"]
    subprocess.run(command, check=True)
    record = json.loads((tmp_path / "run/snugfit_run.json").read_text())
    predicted = record["execution"]["predicted_peak_bytes"]
    assert 0.85 * predicted < record["results"]["peak_memory_bytes"] <= predicted
