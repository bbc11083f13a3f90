"""What programs may rely on. Lines are added to interface.txt, and never changed or removed."""

import dataclasses
import inspect
from importlib import import_module
from pathlib import Path

import snugfit.blocks
import snugfit.operators
from snugfit.commands.cli.arguments import COMMANDS
from snugfit.options.declared import declared

PINNED = Path(__file__).with_name("interface.txt")
RESULTS = {
    "convert": ["ConvertResult"],
    "diff": ["DiffResult"],
    "evaluate": ["EvalResult", "Score"],
    "export": ["ExportResult"],
    "..training.results": ["FinetuneResult", "DryRun", "Sample"],
    "generate": ["GenerateResult", "Output"],
    "info": ["InfoResult", "ModelDetails", "AdapterInfo", "RunInfo", "GpuInfo"],
    "plan": ["PlanResult", "Strategy"],
    "profile": ["ProfileResult"],
    "quantize": ["QuantizeResult"],
}


def parameters(name, function):
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        place = "keyword" if each.kind == each.KEYWORD_ONLY else position
        is_plain = isinstance(each.default, bool | int | float | str | tuple | None)
        yield f"{name} {each.name} ({place})" + (f" = {each.default!r}" if is_plain else "")


def interface():
    for module in (snugfit, snugfit.blocks, snugfit.operators):
        for name in module.__all__:
            value, name = getattr(module, name), f"{module.__name__}.{name}"
            yield name
            is_ours = getattr(value, "__module__", "").startswith("snugfit")
            if is_ours and value is not snugfit.SnugfitError:
                yield from parameters(name, value)
    for method in ("step", "evaluate", "save", "load"):
        yield from parameters(f"snugfit.Trainer.{method}", getattr(snugfit.Trainer, method))
    for command, options in COMMANDS.items():
        for each in declared(options):
            yield f"snugfit {command} {each.label} {each.option.short or ''}".strip()
            yield from (f"snugfit {command} {each.label} {choice}" for choice in each.choices)
    for module, names in RESULTS.items():
        for name in names:
            fields = dataclasses.fields(
                getattr(
                    import_module(module if "." in module else f".{module}", "snugfit.commands"),
                    name,
                )
            )
            yield from (f"{name}.{field.name}" for field in fields)


def test_the_interface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(interface())
    assert not pinned - found, "these were released, and must keep working"
    assert not found - pinned, f"add these to {PINNED.name}, if they are to be kept for good"
