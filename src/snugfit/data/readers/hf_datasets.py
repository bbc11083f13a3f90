"""What Hugging Face's `datasets` keeps beside the rows: lists of files, and names of classes."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json
from snugfit.data.readers.records import Records, checked
from snugfit.errors import SnugfitError

_BOOKKEEPING = ("dataset_info.json", "dataset_infos.json", "cache-*.arrow")


def saved_files(folder: Path) -> list[Path] | None:
    """The Arrow files of a folder that `save_to_disk` wrote; None for any other folder.

    Its own lists are followed, since `map` and earlier saves leave other Arrow files there.
    """
    splits, state = folder / "dataset_dict.json", folder / "state.json"
    try:
        if splits.is_file():
            return [path for name in read_json(splits)["splits"] for path in _shards(folder / name)]
        if state.is_file() and (folder / "dataset_info.json").is_file():
            return _shards(folder)
    except (KeyError, TypeError):
        raise SnugfitError(f"{folder} has a damaged list of its files; save it again.") from None
    return None


def _shards(folder: Path) -> list[Path]:
    return [folder / shard["filename"] for shard in read_json(folder / "state.json")["_data_files"]]


def is_bookkeeping(path: Path) -> bool:
    return any(map(path.match, _BOOKKEEPING))


def stored_features(metadata: Mapping[bytes, bytes] | None) -> Any:
    """The columns' types, from the metadata of an Arrow or Parquet file."""
    stored = json.loads((metadata or {}).get(b"huggingface", "{}"))
    return stored.get("info", {}).get("features")


def iterable_records(rows: Iterable[Any]) -> Records:
    """The records of any iterable; a `Dataset` has its columns' types in `features`."""
    features: Any = getattr(rows, "features", None)
    return labelled_records(rows, features.to_dict() if hasattr(features, "to_dict") else None)


def labelled_records(rows: Iterable[Any], features: Any) -> Records:
    """Records in which each `ClassLabel` is its name instead of its number."""
    names = _class_names(features)
    for number, row in enumerate(rows, 1):
        yield checked(number, _named(row, names))


def _class_names(feature: Any) -> Any:
    """A `ClassLabel`'s names, or a dict of these by field. A list has those of its items."""
    if isinstance(feature, list) and feature:
        return _class_names(feature[0])
    if not isinstance(feature, dict):
        return None
    if isinstance(kind := feature.get("_type"), str):
        return (
            feature.get("names") if kind == "ClassLabel" else _class_names(feature.get("feature"))
        )
    return {key: names for key, inner in feature.items() if (names := _class_names(inner))}


def _named(value: Any, names: Any) -> Any:
    if not names:
        return value
    if hasattr(value, "tolist"):  # `with_format` gives arrays or tensors.
        value = value.tolist()
    if isinstance(value, list):
        return [_named(item, names) for item in value]
    if isinstance(value, Mapping) and isinstance(names, dict):
        return {key: _named(item, names.get(key)) for key, item in value.items()}
    if type(value) is int and isinstance(names, list):
        return names[value] if 0 <= value < len(names) else None  # An unlabelled row has -1.
    return value
