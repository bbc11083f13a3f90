"""Telling Snugfit's reports from other files, and from each other, by their titles."""

import re
from pathlib import Path

_HEAD_BYTES = 8192


def is_comparison(path: Path) -> bool:
    return _title(path) == "Models compared · Snugfit"


def is_plan_report(path: Path) -> bool:
    return _title(path).endswith(" · Snugfit plan")


def _title(path: Path) -> str:
    if not path.is_file():
        return ""
    with path.open("rb") as file:
        head = file.read(_HEAD_BYTES).decode(errors="replace")
    found = re.match(r"<!doctype html>.*?<title>(.*?)</title>", head, re.DOTALL)
    return found[1] if found else ""
