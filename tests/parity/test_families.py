"""Our decoder against Transformers, on tiny models in which every parameter is random."""

import json
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from tiny_models import (
    NATIVE_FAMILIES,
    USUAL,
    edit_json,
    load_peer,
    peer_logits,
    random_examples,
    save_tiny_model,
)

from snugfit.checkpoints.hub import find_model
from snugfit.data import Tokenizer
from snugfit.inference.engine import Sampling, complete
from snugfit.model import Batch, load_model, read_model_info, save_model

SHORT, LONG = [1.0 + i / 10 for i in range(8)], [2.0 + i for i in range(8)]
GEMMA = {"head_dim": 32, "query_pre_attn_scalar": 24, "sliding_window": 5}
UNUSUAL = USUAL | {
    "llama": {"attention_bias": True, "mlp_bias": True, "head_dim": 24},
    "smollm3": {"no_rope_layer_interval": 2},
    "mistral": {"sliding_window": 7},
    "qwen2": {"use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    "qwen3": {"head_dim": 32, "tie_word_embeddings": True},
    "gemma2": GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": GEMMA | {"sliding_window_pattern": 2},
    "phi3": {
        "sliding_window": 30,
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 16,
        "rope_scaling": {"type": "longrope", "short_factor": SHORT[:4], "long_factor": LONG[:4]},
    },
}
ORIGINAL = {"original_max_position_embeddings": 32}
ROPES = [
    {"rope_type": "default"},
    {"type": "linear", "factor": 4.0},
    {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
    | ORIGINAL,
    {"rope_type": "yarn", "factor": 16.0} | ORIGINAL,
    {"rope_type": "yarn", "factor": 16.0, "mscale": 0.7, "mscale_all_dim": 1.3, "beta_fast": 2.0}
    | {"truncate": False}
    | ORIGINAL,
    {"rope_type": "longrope", "short_factor": SHORT, "long_factor": LONG} | ORIGINAL,
]


@pytest.fixture(scope="module", params=NATIVE_FAMILIES)
def folder(request, tmp_path_factory):
    family, settings = request.param, UNUSUAL.get(request.param, {})
    return save_tiny_model(tmp_path_factory.mktemp(family), family, shard=True, **settings)


def assert_same_logits(folder, lengths=(9, 70, 20)):
    examples = random_examples(lengths)
    with torch.no_grad():
        model = load_model(folder)
        assert model.info.native
        ours = model.logits(Batch.pack(examples))
        theirs = peer_logits(load_peer(folder), examples)
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)


def test_logits_match(folder, each_backend):
    assert_same_logits(folder)


@pytest.mark.parametrize("recompute", [False, True])
def test_losses_and_every_gradient_match(folder, each_backend, recompute):
    examples = random_examples([9, 41, 1, 20])
    batch = Batch.pack(examples)
    model, peer = load_model(folder, "full"), load_peer(folder)
    model.recompute = recompute
    ours = model.token_losses(batch)
    logits = peer_logits(peer, examples)[batch.loss_rows]
    theirs = F.cross_entropy(logits, batch.targets, reduction="none")
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=1e-4)
    ours.mean().backward()
    theirs.mean().backward()
    torch.testing.assert_close(
        {name: each.grad for name, each in model.named_parameters()},
        {name: each.grad for name, each in peer.named_parameters()},
        atol=2e-5,
        rtol=1e-3,
    )
    assert read_model_info(folder).parameters == peer.num_parameters()


def test_cached_generation_is_transformers_greedy_output(folder, each_backend):
    """Two lanes serve four prompts, and the answers cross every window and LongRoPE's switch."""
    prompts = [each.ids.tolist() for each in random_examples([3, 12, 1, 25])]
    stops = list(range(0, 260, 20))
    ours = complete(load_model(folder), prompts, stops, Sampling(14), batch_size=2)
    peer = load_peer(folder)
    for prompt, completion in zip(prompts, ours, strict=True):
        ids = torch.tensor([prompt])
        theirs = peer.generate(ids, max_new_tokens=14, do_sample=False, eos_token_id=stops)
        theirs = theirs[0, len(prompt) :].tolist()
        assert completion.stopped == (theirs[-1] in stops)
        assert completion.ids == theirs[: len(theirs) - completion.stopped]


