"""What is left when a tool or an extra is missing. `scripts/release` tries whole installs."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from programs import program
from tiny_models import edit_json, save_tiny_model

import snugfit


def test_without_a_compiler_the_build_goes_on_and_says_so(tmp_path):
    cmake = [program("cmake"), "-S", Path(__file__).parents[1], "-B"]
    env = os.environ | {"CXX": "no-such-compiler"}
    done = subprocess.run([*cmake, tmp_path, "-DSKBUILD=1"], env=env, capture_output=True)
    assert done.returncode == 0 and b"need a C++ compiler" in done.stderr


@pytest.mark.slow
def test_without_its_kernels_a_command_works_and_warns_once(tiny_model):
    script = """
import sys
sys.modules["snugfit._native"] = None
from snugfit.commands.cli import main
sys.exit(main(["info"]) or main(["generate", sys.argv[1], "Hello", "--max-new-tokens", "2"]))
"""
    command = [sys.executable, "-c", script, tiny_model]
    env = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and "the slow reference path" in done.stdout
    assert done.stderr.count("warning: The native kernels did not load") == 1


@pytest.mark.parametrize("extra", ["transformers", "tensorboard"])
def test_a_missing_extra_gives_its_install_line(extra, tmp_path, monkeypatch):
    model = save_tiny_model(tmp_path / "model")
    edit_json(model / "config.json", model_type="olmo" if extra == "transformers" else "llama")
    monkeypatch.setitem(sys.modules, extra, None)
    log = "tensorboard" if extra == "tensorboard" else None
    with pytest.raises(snugfit.SnugfitError, match=rf"pip install 'snugfit\[{extra}\]'"):
        snugfit.finetune(model, [{"text": "some words"}] * 4, tmp_path / "run", log=log)
