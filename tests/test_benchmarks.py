"""The benchmarks take hours and use private names, so a rename must not break them unseen."""

import ast
import pkgutil
from pathlib import Path

SCRIPTS = sorted((Path(__file__).parents[1] / "benchmarks").glob("*.py"))


def borrowed(tree):
    """The dotted names that a script takes from Snugfit, such as `snugfit.ops.choose_precision`."""
    imported = {
        each.asname or each.name: f"{node.module}.{each.name}"
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "snugfit"
        for each in node.names
    }
    yield from imported.values()
    for node in ast.walk(tree):
        match node:
            case ast.Attribute(ast.Name(name), attribute) if name in imported:
                yield f"{imported[name]}.{attribute}"


def test_what_the_benchmarks_take_from_snugfit_exists():
    names = {name for path in SCRIPTS for name in borrowed(ast.parse(path.read_text("utf-8")))}
    assert len(names) > 30
    for name in sorted(names):
        pkgutil.resolve_name(name)
