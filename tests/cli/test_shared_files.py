"""What `convert`, `plan` and `profile` write is passed on, and must not tell where it was made."""

import shutil

import pytest

import snugfit

pytestmark = pytest.mark.slow

ROWS = [{"prompt": "sky", "response": "blue"}]


@pytest.mark.parametrize("kind", ["model", "run"])
def test_they_hold_no_absolute_path_and_keep_the_licence(tiny_model, tmp_path, kind):
    source = shutil.copytree(tiny_model, tmp_path / "model")
    (source / "USE_POLICY").write_text("Be kind.")
    if kind == "run":
        snugfit.finetune(source, ROWS, source := tmp_path / "run", steps=1, samples=0)
    (out := tmp_path / "out").mkdir()
    snugfit.convert(source, out / "megatron", to="megatron")
    snugfit.convert(out / "megatron", out / "hf", to="hf")
    plan = snugfit.plan(source, device="cpu", output=out / "plan.json", report=out / "plan.html")
    snugfit.profile(source, out / "profile.json", max_length=4, repeats=2, device="cpu")

    files = [path for path in out.rglob("*") if path.is_file()]
    assert [path for path in files if tmp_path.name.encode() in path.read_bytes()] == []
    assert (out / "hf/USE_POLICY").read_text() == "Be kind."
    assert str(source) in plan.command  # the one that is printed still runs from anywhere
