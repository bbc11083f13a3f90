"""Real megatron-core loads what `convert` writes, and `convert` reads what it saves."""

import os
import shutil

import pytest
import torch
from convertible_models import VOCABULARY, assert_same_tensors, save_model
from filelock import FileLock
from megatron_oracle import MEGATRON, run_megatron
from tiny_models import edit_json, load_peer

import snugfit

TIED, STACKED = {"tie_word_embeddings": True}, {"as_in_memory": True}
LEGACY = {"layout": "legacy"}
ORIGINAL = {"original_max_position_embeddings": 16}


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500, **settings}}


LLAMA3 = rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0)
LLAMA3["rope_parameters"] |= {"original_max_position_embeddings": 8192, "rope_theta": 500000}
LONG_YARN = rope("yarn", factor=40.0, mscale=0.7, mscale_all_dim=0.7)
LONG_YARN["rope_parameters"]["original_max_position_embeddings"] = 4096
WINDOWS = {"use_sliding_window": True, "sliding_window": 3, "max_window_layers": 2}
BIASES = {"attention_bias": True, "mlp_bias": True}
SIX = {"num_hidden_layers": 6}
# name: family, its settings, the layout
CASES = {
    "llama": ("llama", LLAMA3 | {"max_position_embeddings": 65536}, {"tp": 2, "pp": 2}),
    "llama, biases": ("llama", BIASES | rope("linear", factor=2.0), LEGACY | {"tp": 2, "pp": 2}),
    "llama, some biases": ("llama", {"attention_bias": True}, {"tp": 2}),
    "more ranks than groups": ("llama", {}, LEGACY | {"tp": 4}),
    "tied, pp 3": ("llama", TIED | SIX, LEGACY | {"pp": 3}),
    "tied, vpp 2": ("smollm3", TIED, LEGACY | {"pp": 2, "vpp": 2}),
    "short last stage": (
        "llama",
        TIED | {"num_hidden_layers": 11},
        LEGACY | {"pp": 3, "vpp": 2, "layers": "2,2,2,2,2,1"},
    ),
    "empty first stage": ("mistral", {}, {"pp": 2, "layers": "0,4"}),
    "qwen2": ("qwen2", TIED | WINDOWS, {"tp": 2}),
    "qwen3": ("qwen3", rope("yarn", factor=4.0, **ORIGINAL), LEGACY | {"tp": 2}),
    "gpt2": ("gpt2", {}, LEGACY | {"tp": 2, "pp": 2}),
    "gpt2, dist": ("gpt2", {}, {}),
    "mixtral": ("mixtral", {}, {"tp": 2, "pp": 2, "ep": 2}),
    "mixtral, etp 1": ("mixtral", STACKED, LEGACY | {"tp": 2, "ep": 2, "etp": 1}),
    "qwen3_moe": ("qwen3_moe", STACKED, LEGACY | {"tp": 2, "pp": 2, "ep": 2}),
    "qwen3_moe, mixed": ("qwen3_moe", {"mlp_only_layers": [1], "norm_topk_prob": False}, {"ep": 2}),
    "etp above tp": ("qwen3_moe", {}, {"etp": 2}),
    "deepseek_v2": ("deepseek_v2", {}, LEGACY | {"tp": 2}),
    "deepseek_v3": (
        "deepseek_v3",
        LONG_YARN | {"max_position_embeddings": 163840},
        {"tp": 2, "ep": 2},
    ),
}
IDS = torch.randint(VOCABULARY, (2, 12), generator=torch.Generator().manual_seed(0))
FORMATS = ("torch", "torch_dist")


def saved_formats(case):
    return FORMATS[1:] if case == "etp above tp" else FORMATS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds, for each case, the model, its conversion, and Megatron's outputs."""
    if not MEGATRON.is_dir():
        message = f"megatron-core is not in {MEGATRON}; scripts/test puts it there"
        (pytest.fail if os.environ.get("CI") else pytest.skip)(message)
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "megatron"
    with FileLock(f"{folder}.lock"):  # parallel workers share the one run
        if not folder.exists():
            run_cases(folder)
    return folder


def run_cases(folder):
    jobs = []
    for case, (family, settings, layout) in CASES.items():
        source = save_model(folder / case / "hf", family, **settings)
        made = snugfit.convert(
            source, folder / case / "ours", to="megatron", names="local", **layout
        )
        job = {"args": made.megatron_args, "ids": IDS.tolist(), "output": folder / case / "theirs"}
        jobs.append(job | {"save": saved_formats(case)})
        made = snugfit.convert(source, to="megatron", names="te", dry_run=True, **layout)
        jobs.append({"args": made.megatron_args, "output": folder / case / "te"})

    # A control: the wrong key names load without an error, so the logits must tell.
    source, wrong = folder / "llama/hf", folder / "wrong"
    args = snugfit.convert(source, wrong, to="megatron", names="local", **LEGACY).megatron_args
    snugfit.convert(source, wrong, to="megatron", names="te", overwrite=True, **LEGACY)
    jobs.append({"args": args, "ids": IDS.tolist(), "output": wrong / "theirs", "strict": False})
    run_megatron(jobs, folder)


