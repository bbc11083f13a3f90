"""Key names that nothing here can load, as Megatron's and MindSpeed-MM's sources spell them."""

import pytest
import torch
from convertible_models import assert_same_tensors, edit_ranks, load_rank, load_tensors
from torch.distributed.checkpoint import FileSystemReader

pytestmark = pytest.mark.slow

VISION, AUDIO = "image_encoder.encoder.", "audio_encoder.encoder."


def under(prefix, state):
    return {name.removeprefix(prefix): state[name] for name in state if name.startswith(prefix)}


def modules(state):
    return {name.removesuffix(".weight").removesuffix(".bias") for name in state}


def by_head(*parts):
    return torch.stack([part.unflatten(0, (4, -1)) for part in parts], 1).flatten(0, 2)


def test_transformer_engine_fuses_norms_and_groups_experts(model_of, converted):
    source = model_of("deepseek_v3")
    checkpoint = converted(source, tp=2, ep=4, layout="legacy", names="te")
    state, tensors = load_rank(checkpoint, "01_003"), load_tensors(source)
    attention = {"linear_q_down_proj", "linear_kv_down_proj", "linear_proj"}
    for name in ("linear_q_up_proj", "linear_kv_up_proj"):
        attention |= {name, f"{name}.layer_norm_weight"}
    shared = {"input_layernorm", *(f"self_attention.{name}" for name in attention)}
    dense = {"mlp.linear_fc1", "mlp.linear_fc1.layer_norm_weight", "mlp.linear_fc2"}
    assert modules(under("decoder.layers.0.", state)) == shared | dense
    layer = under("decoder.layers.1.", state)
    assert modules(layer) == shared | {
        "pre_mlp_layernorm",
        "mlp.router",
        "mlp.router.expert_bias",
        *(f"mlp.shared_experts.linear_fc{n}" for n in "12"),
        *(f"mlp.experts.linear_fc{n}.weight{expert}" for n in "12" for expert in "01"),
    }
    down = tensors["model.layers.1.mlp.experts.7.down_proj.weight"]
    assert torch.equal(layer["mlp.experts.linear_fc2.weight1"], down[:, 12:])
    uncut = tensors["model.layers.1.self_attn.q_a_proj.weight"]
    assert torch.equal(layer["self_attention.linear_q_down_proj.weight"], uncut)


def test_the_norm_before_experts_has_another_key_in_each_spec(model_of, converted):
    keys = {"te": "pre_mlp_layernorm.weight", "local": "mlp.linear_fc1.layer_norm_weight"}
    for names, key in keys.items():
        folder = converted(model_of("mixtral"), names=names) / "release"
        found = under(
            "decoder.layers.", FileSystemReader(folder).read_metadata().state_dict_metadata
        )
        assert found.keys() & keys.values() == {key}
        assert "mlp.experts.experts.linear_fc1._extra_state/shard_3.2_4.4" in found


def test_qwen2_vl_splits_each_tower_by_itself(model_of, converted):
    source = model_of("qwen2_vl")
    checkpoint = converted(source, tp=2, pp=3, layers="0,1,3", vision_layers="2,1,0")
    first, second, third = (load_rank(checkpoint, f"01_00{stage}") for stage in range(3))
    block = {"input_layernorm", "pre_mlp_layernorm", "mlp.linear_fc1", "mlp.linear_fc2"}
    block |= {"self_attention.linear_qkv", "self_attention.linear_proj"}
    blocks = {f"{VISION}blocks.layers.{n}.{name}" for n in "01" for name in block}
    assert modules(first) == blocks | {f"{VISION}patch_embed.proj"}
    projector = under("image_encoder.projector.", second)
    assert modules(projector) == {"layernorm", "encoder.linear_fc1", "encoder.linear_fc2"}
    assert second["text_decoder.embedding.word_embeddings.weight"].shape == (50, 32)
    assert modules(under("text_decoder.decoder.layers.2.", third)) == block
    assert "text_decoder.output_layer.weight" in third

    old, new = (
        under("visual.blocks.2.", load_tensors(source)),
        under(f"{VISION}blocks.layers.0.", second),
    )
    for kind in ("weight", "bias"):
        wanted = by_head(*old[f"attn.qkv.{kind}"].chunk(3)).chunk(2)[1]
        assert torch.equal(new[f"self_attention.linear_qkv.{kind}"], wanted)
        assert torch.equal(new[f"mlp.linear_fc1.{kind}"], old[f"mlp.fc1.{kind}"].chunk(2)[1])
    assert torch.equal(new["mlp.linear_fc2.bias"], old["mlp.fc2.bias"])
    merger = load_tensors(source)["visual.merger.mlp.0.weight"]
    assert torch.equal(projector["encoder.linear_fc1.weight"], merger.chunk(2)[1])
    assert_same_tensors(converted(checkpoint, "hf"), source)


def test_qwen2_5_vl_has_a_gated_vision_mlp(model_of, converted):
    source = model_of("qwen2_5_vl")
    state = load_rank(converted(source, tp=2), "01")
    old = under("visual.blocks.0.mlp.", load_tensors(source))
    wanted = torch.cat([old["gate_proj.bias"][14:], old["up_proj.bias"][14:]])
    assert torch.equal(state[f"{VISION}blocks.layers.0.mlp.linear_fc1.bias"], wanted)


def test_omnis_audio_key_gets_a_bias_of_zeros(model_of, converted):
    source, name = (
        model_of("qwen2_5_omni"),
        f"{AUDIO}blocks.layers.1.self_attention.linear_qkv.bias",
    )
    state = load_rank(checkpoint := converted(source), "00")
    old = under("thinker.audio_tower.layers.1.self_attn.", load_tensors(source))
    assert torch.equal(
        state[name], by_head(old["q_proj.bias"], torch.zeros(24), old["v_proj.bias"])
    )
    ends = {each for each in modules(under(AUDIO, state)) if not each.startswith("blocks")}
    assert ends == {"conv1", "conv2", "audio_bos_eos_token", "ln_post", "proj"}
    # Training leaves noise there, which changes no output.
    edit_ranks(checkpoint, lambda content: content["model"][name][6:12].fill_(1e-3))
    assert_same_tensors(converted(checkpoint, "hf"), source)


def test_deepseek_vl2_joins_the_compressing_projections(model_of, converted):
    source = model_of("deepseek_vl_v2")
    checkpoint, tensors = converted(source, tp=2, pp=2, ep=2), load_tensors(source)
    first, second = (load_rank(checkpoint, f"01_00{stage}_001") for stage in "01")
    old = under("language.model.layers.2.self_attn.", tensors)
    new = under("text_decoder.decoder.layers.0.self_attention.", second)
    linears = {"linear_qkv", "linear_qb", "linear_kvb", "linear_proj"}
    assert modules(new) == linears | {"q_layernorm", "k_layernorm"}
    joined = torch.cat([old["q_a_proj.weight"], old["kv_a_proj_with_mqa.weight"]])
    assert torch.equal(new["linear_qkv.weight"], joined)
    assert torch.equal(new["linear_kvb.weight"], old["kv_b_proj.weight"].chunk(2)[1])
    assert_same_tensors(under(VISION, first), under("vision.", tensors))
    assert {"image_newline", "view_seperator"} <= first.keys() & second.keys()
