"""What a run trains on and holds out, and that a resumed one keeps to both."""

import shutil
from functools import partial

import pytest

from snugfit.files.run import read_record
from snugfit.text import hold_out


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
        patch.setattr("snugfit.verbs.finetune.data.hold_out", partial(hold_out, exact=True))
        before_step(3, fail)
        tune(max_length=40, **options)
    began = read_record(tmp_path / "run")
    assert tune(resume=True, **options).steps == 4
    assert read_record(tmp_path / "run").data == began.data and began.data["truncated"]