def logit_error(source, theirs):
    assert not (theirs / "error.txt").exists(), (theirs / "error.txt").read_text()
    with torch.no_grad():
        wanted = load_peer(source)(IDS).logits
    return (torch.load(theirs / "logits.pt")[..., :VOCABULARY] - wanted).abs().max()


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_megatron_computes_transformers_logits(folder, case):
    assert logit_error(folder / case / "hf", folder / case / "theirs") < 1e-4


def test_its_parser_accepts_the_arguments_for_transformer_engine(folder):
    assert len(list(folder.glob("*/te"))) == len(CASES)
    assert [path.read_text() for path in folder.glob("*/te/error.txt")] == []


def test_the_wrong_key_names_would_be_noticed(folder):
    assert logit_error(folder / "llama/hf", folder / "wrong/theirs") > 0.1


@pytest.mark.slow
@pytest.mark.parametrize("case", CASES)
def test_what_megatron_saves_comes_back_bit_for_bit(folder, case, tmp_path):
    source = folder / case / "hf"
    for kind in saved_formats(case):
        saved = folder / case / "theirs" / kind
        snugfit.convert(saved, tmp_path / kind, to="hf", hf_config=source)
        assert_same_tensors(tmp_path / kind, source)
        assert snugfit.diff(saved, folder / case / "ours").identical


@pytest.mark.parametrize("case", ["llama, biases", "tied, pp 3", "gpt2", "mixtral", "qwen3_moe"])
def test_its_args_stand_in_for_a_config(folder, case, tmp_path):
    saved = folder / case / "theirs" / "torch_dist"
    if case == "llama, biases":  # its RoPE is scaled, which a derived config would not say
        with pytest.raises(snugfit.SnugfitError, match="--hf-config"):
            snugfit.convert(saved, tmp_path / "hf", to="hf")
        return
    snugfit.convert(saved, tmp_path / "hf", to="hf")
    with torch.no_grad():
        found, wanted = (
            load_peer(each)(IDS).logits for each in (tmp_path / "hf", folder / case / "hf")
        )
    torch.testing.assert_close(found[..., :VOCABULARY], wanted)


def test_a_config_with_the_same_shapes_and_other_heads_is_refused(folder, tmp_path):
    other = save_model(tmp_path / "other", num_attention_heads=8, num_key_value_heads=4, head_dim=6)
    with pytest.raises(snugfit.SnugfitError, match="num_attention_heads 4, but the config has 8"):
        snugfit.convert(folder / "llama/theirs/torch", tmp_path / "hf", to="hf", hf_config=other)


@pytest.mark.parametrize(
    ("case", "change", "named"),
    [
        ("llama", rope("default", rope_theta=500000), "rope_scaling"),
        ("llama, biases", rope("linear", factor=4.0), "rope_scaling"),
        ("qwen3", rope("yarn", factor=2.0, **ORIGINAL), "rope_scaling"),
        ("deepseek_v3", rope("default"), "rope_scaling"),
        ("empty first stage", {"sliding_window": None}, "sliding_window"),
        ("qwen2", {"layer_types": ["sliding_attention"] * 4}, "sliding_window"),
        ("tied, vpp 2", {"no_rope_layers": [1] * 4}, "no RoPE"),
        ("qwen3_moe", {"norm_topk_prob": False}, "norm_topk_prob"),
    ],
)
def test_a_config_with_other_logits_than_megatrons_is_refused(
    folder, case, change, named, tmp_path
):
    other = shutil.copytree(folder / case / "hf", tmp_path / "other")
    theirs = folder / case / "theirs"
    edit_json(other / "config.json", **change)
    assert logit_error(other, theirs) > 1e-4
    with pytest.raises(snugfit.SnugfitError, match=named):
        snugfit.convert(theirs / "torch_dist", tmp_path / "hf", to="hf", hf_config=other)


def test_te_names_of_dense_layers_are_those_that_megatron_maps_its_own_to(folder, tmp_path):
    from torch.distributed.checkpoint import FileSystemReader

    snugfit.convert(folder / "gpt2/hf", tmp_path / "te", to="megatron", names="te", **LEGACY)
    state = torch.load(tmp_path / "te/release/mp_rank_00/model_optim_rng.pt")["model"]
    ours = {key.replace("layers.0.", "layers.") for key in state if state[key] is not None}
    reader = FileSystemReader(folder / "gpt2/theirs/torch_dist/iter_0000007")
    theirs = {key for key in reader.read_metadata().state_dict_metadata if "/shard" not in key}
    assert {key for key in ours if not any(f"layers.{n}." in key for n in "123")} == theirs
