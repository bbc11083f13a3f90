"""A Megatron checkpoint folder: a tracker file that names the folder of one iteration."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.distributed import METADATA
from snugfit.checkpoints.streaming.lazy import Shape
from snugfit.conversion.megatron import keys, legacy_reading, torch_dist
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.legacy import plan_legacy
from snugfit.errors import SnugfitError
from snugfit.families.spec import ModelSpec

TRACKER = "latest_checkpointed_iteration.txt"
_RELEASE = "release"  # Megatron then expects no optimizer, and starts at iteration 0


def find_iteration(path: Path) -> Path | None:
    """`path` itself or the folder that its tracker names; None if it is not Megatron's."""
    if not path.is_dir():
        return None
    if not (path / TRACKER).is_file():
        if _holds_ranks(path):
            return path
        if inner := [each for each in sorted(path.iterdir()) if _is_iteration(each)]:
            raise SnugfitError(f"{path} has no {TRACKER}; name an iteration, as in {inner[-1]}.")
        return None
    with (path / TRACKER).open("rb") as file:
        raw = file.read(100)
    text = raw.decode(json.detect_encoding(raw), "replace").strip()
    if not re.fullmatch(f"[0-9]+|{_RELEASE}", text):
        raise SnugfitError(f"{path / TRACKER} should hold a number or `release`, not {text!r:.40}.")
    folder = path / (text if text == _RELEASE else f"iter_{int(text):07}")
    if not folder.is_dir():
        raise SnugfitError(f"{folder} is missing, though {TRACKER} names it.")
    if not _holds_ranks(folder):
        raise SnugfitError(f"{folder} has neither {METADATA} nor mp_rank_* folders.")
    return folder


def _is_iteration(path: Path) -> bool:
    return bool(re.fullmatch(rf"iter_\d+|{_RELEASE}", path.name)) and _holds_ranks(path)


def _is_distributed(folder: Path) -> bool:
    return (folder / METADATA).is_file() or any(folder.glob("*.distcp"))


def _holds_ranks(folder: Path) -> bool:
    return folder.is_dir() and (
        _is_distributed(folder) or bool(legacy_reading.rank_folders(folder))
    )


def read_args(folder: Path) -> dict[str, Any]:
    """The trainer's arguments; empty if the checkpoint has none."""
    common = (torch_dist if _is_distributed(folder) else legacy_reading).read_common_state(folder)
    args = common.get("args") if isinstance(common, dict) else None
    values = getattr(args, "state", args)
    return values if isinstance(values, dict) else {}


def read_iteration(
    folder: Path, model: ModelSpec, shapes: Mapping[str, Shape]
) -> tuple[keys.Whole, Layout]:
    """The whole model, but for its vocabulary padding and tied head (see `keys.unpadded`)."""
    if _is_distributed(folder):
        return torch_dist.read_torch_dist(folder)
    return legacy_reading.read_legacy(folder, model, shapes)


def plan_checkpoint(model: ModelSpec, layout: Layout, whole: keys.Whole) -> dict[str, FilePlan]:
    plan = plan_legacy if layout.format == "legacy" else torch_dist.plan_torch_dist
    files = {f"{_RELEASE}/{name}": file for name, file in plan(model, layout, whole).items()}
    return files | {TRACKER: FilePlan.holding(_RELEASE.encode())}
