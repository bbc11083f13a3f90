"""What programs may rely on. Lines are added to interface.txt, and never changed or removed.

It has the public Python names with their parameters, the flags with their choices, and the JSON
fields that the manual shows, by command and path. No internal class or module is named in it.
"""

import ast
import dataclasses
import inspect
import re
import typing
from pathlib import Path

import snugfit.blocks
import snugfit.operators
from snugfit.commands.cli.arguments import COMMANDS
from snugfit.options.declared import declared

PINNED = Path(__file__).with_name("interface.txt")
ROOT = Path(__file__).parents[2]


def parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind == each.KEYWORD_ONLY else position
        is_plain = isinstance(each.default, bool | int | float | str | tuple | None)
        if each.name != "self":
            yield f"{name} {each.name} ({place})" + (f" = {each.default!r}" if is_plain else "")


def python_names():
    for module in (snugfit, snugfit.blocks, snugfit.operators):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            is_ours = getattr(value, "__module__", "").startswith("snugfit")
            if is_ours and value is not snugfit.SnugfitError:
                yield from parameters(name, value)
    for method in ("step", "evaluate", "save", "load"):
        yield from parameters(f"snugfit.Trainer.{method}", getattr(snugfit.Trainer, method))


def flags():
    for command, options in COMMANDS.items():
        for each in declared(options):
            yield f"snugfit {command} {each.label} {each.option.short or ''}".strip()
            yield from (f"snugfit {command} {each.label} {choice}" for choice in each.choices)


def field_paths(kind, path, shown):
    """As jq writes them, such as `.outputs[].text`."""
    if dataclasses.is_dataclass(kind):
        hints = typing.get_type_hints(kind)
        for name in (field.name for field in dataclasses.fields(kind) if field.name in shown):
            yield f"{path}.{name}"
            yield from field_paths(hints[name], f"{path}.{name}", shown)
    else:
        is_collection = typing.get_origin(kind) in (list, tuple, dict)
        for member in typing.get_args(kind):
            yield from field_paths(member, f"{path}[]" if is_collection else path, shown)


def json_fields():
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ("reference", "formats"))
    shown = set(re.findall(r"\w+", " ".join(re.findall(r"`([^`\n]+)`", manual))))
    # The manual shortens a list of times, as in `forward_`, `backward_` and `optimizer_seconds`.
    shown |= {f"{word}seconds" for word in shown if word.endswith("_")}
    # `snugfit` imports its functions' return types only for type checkers.
    types = {}
    for node in ast.walk(ast.parse(inspect.getsource(snugfit))):
        if isinstance(node, ast.ImportFrom):
            exec(ast.unparse(node), types)
    for command in COMMANDS:
        result = typing.get_type_hints(getattr(snugfit, command), types)["return"]
        yield from (f"snugfit {command} --json {path}" for path in field_paths(result, "", shown))


def test_the_interface_is_the_pinned_one():
    pinned = set(PINNED.read_text().splitlines())
    found = {*python_names(), *flags(), *json_fields()}
    assert not pinned - found, "these were released, and must keep working"
    assert not found - pinned, f"add these to {PINNED.name}, if they are to be kept for good"
