import inspect

import pytest

import snugfit
from snugfit import SnugfitError
from snugfit.commands.cli.arguments import COMMANDS
from snugfit.options.declared import declared, parse_size
from snugfit.options.finetune import FinetuneOptions

WINDOWS_YAML = "rank: 8\r\nlr: 1e-4\r\nbatch_size: 2\r\ntargets: q_proj, v_proj\r\nkeep-best: true"
TOML = 'rank=8\nlr=1e-4\nbatch_size=2\ntargets="q_proj,v_proj"\nkeep_best=true'


def build(**given):
    return FinetuneOptions.build({"model": "m", "data": "d.csv", "output": "run", **given})


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.yaml", b"rank: 8\nlr: 1e-4\nbatch-size: 2\ntargets: [q_proj, v_proj]\nkeep_best: yes"),
        ("a.yml", WINDOWS_YAML.encode("utf-16")),
        ("a.toml", TOML.encode("utf-8-sig")),
        ("pasted.yaml", f"```yaml\n{WINDOWS_YAML}\n```\n".replace(": ", ":\xa0").encode()),
        ("pasted.toml", f"```\n{TOML}\n```".replace("=", "\xa0=\xa0").replace("\n", "\r").encode()),
    ],
)
def test_a_config_file_gives_options_and_flags_override_it(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content)
    same = {"lr": 0.0001, "batch_size": 2, "targets": ["q_proj", "v_proj"], "keep_best": True}
    assert build(config=path, rank="4") == FinetuneOptions(
        "m", "d.csv", "run", config=path, rank=4, **same
    )
    assert build(config=path).rank == 8


def test_a_number_in_yaml_means_what_it_does_in_a_flag(tmp_path):
    lines = "steps: 0100\nseed: 0x2a\nlimit: 1_000\nresponse_column: 2024_01\nmemory: 2_000_000"
    (tmp_path / "a.yaml").write_text(lines)
    read = build(config=tmp_path / "a.yaml")
    assert (read.steps, read.seed, read.limit, read.memory) == (100, 42, 1000, 2_000_000)
    assert read.response_column == "2024_01"


def test_yaml_may_repeat_a_value_with_an_alias(tmp_path):
    (tmp_path / "a.yaml").write_text("rank: &r 4\nbatch_size: *r")
    assert build(config=tmp_path / "a.yaml").batch_size == 4


def nested_aliases(form):
    """Twelve lines, each of which holds the one before it nine times."""
    lines = [f"a{n}: &a{n} " + form.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 12)]
    return "\n".join(["a0: &a0 {x: 1}", *lines])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.yaml", "epoch: 2", "a.yaml: unknown key 'epoch'; did you mean epochs"),
        ("a.yaml", "learning_rate: 2", "did you mean lr"),
        ("a.yaml", "rank: 2\nlr: [", "a.yaml, line 2"),
        ("a.yaml", "- rank", "must hold option names"),
        ("a.yaml", "rank: true", "--rank must be a whole number"),
        ("a.toml", "rank = ", "a.toml: "),
        ("a.ini", "", "takes a .yaml"),
        ("a.yaml", "rank: 2\ndata: März.csv", "a.yaml, line 2: it is not UTF-8"),
        ("a.toml", 'rank = 2\ndata = "März.csv"', "a.toml, line 2: it is not UTF-8"),
        ("a.yaml", "targets: &self [*self]", "line 1: its aliases expand past the limit"),
        pytest.param("a.yaml", nested_aliases("[{}]"), "aliases expand past", id="lists"),
        pytest.param("a.yaml", nested_aliases("{{<<: [{}]}}"), "aliases expand past", id="merges"),
        pytest.param("a.yaml", "#" * 256_001, "limit of 256,000 bytes", id="large"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, name, content, message):
    (tmp_path / name).write_text(content, "cp1252")
    with pytest.raises(SnugfitError, match=message):
        build(config=tmp_path / name)


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"rank": 0}, "--rank must be at least 1 and at most 1024, not 0"),
        ({"rank": 2.5}, "--rank must be a whole number"),
        ({"lr": "nan"}, "--lr must be a number"),
        ({"dropout": 1}, "below 1"),
        ({"method": "dora"}, "one of qlora, lora, full"),
        ({"memory": "lots"}, "a size such as"),
        ({"resume": "no"}, "true or false"),
        ({"data": {"prompt": "a"}}, "an iterable of dicts"),
        ({"steps": 1, "epochs": 1}, "--steps or --epochs, not both"),
        ({"eval_data": "e.csv", "eval_fraction": 0}, "not both"),
        ({"output": None}, "-o"),
        ({"rnak": 1}, "did you mean rank"),
    ],
)
def test_a_bad_value_is_named(given, message):
    with pytest.raises(SnugfitError, match=message):
        build(**given)


def test_sizes_are_read_as_people_write_them():
    sizes = {"900MB": 9 * 10**8, "6GiB": 6 << 30, "1.5 gb": 15 * 10**8, "2G": 2 * 10**9, 77: 77}
    assert {text: parse_size(text) for text in sizes} == sizes


def test_a_flag_takes_the_same_kind_of_value_in_every_command():
    kinds = {}
    for command, options in COMMANDS.items():
        fields = {field.name: field for field in declared(options)}
        assert ("overwrite" in fields) == bool(fields.keys() & {"output", "report"}), command
        assert "output" not in fields or fields["output"].option.short == "-o", command
        for name, field in fields.items():
            if (command, field.kind) != ("profile", "names"):  # it measures lists of settings
                kinds.setdefault(name, set()).add(field.kind)
    # `plan` knows more ways to recompute than `finetune` has, and runs on no device.
    assert {name for name in kinds if len(kinds[name]) > 1} == {"recompute", "device"}


def test_the_functions_show_their_options_as_keywords():
    parameters = inspect.signature(snugfit.finetune).parameters
    assert list(parameters)[:3] == ["model", "data", "output"]
    assert parameters["rank"].default == 16
