"""Which files of a folder each command reads."""

import pytest

from snugfit.data import read_prompts
from snugfit.data.splits import held_out_files
from snugfit.errors import SnugfitError


@pytest.fixture
def folder(tmp_path):
    """Each file's one prompt is its own name."""

    def folder(*names):
        for name in names:
            (path := tmp_path / "d" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"prompt,response\n{name},x\n")
        return tmp_path / "d"

    return folder


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("bank_train.csv", "bank_test.csv"),
        ("train/data.csv", "test/data.csv"),
        ("Train-00000-of-00001.csv", "validation-00000-of-00001.csv"),
        ("data.csv", "dataTest.csv"),
        ("train_test/train.csv", "train_test/dev2.csv"),
    ],
)
def test_the_splits_of_a_folder_are_kept_apart(train, test, folder, pairs):
    path = folder(train, test)
    assert pairs(path) == [(train, "x")]
    assert pairs(path, split="test") == pairs(held_out_files(path)) == [(test, "x")]
    assert [prompt.question for prompt in read_prompts(path)] == [test]
    assert len(pairs([path / train, path / test])) == 2


def test_validation_is_held_out_and_test_is_scored(folder, pairs):
    path = folder("test.csv", "val.csv")
    assert held_out_files(path) == [path / "val.csv"]
    assert pairs(path, split="test") == [("test.csv", "x")]
    with pytest.raises(SnugfitError, match="no train split"):
        pairs(path)


@pytest.mark.parametrize(
    "names", [("latest.csv", "contest.csv"), ("test/1.csv", "test/2.csv"), ("a.md", "testing.md")]
)
def test_a_folder_without_splits_is_read_whole(names, folder, pairs):
    path = folder(*names)
    assert len(pairs(path)) == 2 and not held_out_files(path)
