"""No number that an option is given, however large or small, ends in a traceback."""

import re

import pytest

import snugfit
from snugfit.commands.cli import main
from snugfit.commands.cli.arguments import COMMANDS
from snugfit.options.declared import declared

EXTREMES = ["1e308", "-1e308", "1e-308", "5e-324", "1e999", "nan", "inf", "-inf", "9" * 30]
EXTREMES += ["9" * 5000, "9" * 18 + "TiB"]
ROWS = [{"prompt": f"parcel {n}?", "response": "shelf"} for n in range(4)]


@pytest.mark.parametrize("command", COMMANDS)
def test_an_extreme_number_is_refused_by_name(command):
    options = COMMANDS[command]
    numeric = [field for field in declared(options) if field.kind in ("int", "float", "size")]
    for field in numeric:
        for value in EXTREMES:
            with pytest.raises(snugfit.SnugfitError, match=f"^{field.label} .{{,150}}$"):
                options.check(**{field.name: value})


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("finetune MODEL d.csv --dry-run --epochs 1e308", "--epochs must be at most 1,000,000,000"),
        ("finetune MODEL d.csv --dry-run --processes 1000000 --device cpu", "lower --processes"),
        (f"quantize MODEL -o out --group-size {'9' * 5000}", "a group must be"),
    ],
    ids=["epochs", "processes", "group size"],
)
def test_the_command_says_so_in_one_line(tiny_model, tmp_path, monkeypatch, capsys, line, message):
    monkeypatch.chdir(tmp_path)
    assert main([str(tiny_model) if word == "MODEL" else word for word in line.split()])
    assert re.fullmatch(f"error: .*{message}.*\n", capsys.readouterr().err)


@pytest.mark.parametrize(("epochs", "steps"), [(1e9, 10**9), (1e-20, 1)])
def test_the_most_and_the_fewest_epochs_can_be_planned(tiny_model, epochs, steps):
    options = {"epochs": epochs, "batch_size": 4, "eval_fraction": 0}
    assert snugfit.finetune(tiny_model, ROWS, dry_run=True, **options).steps == steps
