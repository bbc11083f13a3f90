"""Adapters of every supported kind, run and merged, against PEFT."""

import json

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from tiny_models import load_peer, peer_logits, random_examples, save_peft_adapter, save_tiny_model

from snugfit.checkpoints.adapter import write_adapter
from snugfit.errors import SnugfitError
from snugfit.model import Batch, extract_adapter
from snugfit.model.merging import Merged
from snugfit.model.opening import open_model

EXAMPLES = random_examples([11, 30])
KINDS = {
    "rslora": {"use_rslora": True, "r": 16},
    "ranks": {
        "rank_pattern": {"1.self_attn.q_proj": 2, "(q|up)_proj": 5},
        "alpha_pattern": {"^model.layers.0.mlp.up_proj": 40},
        "use_rslora": True,
    },
    "head": {"modules_to_save": ["lm_head"]},
    "embedding": {"modules_to_save": ["embed_tokens"]},
    "both": {"modules_to_save": ["embed_tokens", "lm_head"]},
    "kept tie": {"modules_to_save": ["lm_head"], "ensure_weight_tying": True},
    "inner": {"modules_to_save": ["norm", "input_layernorm", "o_proj", "layers.1.mlp"]},
    "resized": {"vocabulary": 264},
    "resized and saved": {"vocabulary": 264, "modules_to_save": ["embed_tokens"]},
}


@pytest.fixture(scope="module", params=[True, False], ids=["tied", "untied"])
def base(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("base")
    return save_tiny_model(folder, tie_word_embeddings=request.param, attention_bias=True)


def merged_peer(stored, folder):
    merged = Merged(stored)
    tensors = {name: merged.read(name) for name in merged.layout}
    assert {k: (v.shape, v.dtype) for k, v in tensors.items()} == {
        k: (v.shape, v.dtype) for k, v in merged.layout.items()
    }
    folder.mkdir()
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(merged.config))
    return load_peer(folder)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=3e-4, rtol=1e-4)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_an_adapter_gives_pefts_logits_live_merged_and_saved_again(base, tmp_path, kind):
    expected = peer_logits(save_peft_adapter(base, tmp_path / "a", **KINDS[kind]), EXAMPLES)
    stored = open_model(tmp_path / "a")
    model = stored.load("fp32")
    assert_close(model.logits(Batch.pack(EXAMPLES)), expected)
    assert_close(peer_logits(merged_peer(stored, tmp_path / "merged"), EXAMPLES), expected)

    write_adapter(tmp_path, extract_adapter(model))
    peer = load_peer(base)
    peer.resize_token_embeddings(expected.shape[1], mean_resizing=False)
    assert_close(peer_logits(PeftModel.from_pretrained(peer, tmp_path), EXAMPLES), expected)


@pytest.mark.filterwarnings("ignore")
@torch.no_grad()
def test_transposed_weights_under_shorter_names_are_merged(tmp_path):
    base = save_tiny_model(tmp_path / "base", "gpt2")
    tensors = load_file(base / "model.safetensors")  # the published GPT-2 has no prefix
    tensors = {name.removeprefix("transformer."): each.clone() for name, each in tensors.items()}
    save_file(tensors, base / "model.safetensors")
    config = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    peer = get_peft_model(load_peer(base), config).eval()
    peer.save_pretrained(tmp_path / "a")
    merged = merged_peer(open_model(tmp_path / "a"), tmp_path / "merged")
    assert_close(peer_logits(merged, EXAMPLES), peer_logits(peer, EXAMPLES))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda tensors, head: tensors.pop(head), "lacks 'lm_head.weight'"),
        (lambda tensors, head: tensors.update({head: tensors[head][1:]}), "has shape"),
        (
            lambda tensors, _: tensors.update({"base_model.model.score.weight": torch.ones(2)}),
            "nothing uses 'score.weight'",
        ),
    ],
)
def test_a_saved_module_that_does_not_fit_is_refused(tiny_model, tmp_path, change, message):
    save_peft_adapter(tiny_model, tmp_path, modules_to_save=["lm_head"])
    path = tmp_path / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    change(tensors, "base_model.model.lm_head.weight")
    save_file(tensors, path)
    for use in (lambda stored: stored.load(), Merged):
        with pytest.raises(SnugfitError, match=message):
            use(open_model(tmp_path))