def test_a_saved_model_gives_transformers_our_logits(folder, tmp_path):
    model, examples = load_model(folder, "full"), random_examples([12])
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(1.1)
        save_model(model, folder, tmp_path)
        ours = model.logits(Batch.pack(examples))
        torch.testing.assert_close(
            ours, peer_logits(load_peer(tmp_path), examples), atol=1e-4, rtol=1e-4
        )
        assert torch.equal(ours, load_model(tmp_path, "full").logits(Batch.pack(examples)))


@pytest.mark.parametrize("rope", ROPES, ids=lambda rope: next(iter(rope.values())))
@pytest.mark.parametrize("layout", ["rope_parameters", "rope_scaling"])
def test_rope_scaling_in_both_layouts(tmp_path, rope, layout):
    config = save_tiny_model(tmp_path) / "config.json"
    if layout == "rope_parameters":
        edit_json(config, rope_parameters=rope | {"rope_theta": 300.0})
    else:
        edit_json(config, drop=["rope_parameters"], rope_scaling=rope, rope_theta=300.0)
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("family", NATIVE_FAMILIES)
def test_a_config_of_sizes_alone_takes_the_familys_defaults(tmp_path, family):
    config = save_tiny_model(tmp_path, family, num_hidden_layers=6) / "config.json"
    sizes = ("model_type", "_size", "_layers", "_heads", "_token_id")
    if family == "granitemoehybrid":  # its defaults make a model of another design
        sizes += ("layer_types", "_experts", "position_embedding_type")
    keys = json.loads(config.read_text())
    edit_json(config, drop=[k for k in keys if not k.endswith(sizes) or k == "no_rope_layers"])
    assert_same_logits(tmp_path, [20])


@pytest.mark.parametrize(
    "other", [{"num_local_experts": 2}, {"layer_types": ["mamba", "attention"]}]
)
def test_granite_4_with_experts_or_mamba_is_left_to_transformers(tmp_path, other):
    assert not read_model_info(save_tiny_model(tmp_path, "granitemoehybrid", **other)).native


@pytest.mark.parametrize("family", ["olmo2", "granite"])
@torch.no_grad()
def test_a_setting_that_our_decoder_lacks_leads_these_to_transformers(tmp_path, family):
    rope = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 300.0}
    model = load_model(save_tiny_model(tmp_path, family, rope_parameters=rope))
    examples = random_examples([9])
    assert not model.info.native
    theirs = peer_logits(load_peer(tmp_path), examples)
    torch.testing.assert_close(model.logits(Batch.pack(examples)), theirs, atol=1e-4, rtol=1e-4)


def test_gemma3_in_the_older_layout(tmp_path):
    save_tiny_model(tmp_path, "gemma3_text", num_hidden_layers=3, **GEMMA)
    edit_json(
        tmp_path / "config.json",
        drop=["rope_parameters", "layer_types", "_sliding_window_pattern"],
        sliding_window_pattern=3,
        rope_theta=500.0,
        rope_local_base_freq=50.0,
        rope_scaling={"rope_type": "linear", "factor": 8.0},
    )
    assert_same_logits(tmp_path)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_weights_stay_in_their_stored_type(tmp_path, dtype, each_backend):
    assert_same_logits(save_tiny_model(tmp_path, dtype=dtype))
    matrices = [each for each in load_model(tmp_path).parameters() if each.ndim == 2]
    assert {each.dtype for each in matrices} == {getattr(torch, dtype)}


@pytest.mark.slow
@pytest.mark.network
def test_the_real_smollm2():
    source = find_model("HuggingFaceTB/SmolLM2-135M")
    prompt = Tokenizer.load(source.folder).encode_prompt("The capital of France is")
    model, peer = load_model(source.folder), load_peer(source.folder)
    [ours] = complete(model, [prompt], (), Sampling(4))
    theirs = peer.generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)[0]
    assert prompt + ours.ids == theirs.tolist()
    examples = [SimpleNamespace(ids=theirs.numpy(), trained=theirs.numpy() >= 0)]
    with torch.no_grad():
        logits = model.logits(Batch.pack(examples))
        torch.testing.assert_close(logits, peer_logits(peer, examples), atol=2e-3, rtol=1e-4)
