"""`convert` and `diff` as a user runs them."""

import json
import shlex
import shutil

import pytest
import torch
from convertible_models import as_foreign, edit_ranks, load_rank, load_tensors, save_tensors
from tiny_models import edit_json, save_tiny_model

import snugfit
from snugfit.commands.cli import main

UP = "model.layers.1.mlp.up_proj.weight"


@pytest.fixture
def run(capsys):
    def command(*words, status=0):
        capsys.readouterr()
        assert main(list(map(str, words))) == status
        return capsys.readouterr()

    return command


def test_the_printed_arguments_survive_a_shell(model_of, run, tmp_path):
    words = ["convert", model_of(), "-o", tmp_path / "it's $HOME", "--to", "megatron"]
    words += ["--pp", 2, "--layers", "3,1", "--overwrite"]
    printed = run(*words).out.partition("loads it with:")[2]
    result = json.loads(run(*words, "--json").out)
    assert shlex.split(printed.replace("\\\n", "")) == result["megatron_args"]
    assert {"Et*3|t*1L", str(tmp_path / "it's $HOME")} < set(result["megatron_args"])


def test_a_dry_run_lists_every_source_and_writes_nothing(model_of, run, tmp_path):
    source = model_of("mixtral", as_in_memory=True)
    words = ["convert", source, "-o", tmp_path / "out", "--to", "megatron", "--tp", 2, "--pp", 2]
    mapping = json.loads(run(*words, "--dry-run", "--json").out)["mapping"]
    assert {name for each in mapping for name in each["sources"]} == load_tensors(source).keys()
    assert {
        "name": "decoder.layers.3.self_attention.linear_qkv.weight",
        "sources": [f"model.layers.3.self_attn.{each}_proj.weight" for each in "qkv"],
        "shape": [64, 32],
        "dtype": "float32",
        "split": "rows",
        "stages": [1],
    } in mapping
    assert "model.layers.0.mlp.experts.gate_up_proj" in run(*words, "--dry-run").out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("layout", ["legacy", "torch_dist"])
def test_a_dry_run_of_the_way_back(model_of, converted, layout):
    mapping = snugfit.convert(
        converted(model_of(), tp=2, layout=layout), to="hf", dry_run=True
    ).mapping
    sources = {each.name: each.sources for each in mapping}
    assert sources[UP] == ("decoder.layers.1.mlp.linear_fc1.weight",)


def test_a_plan_sets_the_layout(model_of, converted, tmp_path):
    best = {"tp": 2, "pp": 2, "vpp": 1, "ep": 1, "fits": True}
    best |= {"layers_per_stage": [3, 1], "layers_per_chunk": [3, 1]}
    plan = {"format": "snugfit-plan", "version": 1, "strategies": [best]}
    (tmp_path / "plan.json").write_text(json.dumps(plan))
    checkpoint = converted(model_of(), plan=tmp_path / "plan.json", layout="legacy")
    assert "decoder.layers.2.mlp.linear_fc1.layer_norm_weight" in load_rank(checkpoint, "01_000")


@pytest.mark.parametrize(
    ("family", "rope", "caveat"),
    [
        ("llama", {"rope_type": "dynamic", "factor": 2.0}, "sets rope_type to 'dynamic'"),
        ("llama", {"rope_type": "llama3", "factor": 32.0}, "ignores --rope-scaling-factor"),
        ("deepseek_v3", {"rope_type": "yarn", "factor": 2.0}, "it will use 4096"),
    ],
)
def test_what_megatron_would_compute_differently_is_said(model_of, tmp_path, family, rope, caveat):
    source = shutil.copytree(model_of(family), tmp_path / "model")
    edit_json(source / "config.json", rope_scaling=rope)
    assert caveat in " ".join(snugfit.convert(source, to="megatron", dry_run=True).caveats)


@pytest.mark.slow
def test_diff_finds_one_bit_across_formats(model_of, converted, run):
    def flip(content):
        content["model"]["decoder.layers.1.mlp.linear_fc1.weight"].view(torch.int32)[-1, 3] ^= 1

    legacy, other = converted(model_of(), tp=2, layout="legacy"), converted(model_of(), pp=4)
    assert "Identical" in run("diff", legacy, other).out
    edit_ranks(as_foreign(legacy), flip, "01")
    assert "1 of 27 tensors differ" in run("diff", legacy, other, status=1).out
    [found] = json.loads(run("diff", model_of(), legacy, "--json", status=1).out)["differences"]
    assert (found["name"], found["kind"], found["differing_values"]) == (UP, "values", 1)
    assert 0 < found["max_abs_difference"] < 1e-6
    assert "--hf-config" in run("diff", legacy, as_foreign(other), status=1).err
    assert "1 value differs" in run("diff", legacy, other, "--hf-config", model_of(), status=1).out


@pytest.mark.parametrize(
    ("change", "kind"),
    [
        (lambda x: x.pop(UP), "only_in_a"),
        (lambda x: x.update(surplus=torch.tensor(3)), "only_in_b"),
        (lambda x: x.update({UP: x[UP][1:]}), "shape"),
        (lambda x: x.update({UP: x[UP].double()}), "dtype"),
        (lambda x: x[UP][0].fill_(torch.nan), "values"),
    ],
)
def test_diff_names_each_kind_of_difference(model_of, converted, run, tmp_path, change, kind):
    other = shutil.copytree(model_of(), tmp_path / "other")
    change(tensors := load_tensors(other))
    save_tensors(other, tensors)
    for first in (model_of(), converted(model_of()), model_of() / "model.safetensors"):
        result = json.loads(run("diff", first, other, "--json", status=1).out)
        assert [each["kind"] for each in result["differences"]] == [kind]
    assert "1 of" in run("diff", model_of(), other, status=1).out
    run("diff", other, other)


def test_diff_takes_any_family_and_either_spelling(model_of, tmp_path):
    whole, sharded = (save_tiny_model(tmp_path / str(x), "gemma2", shard=x) for x in (False, True))
    assert snugfit.diff(whole, sharded).identical
    assert not snugfit.diff(whole, model_of()).identical
    assert snugfit.diff(model_of("mixtral"), model_of("mixtral", as_in_memory=True)).identical
