import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, save_tiny_model

from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.weights import Weights, write_safetensors
from snugfit.errors import SnugfitError
from snugfit.families import read_spec
from snugfit.model import choose_device, load_model, loading, read_model_info
from snugfit.model.decoder import Decoder

UP, EMBEDDING = "model.layers.1.mlp.up_proj.weight", "model.embed_tokens.weight"


@pytest.fixture
def folder(tiny_model, tmp_path):
    return Path(shutil.copytree(tiny_model, tmp_path / "model"))


def edit_tensors(folder, changes):
    path = folder / "model.safetensors"
    tensors = load_file(path) | changes
    save_file({name: each.clone() for name, each in tensors.items() if each is not None}, path)


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"hidden_act": "relu2"}, "relu2"),
        ({"rope_scaling": {"rope_type": "dynamic", "factor": 2.0}}, "dynamic"),
        ({"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ({"rope_scaling": "linear"}, "rope_scaling"),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ({"is_causal": False}, "is_causal"),
        ({"per_layer_config": {"1": {"rms_norm_eps": 0.1}}}, "per_layer_config"),
        ({"transformers_weights": "other.safetensors"}, "transformers_weights"),
        ({"model_type": "gemma2", "use_bidirectional_attention": True}, "use_bidirectional"),
        ({"model_type": "smollm3", "sliding_window": 8}, "sliding_window"),
        ({"layer_types": ["chunked_attention"] * 2}, "chunked_attention"),
        ({"num_key_value_heads": 3}, "num_key_value_heads"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers"),
        ({"hidden_size": "64"}, "hidden_size"),
        ({"vocab_size": None}, "vocab_size"),
        ({"model_type": None}, "model_type"),
        ({"quantization_config": {"quant_method": "awq"}}, "already quantized"),
    ],
)
def test_a_config_that_is_not_understood_is_refused_by_name(folder, changes, named):
    edit_json(folder / "config.json", **changes)
    with pytest.raises(SnugfitError, match=named):
        read_model_info(folder)


def test_settings_that_are_off_pass(folder):
    edit_json(folder / "config.json", is_causal=True, per_layer_config=None)
    assert read_model_info(folder).layers == 2


def test_another_architecture_names_the_extra_that_it_needs(folder, monkeypatch):
    edit_json(folder / "config.json", model_type="gpt2")
    monkeypatch.setattr(loading, "find_spec", lambda name: None)
    with pytest.raises(SnugfitError, match=r"'gpt2'.*snugfit\[transformers\]"):
        read_model_info(folder)


@pytest.mark.parametrize("method", ["qlora", "lora"])
@pytest.mark.parametrize(
    ("name", "tensor", "message"),
    [
        (UP, None, "lacks"),
        ("model.layers.2.mlp.up_proj.weight", torch.zeros(160, 64), "nothing uses"),
        (UP, torch.zeros(64, 160), r"shape \[64, 160\]"),
        (UP, torch.zeros(160, 64, dtype=torch.int8), "I8"),
        (UP, torch.zeros(160, 64).put(torch.tensor(77), torch.tensor(torch.nan)), "NaN"),
        (EMBEDDING, torch.zeros(260, 64).put(torch.tensor(9), torch.tensor(-torch.inf)), "Inf"),
    ],
)
def test_a_bad_tensor_is_named(folder, method, name, tensor, message):
    edit_tensors(folder, {name: tensor})
    with pytest.raises(SnugfitError, match=message) as error:
        load_model(folder, method)
    assert name in str(error.value)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-1], "truncated"),
        (lambda content: content[:100], "truncated"),
        (lambda content: b"", "truncated"),
        (lambda content: content[:8] + b"[" + content[9:], "damaged"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_named(folder, damage, message):
    path = folder / "model.safetensors"
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(SnugfitError, match=rf"model\.safetensors .*{message}"):
        load_model(folder)


def test_pickled_weights_and_missing_shards_are_named(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(SnugfitError, match=r"pickled weights \(pytorch_model.bin\)"):
        load_model(folder)
    shard = max(save_tiny_model(folder, shard=True).glob("*.safetensors"))
    shard.unlink()
    with pytest.raises(SnugfitError, match=f"{shard.name} is missing"):
        load_model(folder)
    edit_json(folder / "model.safetensors.index.json", weight_map={UP: "../other.safetensors"})
    with pytest.raises(SnugfitError, match="same folder"):
        load_model(folder)


def test_a_tied_matrix_may_be_stored_twice_but_a_head_that_differs_is_kept(folder):
    edit_json(folder / "config.json", tie_word_embeddings=True)
    stored = load_file(folder / "model.safetensors")
    head, embedding = stored["lm_head.weight"].clone(), stored[EMBEDDING].clone()
    assert torch.equal(load_model(folder).head().weight, head)
    edit_tensors(folder, {"lm_head.weight": embedding})
    model = load_model(folder)
    assert model.head().weight is model.model.embed_tokens.weight


def test_safetensors_agree_with_the_library_both_ways(tmp_path):
    generator = torch.Generator().manual_seed(0)
    tensors = {
        f"{dtype} {shape}": torch.randn(shape, generator=generator).to(dtype)
        for dtype in (torch.float16, torch.float32, torch.bfloat16)
        for shape in [(3,), (0, 2), (37, 61), ()]
    }
    write_safetensors(tmp_path / "ours", tensors)
    torch.testing.assert_close(load_file(tmp_path / "ours"), tensors, atol=0, rtol=0)
    save_file(tensors, tmp_path / "theirs")
    weights = Weights([tmp_path / "theirs"])
    for read in (weights.read, weights.map):
        torch.testing.assert_close({name: read(name) for name in tensors}, tensors, atol=0, rtol=0)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak from /proc")
def test_the_16_bit_model_is_never_in_memory_whole(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "head_dim": 128}
    edit_json(tmp_path / "config.json", num_hidden_layers=32, **sizes)
    skeleton = Decoder(read_spec(read_json(tmp_path / "config.json"), ""))
    ones = {
        n: torch.ones((), dtype=torch.bfloat16).expand(p.shape)
        for n, p in skeleton.named_parameters()
    }
    write_safetensors(tmp_path / "model.safetensors", ones)
    script = (
        "import sys, pathlib; from snugfit import hardware, model\n"
        "model.load_model(pathlib.Path(sys.argv[1]), 'qlora')\n"
        "before = hardware.peak_memory()\n"
        "model.load_model(pathlib.Path(sys.argv[2]), 'qlora')\n"
        "assert not {'transformers', 'torch._dynamo'} & sys.modules.keys()\n"
        "print(hardware.peak_memory() - before)"
    )
    grown = int(subprocess.check_output([sys.executable, "-c", script, tiny_model, tmp_path]))
    assert grown < 0.7 * (tmp_path / "model.safetensors").stat().st_size


@pytest.mark.parametrize("device", ["abacus", "cuda:99", "meta"])
def test_a_device_that_is_not_there_is_named(device):
    with pytest.raises(SnugfitError, match=device):
        choose_device(device)
