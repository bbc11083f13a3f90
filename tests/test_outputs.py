"""No command loses what is the user's, or writes what they would not share."""

import errno
import os
import shutil
import stat
from pathlib import Path

import pytest
from tiny_models import edit_json

import snugfit
from snugfit import SnugfitError

pytestmark = pytest.mark.slow

SECRET = "account 4711"
QUICK = {"steps": 2, "rank": 2, "precision": "fp32"}


@pytest.fixture(autouse=True)
def desk(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(tiny_model, "base")
    rows = "".join(f"{SECRET} {n},answer {n % 2}\n" for n in range(24))
    Path("data.csv").write_text("prompt,response\n" + rows)


def contents(folder):
    files = (path for path in Path(folder).rglob("*") if path.is_file() and path.name != ".lock")
    return {path.relative_to(folder): path.read_bytes() for path in files}


def test_no_command_replaces_the_base_of_its_input():
    snugfit.finetune("base", "data.csv", "full", method="full", steps=1)
    snugfit.export("base", "exported")
    snugfit.quantize("base", "small")
    Path("links").mkdir()
    for file in Path("exported").iterdir():
        Path("links", file.name).symlink_to(file.resolve())
    for base, command in {
        "full": lambda run: snugfit.finetune(run, "data.csv", "full", overwrite=True),
        "exported": lambda run: snugfit.export(run, "exported", overwrite=True),
        "links": lambda run: snugfit.export(run, "exported", overwrite=True),
        "small": lambda run: snugfit.quantize(run, "small", overwrite=True),
    }.items():
        snugfit.finetune(base, "data.csv", f"on-{base}", **QUICK)
        before = contents(".")
        with pytest.raises(SnugfitError, match="would replace the input"):
            command(f"on-{base}")
        assert contents(".") == before


def test_overwrite_replaces_only_an_output_of_the_same_kind():
    writers = {
        "eval.html": lambda to, **how: snugfit.eval("base", "data.csv", report=to, **how),
        "plan.html": lambda to, **how: snugfit.plan("base", report=to, **how),
        "plan.json": lambda to, **how: snugfit.plan("base", output=to, **how),
        "profile.json": lambda to, **how: snugfit.profile(
            "base", to, max_length=8, repeats=2, **how
        ),
        "model.gguf": lambda to, **how: snugfit.export("base", to, format="gguf", **how),
        "lora.gguf": lambda to, **how: snugfit.export(
            "run", to, format="gguf", adapter_only=True, **how
        ),
    }
    snugfit.finetune("base", "data.csv", "run", **QUICK)
    for name, write in writers.items():
        write(name)
        write(name, overwrite=True)
    Path("mine.csv").write_text("a,b\n")
    before = contents(".")
    for name, write in writers.items():
        for other in {*writers, "base/model.safetensors", "mine.csv", "run/report.html"} - {name}:
            with pytest.raises(SnugfitError, match="not an earlier output"):
                write(other, overwrite=True)
    assert contents(".") == before


@pytest.mark.parametrize("held_out", [0, 0.2])
@pytest.mark.parametrize("lr", [30, 1e9])
def test_a_run_that_diverges_leaves_the_one_that_it_was_to_replace(lr, held_out):
    options = QUICK | {"eval_fraction": held_out, "overwrite": True}
    snugfit.finetune("base", "data.csv", "run", **options | {"steps": 30, "lr": 0.01})
    snugfit.export("run", "tuned")
    before = contents("run")
    with pytest.raises(SnugfitError, match="lower --lr"):
        snugfit.finetune("tuned", "data.csv", "run", lr=lr, **options)
    assert contents("run") == before
    assert snugfit.generate("run", f"{SECRET} 1").outputs[0].text.startswith("answer")


def test_a_kill_at_any_moment_of_a_replacement_leaves_the_old_run_or_the_means_to_the_new(
    monkeypatch,
):
    snugfit.finetune("base", "data.csv", "run", method="full", steps=1, log="tensorboard")
    Path("run/notes.txt").write_text("mine")
    old, states = contents("run"), []

    def remembering(operation):
        def remember(*arguments, **keywords):
            if (state := contents("run")) not in states:
                states.append(state)
            return operation(*arguments, **keywords)

        return remember

    with monkeypatch.context() as patch:
        for name in ("replace", "rename", "unlink", "rmdir"):
            patch.setattr(os, name, remembering(getattr(os, name)))
        snugfit.finetune("base", "data.csv", "run", overwrite=True, samples=0, **QUICK)
    new, weights = contents("run"), Path("adapter_model.safetensors")
    assert len(states) > 20 and new[Path("notes.txt")] == b"mine"
    assert not {"model.safetensors", "tensorboard"} & {path.name for path in Path("run").iterdir()}
    for number, state in enumerate(states):
        is_whole = old.items() <= state.items()
        assert is_whole or new[weights] in state.values()
        if not is_whole or Path(".replacement/snugfit_run.json") in state:
            for name, content in state.items():
                Path(str(number), name).parent.mkdir(parents=True, exist_ok=True)
                Path(str(number), name).write_bytes(content)
            snugfit.finetune("base", "data.csv", str(number), resume=True, samples=0, **QUICK)
            found = contents(str(number))
            assert found.keys() == new.keys() and found[weights] == new[weights]


@pytest.mark.parametrize("again", ["resume", "overwrite"])
def test_the_users_files_in_a_run_stay(again):
    snugfit.finetune("base", "data.csv", "run", **QUICK)
    mine = ["checkpoints/best/state.json", "checkpoints/step-9/notes.txt", "tensorboard/plot.png"]
    for name in mine:
        Path("run", name).parent.mkdir(parents=True)
        Path("run", name).write_text("mine")
    snugfit.finetune("base", "data.csv", "run", **QUICK, **{again: True})
    assert [Path("run", name).read_text() for name in mine] == ["mine"] * 3


def test_the_users_files_stay_where_an_output_has_their_names():
    snugfit.finetune("base", "data.csv", "run", **QUICK)
    snugfit.quantize("base", "small")
    for name in ("run/config.json", "small/NOTICE.txt"):
        Path(name).write_text("mine")
    snugfit.finetune("base", "data.csv", "run", method="full", steps=1, overwrite=True)
    assert Path("run/config.json.1").read_text() == "mine"
    with pytest.raises(SnugfitError, match="not an earlier output"):
        snugfit.quantize("base", "small", overwrite=True)


def test_a_run_holds_rows_only_when_samples_are_asked_for():
    assert SECRET in snugfit.finetune("base", "data.csv", "run", **QUICK).samples[0].prompt
    assert not any(SECRET.encode() in each for each in contents("run").values())
    snugfit.finetune("base", "data.csv", "shown", samples=1, **QUICK)
    assert SECRET in Path("shown/report.html").read_text()


def test_exports_and_reports_hold_no_absolute_path_and_keep_the_licence(tmp_path):
    base, data, run = tmp_path / "base", tmp_path / "data.csv", tmp_path / "run"
    edit_json(base / "config.json", _name_or_path=str(base))
    edit_json(base / "tokenizer_config.json", name_or_path=str(base))
    kept = {"LICENSE.txt": "terms", "tokenizer.model": "pieces"}
    for name, text in kept.items():
        (base / name).write_text(text)
    snugfit.finetune(base, data, run, method="qlora", **QUICK)
    snugfit.finetune(base, data, "full", method="full", steps=1)
    (run / "LICENSE.txt").write_text("further terms")
    for _ in range(2):
        snugfit.quantize(run, "small", type="int8", for_export="compressed-tensors", overwrite=True)

    shared = tmp_path / "shared"
    sources = dict.fromkeys(["hf", "peft", "bitsandbytes", "gguf"], run)
    for kind, source in (sources | {"pytorch": "full", "compressed-tensors": "small"}).items():
        snugfit.export(source, shared / kind, format=kind)
        assert (shared / kind / "LICENSE.txt").read_text() == "terms"
        assert kind == "gguf" or (shared / kind / "tokenizer.model").read_text() == "pieces"
    assert (shared / "hf/ADAPTER_LICENSE.TXT").read_text() == "further terms"
    shutil.copytree("small", shared / "small")
    data.write_text(data.read_text() + "a prompt with no answer,\n")
    snugfit.eval([base, run], data, report=shared / "eval.html", skip_bad_rows=True)
    snugfit.plan(run, report=shared / "plan.html")
    shutil.copy(run / "report.html", shared)
    path = tmp_path.parent.name.encode()
    assert [name for name, content in contents(shared).items() if path in content] == []


def test_a_file_system_that_cannot_flush_a_folder_costs_nothing(monkeypatch):
    def fsync(descriptor):
        if stat.S_ISDIR(os.fstat(descriptor).st_mode):
            raise OSError(number, os.strerror(number))

    monkeypatch.setattr(os, "fsync", fsync)
    number = errno.EINVAL
    snugfit.finetune("base", "data.csv", "run", **QUICK)
    assert snugfit.export("run", "out").check.kl < 1e-9 and Path("out/config.json").is_file()
    number = errno.EIO
    with pytest.raises(SnugfitError, match="Input/output error"):
        snugfit.export("run", "other")
