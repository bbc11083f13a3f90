"""What Hugging Face's `datasets` saves, written here with pyarrow in the same layout."""

import json
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from snugfit.data import DataColumns
from snugfit.data.readers import expand, opened
from snugfit.errors import SnugfitError

LABEL = {"names": ["lost", "late"], "_type": "ClassLabel"}
FEATURES = {"text": {"dtype": "string", "_type": "Value"}, "label": LABEL}
RECORDS = [{"text": "It is gone", "label": 0}, {"text": "Still waiting", "label": 1}]
NAMED = [("It is gone", "lost"), ("Still waiting", "late")]


def write(path, records=RECORDS, features=FEATURES, writer=pa.ipc.new_stream):
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    table = pa.Table.from_pylist(records, metadata=metadata)
    with writer(path, table.schema) as file:
        file.write_table(table)
    return path


def save_to_disk(folder, records):
    """One shard a record."""
    folder.mkdir(parents=True)
    names = [f"data-{n:05}-of-{len(records):05}.arrow" for n in range(len(records))]
    for name, record in zip(names, records, strict=True):
        write(folder / name, [record])
    state = {"_data_files": [{"filename": name} for name in names], "_split": None}
    (folder / "state.json").write_text(json.dumps(state))
    (folder / "dataset_info.json").write_text(json.dumps({"features": FEATURES}))
    return [folder / name for name in names]


class Dataset(list):
    features = SimpleNamespace(to_dict=lambda: FEATURES)


@pytest.mark.parametrize(
    ("name", "writer"),
    [("a.arrow", pa.ipc.new_stream), ("a.arrow", pa.ipc.new_file), ("a.parquet", pq.ParquetWriter)],
)
def test_a_class_label_in_a_file_is_its_name(name, writer, tmp_path, pairs):
    assert pairs(write(tmp_path / name, writer=writer)) == NAMED


def test_a_class_label_of_a_dataset_is_its_name(pairs):
    assert pairs(Dataset(RECORDS)) == NAMED
    assert pairs(Dataset({**row, "label": np.int64(row["label"])} for row in RECORDS)) == NAMED


def test_an_unlabelled_row_is_broken(tmp_path, pairs):
    path = write(tmp_path / "a.arrow", [*RECORDS, {"text": "Hm", "label": -1}])
    with pytest.raises(SnugfitError, match="row 3: 'label' is missing"):
        pairs(path)


def test_class_labels_in_lists_and_objects(tmp_path):
    features = {
        "tags": {"feature": LABEL, "_type": "List"},
        "spans": {"feature": {"kind": LABEL}, "_type": "Sequence"},  # Stored as a dict of lists.
        "votes": [{"for": LABEL}],
        "renamed": LABEL,  # pyarrow keeps the metadata of a column that was replaced.
    }
    row = {"tags": [1, 0], "spans": {"kind": [1]}, "votes": [{"for": 0, "n": 1}], "renamed": "x"}
    with opened(write(tmp_path / "a.arrow", [row], features), DataColumns(), print) as data:
        assert next(data.records).fields == {
            "tags": ["late", "lost"],
            "spans": {"kind": ["late"]},
            "votes": [{"for": "lost", "n": 1}],
            "renamed": "x",
        }


def test_a_saved_dataset_is_the_files_that_it_lists(tmp_path, pairs, caplog):
    save_to_disk(tmp_path / "d", RECORDS)
    write(tmp_path / "d/cache-0123.arrow")
    write(tmp_path / "d/data-00000-of-00001.arrow")  # Of an earlier save.
    assert pairs(tmp_path / "d") == NAMED
    assert "left out" not in caplog.text


def test_a_saved_dataset_dict_is_the_files_of_its_splits(tmp_path):
    files = {
        name: save_to_disk(tmp_path / "d" / name, RECORDS) for name in ("train", "test", "old")
    }
    (tmp_path / "d/dataset_dict.json").write_text('{"splits": ["train", "test"]}')
    assert (
        expand(tmp_path / "d", print) == expand(tmp_path, print) == files["train"] + files["test"]
    )


def test_a_damaged_saved_dataset(tmp_path, pairs):
    first, second = save_to_disk(tmp_path / "d", RECORDS)
    second.unlink()
    with pytest.raises(SnugfitError, match=f"Cannot read .*{second.name}"):
        pairs(tmp_path / "d")
    first.write_bytes(first.read_bytes()[:-20])
    with pytest.raises(SnugfitError, match="not a readable Arrow file"):
        pairs(first)
    (tmp_path / "d/state.json").write_text("{}")
    with pytest.raises(SnugfitError, match="damaged list of its files"):
        pairs(tmp_path / "d")
