"""The values in a `--config` file, as written: the options check them."""

import json
import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, Node, ScalarNode
from yaml.composer import ComposerError

from snugfit.errors import SnugfitError, unreadable
from snugfit.progress import log

MAX_CONFIG_BYTES = 256_000


def read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise SnugfitError(f"{path}: --config takes a .yaml, .yml or .toml file.")
    try:
        text = _tidied(_read_text(path))
        if path.suffix.lower() == ".toml":
            values = tomllib.loads(text)
            keys = list(values)
        else:
            values, root = yaml.load(text, _Loader), yaml.compose(text, _Loader)
            keys = [key.value for key, _ in root.value] if isinstance(root, MappingNode) else []
    except OSError as error:
        raise unreadable(path, error) from error
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SnugfitError(f"{path}{line}: {error.problem}.") from None
    except (ValueError, RecursionError, yaml.YAMLError) as error:
        raise SnugfitError(f"{path}: {' '.join(str(error).split())}.") from None
    if not isinstance(values, dict | None):
        raise SnugfitError(f"{path} must hold option names and their values, as in `rank: 8`.")
    for name, count in Counter(map(_name, keys)).items():
        if count > 1:
            log.warning("%s sets %s more than once, and only the last value counts.", path, name)
    return {_name(key): value for key, value in (values or {}).items()}


def _read_text(path: Path) -> str:
    with path.open("rb") as file:
        raw = file.read(MAX_CONFIG_BYTES + 1)
    if len(raw) > MAX_CONFIG_BYTES:
        raise SnugfitError(f"{path} is over the limit of {MAX_CONFIG_BYTES:,} bytes for options.")
    try:
        return raw.decode(json.detect_encoding(raw))
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise SnugfitError(f"{path}, line {line}: it is not UTF-8; save it as UTF-8.") from None


def _tidied(text: str) -> str:
    """Remove the code fence and no-break spaces of pasted text. Lines keep their numbers."""
    text = re.sub(r"\r\n?", "\n", text)
    if fenced := re.fullmatch(r"(\s*)```\w*+(.*\n)```\s*", text, re.DOTALL):
        text = fenced[1] + fenced[2]
    return re.sub(r"(?m)^[\w-]+[ \xa0]*[:=][ \xa0]*", lambda key: key[0].replace("\xa0", " "), text)


def _name(key: object) -> str:
    return str(key).replace("-", "_")


class _Loader(yaml.SafeLoader):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._size = 0
        self._sizes: dict[Node, int] = {}

    def compose_node(self, parent: Node | None, index: Any) -> Node:
        """Count the size with aliases written out: nested ones can stand for billions of values."""
        before = self._size
        event = self.peek_event()
        node = super().compose_node(parent, index)
        if isinstance(event, yaml.AliasEvent):
            # A node that has no size yet is still open, so it holds itself.
            self._size += self._sizes.get(node, MAX_CONFIG_BYTES)
            if self._size > MAX_CONFIG_BYTES:
                problem = f"its aliases expand past the limit of {MAX_CONFIG_BYTES:,} bytes"
                raise ComposerError(problem=problem, problem_mark=self.get_mark())
        else:
            self._size += 1 + len(getattr(event, "value", ""))
            self._sizes[node] = self._size - before
        return node

    def whole_number(self, node: ScalarNode) -> int | str:
        """YAML would read `0100` as octal, and lose the spelling of a column named `2024_01`."""
        is_spelled = re.fullmatch(r"0[0-9_]+|[0-9]+_[0-9_]*", node.value)
        return node.value if is_spelled else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)
