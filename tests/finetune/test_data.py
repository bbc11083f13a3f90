"""What a run trains on and holds out, and that a resumed one keeps to both."""

import shutil
from functools import partial

import pytest

import snugfit
from snugfit.checkpoints.run import read_record
from snugfit.commands.cli import main
from snugfit.data import hold_out

pytestmark = pytest.mark.slow


def test_a_folders_test_file_is_held_out(tune, data, tmp_path):
    (folder := tmp_path / "splits").mkdir()
    shutil.copy(data, folder / "train.jsonl")
    (folder / "test.csv").write_text("prompt,response\nnew,a\nnewer,b\nnewest,c\n")
    for options, held_out in [({}, 3), ({"eval_fraction": 0}, 3), ({"eval_fraction": 0.25}, 6)]:
        found = tune(data=folder, dry_run=True, **options)
        assert (found.examples, found.held_out_examples) == (24, held_out)


def test_a_run_resumes_with_the_length_and_the_draw_that_it_began_with(
    tune, rows, before_step, monkeypatch, tmp_path
):
    def fail():
        raise OSError("the power is off")

    rows += [row | {"prompt": row["prompt"].upper()} for row in rows]
    options = {"data": rows, "eval_fraction": 0.25, "save_every": 1}
    with monkeypatch.context() as patch, pytest.raises(OSError, match="power"):
        patch.setattr("snugfit.training.data.hold_out", partial(hold_out, exact=True))
        before_step(3, fail)
        tune(max_length=40, **options)
    began = read_record(tmp_path / "run")
    assert tune(resume=True, **options).steps == 4
    assert read_record(tmp_path / "run").data == began.data and began.data["truncated"]


def test_a_dry_run_shows_quoted_tokens_as_text(tiny_model, tmp_path, capsys):
    (tmp_path / "a.csv").write_text("prompt,response\nIs <|endoftext|> é?,yes<|endoftext|>\n")
    assert main(["finetune", str(tiny_model), str(tmp_path / "a.csv"), "--dry-run"]) == 0
    shown = capsys.readouterr().out
    assert "Is (as text: <|endoftext|>) é?\n\nAssistant:\n[[yes<|endoftext|>]]" in shown


def test_a_run_passes_on_how_it_read_special_tokens_but_not_its_encoding(tune, tmp_path):
    tune(special_tokens="text", encoding="ascii", steps=1)
    (tmp_path / "a.csv").write_text("prompt,response\né,a<|endoftext|>\n", encoding="utf-8")
    counts = [
        snugfit.eval(tmp_path / "run", tmp_path / "a.csv", special_tokens=mode).models[0].tokens
        for mode in (None, "auto")
    ]
    assert counts == [len("a<|endoftext|>") + 1, 2]
