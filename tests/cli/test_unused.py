"""What a user asks for is done, refused or pointed out, and never passed over in silence."""

from pathlib import Path

import pytest

from snugfit.commands.cli import main

FILES = {
    "d.csv": "prompt,response\n" + "".join(f"parcel {n}?,shelf {n % 3}\n" for n in range(8)),
    "twice.yaml": "batch-size: 2\nbatch_size: 4",
    "empty.yaml": "",
    "card.yaml": "memory: 24GiB\ntflops: 100\nmemory_bandwidth: 900",
}
TUNE = "finetune MODEL d.csv -o out --steps 1 --samples 0"


@pytest.fixture
def notes(tiny_model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)

    def run(line):
        status = main([str(tiny_model) if word == "MODEL" else word for word in line.split()])
        said = capsys.readouterr()
        assert status == 0, said.err
        return said.out + said.err

    return run


@pytest.mark.parametrize(
    ("plain", "added", "note"),
    [
        ("generate MODEL Hi --max-new-tokens 1", "--top-p 0.9", "--top-p has no effect"),
        ("generate MODEL Hi --max-new-tokens 1", "--limit 2", "no effect without --prompts"),
        ("eval MODEL --data d.csv", "--max-new-tokens 3", "no effect without --generate"),
        ("quantize MODEL -o out", "--limit 3 --header", "--header and --limit have no effect"),
        ("quantize MODEL -o out", "--save-minutes 1", "no effect without --method qat"),
        ("export MODEL -o out --no-verify", "--shard-size 2", "2 means bytes"),
        (TUNE, "--shard", "no effect in one process"),
        (TUNE, "--targets all-linear lm_head", "lm_head is ignored"),
        (TUNE, "--config twice.yaml", "sets batch_size more than once"),
        (f"{TUNE} --config empty.yaml", "--config empty.yaml", "Only the last --config"),
        ("plan MODEL --hardware card.yaml", "--gpu h100", "overrides the memory and tflops"),
        ("plan MODEL --method lora", "--targets layers.1.self_attn.q_proj", "in every layer"),
        ("plan MODEL --method full", "--rank 4", "--rank has no effect"),
    ],
)
def test_an_option_without_its_effect_is_pointed_out(notes, plain, added, note):
    again = " --overwrite" if " -o " in plain else ""
    assert note not in notes(plain)
    assert notes(f"{plain} {added}{again}").count(note) == 1


def test_plan_hands_on_the_targets_as_they_were_given(notes):
    assert "--targets layers.1.mlp.up_proj " in notes("plan MODEL --targets layers.1.mlp.up_proj")
