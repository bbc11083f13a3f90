"""What can be shown of the GPU's path without one. Each needs a process of its own."""

import os
import re
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

from snugfit.ops import backends

TESTS = Path(__file__).parent
needs_triton = pytest.mark.skipif(
    not (find_spec("triton") or os.environ.get("CI")), reason="Triton is not installed"
)


def run(*words, **variables):
    command, env = [sys.executable, *map(str, words)], os.environ | variables
    done = subprocess.run(command, capture_output=True, text=True, env=env, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
@needs_triton
@pytest.mark.skipif(torch.cuda.is_available(), reason="the tests in gpu/ run on the real one")
def test_the_gpus_tests_pass_on_a_simulated_one(tmp_path):
    options = "--tb=short", "-p", "no:cacheprovider", "--basetemp", tmp_path / "inner"
    report = run("-m", "pytest", TESTS / "gpu", *options, SNUGFIT_SIMULATE_GPU="1")
    assert " passed" in report and "skipped" not in report


@pytest.mark.slow
@needs_triton
@pytest.mark.parametrize(
    "target", ["80 bf16", "90 bf16 int3/64/zero_point iq4_nl/32 int8/channel/minimum", "75 fp16"]
)
def test_every_kernel_compiles(tmp_path, target):
    folder = Path(backends.__file__).parent / "triton"
    sources = "".join(path.read_text() for path in folder.glob("*.py"))
    launched = set(re.findall(r"\blaunch\(\s*(_\w+)", sources))
    compiled = run(TESTS / "compile_triton.py", *target.split(), TRITON_CACHE_DIR=str(tmp_path))
    assert set(compiled.split()) == launched != set()


def test_a_gpu_on_which_triton_fails_takes_the_reference_path(monkeypatch, caplog):
    monkeypatch.setattr(backends, "has_triton_target", lambda _: True)
    assert backends.kernels("meta") == "reference"  # there is no driver, or it has no such device
    assert "Triton does not run here" in caplog.text


@pytest.mark.parametrize(("has_bf16", "expected"), [(True, "bf16"), (False, "fp16")])
def test_a_gpu_computes_in_bf16_only_if_it_has_that(monkeypatch, has_bf16, expected):
    monkeypatch.setenv("SNUGFIT_ISA", "reference")
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda including_emulation: has_bf16)
    for asked in ("auto", "bf16", "int8"):
        assert backends.choose_precision(asked, "cuda", quantized=True) == expected
