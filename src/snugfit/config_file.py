"""The values in a `--config` file, as written: the options check them."""

import re
import tomllib
from collections import Counter
from pathlib import Path
from typing import Any

import yaml
from yaml import MappingNode, ScalarNode

from snugfit.errors import SnugfitError, unreadable
from snugfit.progress import log


def read_config_file(path: Path) -> dict[str, Any]:
    if path.suffix.lower() not in (".yaml", ".yml", ".toml"):
        raise SnugfitError(f"{path}: --config takes a .yaml, .yml or .toml file.")
    try:
        raw = path.read_bytes()
        text = raw.decode("utf-16" if raw[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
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
            log.warning("%s sets %s more than once, and only one value counts.", path, name)
    return {_name(key): value for key, value in (values or {}).items()}


def _name(key: object) -> str:
    return str(key).replace("-", "_")


class _Loader(yaml.SafeLoader):
    def whole_number(self, node: ScalarNode) -> int | str:
        """YAML would read `0100` as octal, and lose the spelling of a column named `2024_01`."""
        is_spelled = re.fullmatch(r"0[0-9_]+|[0-9]+_[0-9_]*", node.value)
        return node.value if is_spelled else self.construct_yaml_int(node)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.whole_number)
