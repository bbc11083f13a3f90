"""Bad sources and impossible requests are named, and nothing is written."""

import argparse
import collections
import json
import os
import pickle
import random
import shutil
import subprocess
import sys
import tracemalloc
import zipfile

import pytest
import torch
from convertible_models import (
    as_foreign,
    assert_same_tensors,
    edit_ranks,
    load_tensors,
    rank_file,
    save_tensors,
)
from tiny_models import edit_json

import snugfit
from snugfit import SnugfitError
from snugfit.checkpoints.streaming import copying, pickles

LEGACY = {"layout": "legacy", "names": "local"}
UP, NORM = "model.layers.1.mlp.up_proj.weight", "decoder.layers.0.input_layernorm.weight"


@pytest.fixture
def refused(tmp_path):
    def check(message, source, to="megatron", **options):
        before = set(tmp_path.iterdir())
        with pytest.raises(SnugfitError, match=message):
            snugfit.convert(source, tmp_path / "output", to=to, **options)
        assert set(tmp_path.iterdir()) == before

    return check


@pytest.fixture
def source(model_of, tmp_path):
    return shutil.copytree(model_of(), tmp_path / "source")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda x: x.pop(UP), f"lacks '{UP}'"),
        (lambda x: x.update(surplus=x[UP]), "nothing uses 'surplus'"),
        (lambda x: x.update({UP.replace(".1.", ".4."): x[UP]}), "nothing uses 'model.layers.4"),
        (lambda x: x.update({UP: x[UP].T}), rf"'{UP}' has the shape \[32, 40\].*\[40, 32\]"),
        (lambda x: x.update({UP: x[UP].to(torch.int8)}), "up_proj.*dequantize"),
        (lambda x: x.update({UP: x[UP].half()}), "up_proj.*cannot hold both"),
    ],
)
def test_every_source_tensor_is_accounted_for(source, refused, change, message):
    change(tensors := load_tensors(source))
    save_tensors(source, tensors)
    refused(message, source)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model_type": "gemma2"}, "'gemma2'; the families are .*llama"),
        ({"model_type": ["llama"]}, "no Megatron form"),
        ({"tie_word_embeddings": True}, "set tie_word_embeddings to false"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.* should be a whole number up to"),
        ({"hidden_size": "32"}, "hidden_size.* should be a positive number"),
        ({"rope_parameters": 3}, "rope_parameters.* should be a JSON object"),
        ({"quantization_config": {"quant_method": "fp8"}}, "dequantize"),
    ],
)
def test_a_bad_config_is_named(source, refused, settings, message):
    edit_json(source / "config.json", **settings)
    refused(message, source)


@pytest.mark.parametrize(
    ("family", "options", "message"),
    [
        ("llama", {"tp": 3}, "4 attention heads; try --tp 2 or --tp 4"),
        ("llama", {"pp": 3}, "try --pp 2 or --pp 4 or uneven stages with --layers 2,1,1"),
        ("llama", {"pp": 3, "vpp": 2}, "--pp 3 with --vpp 2 does not divide the 4 layers"),
        ("llama", {"vpp": 2}, "needs --pp 2"),
        ("llama", {"ep": 2}, "needs a model with experts; try --ep 1"),
        ("llama", {"pp": 2, "layers": "3,2"}, "adding up to 4, as in 2,2"),
        ("llama", {"layers": "2;2"}, "whole numbers"),
        ("llama", {"vision_layers": "2"}, "has no vision tower"),
        ("llama", {"plan": "plan.json", "tp": 2}, "not both"),
        ("llama", {"to": "hf", "tp": 2}, "--tp applies only to --to megatron"),
        ("mixtral", {"ep": 3}, "4 experts; try --ep 2 or --ep 4"),
        ("mixtral", {"etp": 2, "layout": "legacy"}, "must divide --tp 1"),
        ("qwen2_vl", {"layout": "torch_dist"}, "only with --layout legacy"),
    ],
)
def test_an_impossible_layout_is_refused(model_of, refused, family, options, message):
    refused(message, model_of(family), **options)


@pytest.mark.parametrize(
    ("parallel", "gone", "named"),
    [
        ({"tp": 2}, "00", "00"),
        ({"tp": 2}, "01", "01"),
        ({"pp": 2}, "00_000", "00_000"),
        ({"pp": 2}, "00_001", "00_001"),
        ({"pp": 4}, "00_002", "00_002"),
        ({"pp": 2, "vpp": 2}, "00_001", "00_001"),
        ({"ep": 2}, "00_001", "00_001"),
        ({"tp": 2, "pp": 2, "ep": 2}, "01_001_000", "01_001_000"),
        ({"tp": 2, "pp": 2, "ep": 2}, "01_*", "01_000_000"),
        ({"tp": 2, "pp": 2, "ep": 2}, "*_001", "00_000_001"),
        ({"tp": 2, "ep": 2, "etp": 1}, "01_001", "01_001"),
    ],
)
def test_a_missing_rank_is_named(model_of, converted, refused, parallel, gone, named):
    checkpoint = converted(model_of("mixtral"), **parallel, **LEGACY)
    for folder in checkpoint.glob(f"release/mp_rank_{gone}"):
        shutil.rmtree(folder)
    refused(f"mp_rank_{named} is missing", checkpoint, "hf")


@pytest.mark.parametrize(
    ("layout", "file"),
    [
        ("legacy", "mp_rank_01/model_optim_rng.pt"),
        ("torch_dist", "__1_0.distcp"),
        ("torch_dist", ".metadata"),
    ],
)
def test_a_truncated_or_missing_file_is_named(model_of, converted, refused, layout, file):
    checkpoint = converted(model_of(), tp=2, layout=layout)
    path = checkpoint / "release" / file
    for size in (path.stat().st_size - 1, path.stat().st_size // 2, 0):
        os.truncate(path, size)
        refused(f"{file} is truncated", checkpoint, "hf")
    path.unlink()
    refused(f"{file}( is missing|: No such file)", checkpoint, "hf")


def test_a_truncated_shard_is_named(source, refused):
    os.truncate(source / "model.safetensors", 50_000)
    refused(r"model\.safetensors is truncated", source)


@pytest.mark.parametrize(
    ("change", "ranks", "message"),
    [
        (lambda x: x["model"].pop(NORM), "01", f"mp_rank_01.*lacks '{NORM}'"),
        (lambda x: x["model"].pop(NORM), "*", f"it lacks '{NORM}'"),
        (lambda x: x["model"].update(surplus=torch.ones(2)), "*", "nothing uses 'surplus'"),
        (lambda x: x["model"][NORM].neg_(), "01", f"should hold the same '{NORM}'"),
        (lambda x: x["model"].update({NORM: "text"}), "01", "not a plain tensor"),
        (lambda x: x.update(iteration=5), "01", "from different checkpoints"),
        (lambda x: x.update(checkpoint_version=1.0), "*", "checkpoint_version 3"),
        (lambda x: x.update(args=argparse.Namespace(rotary_interleaved=True)), "*", "interleaved"),
    ],
)
def test_a_rank_that_does_not_fit_is_named(model_of, converted, refused, change, ranks, message):
    edit_ranks(checkpoint := converted(model_of(), tp=2, **LEGACY), change, ranks)
    refused(message, checkpoint, "hf")


def test_a_bias_that_training_filled_is_not_dropped(model_of, converted, refused):
    checkpoint = converted(model_of(attention_bias=True), **LEGACY)
    edit_ranks(checkpoint, lambda x: x["model"]["decoder.layers.0.mlp.linear_fc2.bias"].fill_(1))
    refused("linear_fc2.bias' is no longer zero", checkpoint, "hf")


@pytest.mark.slow
def test_a_foreign_checkpoint_needs_the_right_config(model_of, converted, refused):
    checkpoint = as_foreign(converted(model_of()))
    refused("carries no config.*--hf-config", checkpoint, "hf")
    refused("does not match", checkpoint, "hf", hf_config=model_of("qwen3"))
    refused("cannot be tied", checkpoint, "hf", hf_config=model_of(tie_word_embeddings=True))
    larger = as_foreign(converted(model_of(vocab_size=300)))
    refused("more than padding explains", larger, "hf", hf_config=model_of())
    with pytest.raises(SnugfitError, match="more than padding explains"):
        snugfit.diff(larger, model_of())


@pytest.mark.slow
def test_a_given_config_is_compared_with_the_checkpoints_own(model_of, converted, refused):
    checkpoint = converted(model_of())
    same_shapes = model_of(num_attention_heads=8, num_key_value_heads=4, head_dim=6)
    refused(r"heads \[4\], but --hf-config has \[8\]", checkpoint, "hf", hf_config=same_shapes)
    larger = converted(model_of(vocab_size=104))
    refused("more than padding explains", larger, "hf", hf_config=model_of())
    refused("rms_norm_eps 1e-06, where", checkpoint, "hf", hf_config=model_of(rms_norm_eps=0.5))


@pytest.mark.parametrize(
    ("family", "args", "message"),
    [
        ("llama", {"use_rope_scaling": True}, "rope_scaling {'llama3': 8}, where .* it off"),
        ("llama", {"rotary_seq_len_interpolation_factor": 4}, "rope_scaling {'linear': 4}"),
        ("llama", {"position_embedding_type": "yarn"}, "rope_scaling {'yarn'"),
        ("llama", {"rotary_base": 500000}, "rope_theta 500000, where the config has 10000"),
        ("llama", {"rotary_percent": 0.5}, "partial_rotary_factor 0.5"),
        ("llama", {"layernorm_epsilon": 0.5}, "rms_norm_eps 0.5"),
        ("llama", {"softmax_type": "off-by-one"}, "softmax_type off-by-one"),
        ("llama", {"window_size": (7, 0)}, "sliding_window 8 in layers 0-3"),
        ("mistral", {"window_size": None, "seq_length": 6}, "off, where the config has 5 in"),
        ("mistral", {"window_attn_skip_freq": 3}, "5 in layers 0-1 and 3,"),
        ("smollm3", {"no_rope_freq": 2}, "no RoPE in layers 1 and 3, where the config has 2"),
        ("mixtral", {"moe_router_topk": 3}, "num_experts_per_tok 3"),
        ("mixtral", {"moe_router_pre_softmax": True}, "norm_topk_prob off"),
        ("deepseek_v3", {"rope_type": None, "rotary_scaling_factor": 40}, "{'yarn': 40"),
        ("deepseek_v3", {"moe_router_group_topk": None}, "topk_group off"),
        # Other spellings of what the config says, and arguments that have no effect.
        ("smollm3", {"no_rope_freq": 3}, None),
        ("mistral", {"window_size": [4, 0], "window_attn_skip_freq": [1, 1, 1, 1]}, None),
        ("mistral", {"window_size": None, "seq_length": 5}, None),
        ("llama", {"use_rope_scaling": False, "rope_scaling_factor": 32.0}, None),
        ("deepseek_v3", {"moe_router_pre_softmax": True, "rope_type": "yarn"}, None),
    ],
)
def test_the_config_must_compute_what_was_trained(
    model_of, converted, refused, family, args, message
):
    checkpoint = converted(model_of(family), **LEGACY)
    edit_ranks(checkpoint, lambda x: x.update(args=argparse.Namespace(**args)))
    if message:
        refused(message, checkpoint, "hf")
    else:
        checkpoint = converted(checkpoint, "hf")
    assert snugfit.diff(checkpoint, model_of(family)).identical


def test_a_config_that_megatron_cannot_compute_was_not_trained_there(source, converted, refused):
    edit_json(source / "config.json", rope_scaling={"rope_type": "dynamic", "factor": 2.0})
    assert_same_tensors(converted(checkpoint := converted(source, **LEGACY), "hf"), source)
    edit_ranks(checkpoint, lambda x: x.update(args=argparse.Namespace(num_layers=4)))
    refused("another rope_type.*'dynamic'", checkpoint, "hf")


def test_the_config_gets_the_type_that_training_left(model_of, converted):
    checkpoint = converted(model_of(dtype="bfloat16"))
    edit_json(checkpoint / "hf/config.json", dtype="float16")
    config = json.loads((converted(checkpoint, "hf") / "config.json").read_text())
    assert config["dtype"] == "bfloat16"


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("tokenizer.json", None),
        ("tokenizer_config.json", None),
        ("generation_config.json", None),
        ("chat_template.jinja", b"{% for m in messages %}{{ m.content }}{% endfor %}"),
        # Two pieces and a trainer_spec, as in SentencePiece's sentencepiece_model.proto.
        ("tokenizer.model", b"\x0a\x03\x0a\x01a\x0a\x03\x0a\x01b\x12\x02\x18\x02"),
    ],
)
def test_a_truncated_companion_is_named(source, converted, refused, name, content):
    content = content or (source / name).read_bytes()
    (source / name).write_bytes(content)
    checkpoint = converted(source)
    for size in (len(content) - 2, 5, 0):
        os.truncate(source / name, size)
        os.truncate(checkpoint / "hf" / name, size)
        refused(name, source, dry_run=True)
        refused(name, checkpoint, "hf")


def test_a_missing_stage_is_not_taken_for_a_frozen_language_model(model_of, converted, refused):
    checkpoint = converted(source := model_of("qwen2_vl"), pp=2, layers="0,4")
    shutil.rmtree(checkpoint / "release/mp_rank_00_001")
    refused("mp_rank_00_001 is missing", checkpoint, "hf", hf_config=source)


class MakesAFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.slow
def test_pickles_are_read_without_running_them(model_of, converted, refused, tmp_path):
    marker = MakesAFolder(tmp_path / "ran")
    args = argparse.Namespace(hook=marker, params_dtype=torch.bfloat16, num_layers=4)
    checkpoint = converted(model_of(), **LEGACY)
    edit_ranks(checkpoint, lambda x: x.update(args=args, rng_state=collections.deque([marker])))
    assert_same_tensors(converted(checkpoint, "hf"), model_of())
    checkpoint = converted(model_of())
    (checkpoint / "release/.metadata").write_bytes(pickle.dumps(marker))
    refused("damaged", checkpoint, "hf")
    assert not (tmp_path / "ran").exists()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["legacy", "torch_dist"])
def test_damaged_headers_give_one_line_or_the_same_tensors(model_of, converted, layout):
    source = model_of(num_hidden_layers=1)
    checkpoint = converted(source, layout=layout)
    path = rank_file(checkpoint, "00") if layout == "legacy" else checkpoint / "release/.metadata"
    original, draw, refusals = path.read_bytes(), random.Random(0), 0
    for _ in range(100):
        damaged = bytearray(original)
        damaged[draw.randrange(-1200, 2400)] ^= 1 << draw.randrange(8)
        path.write_bytes(damaged)
        try:
            result = snugfit.diff(source, checkpoint)
        except SnugfitError:
            refusals += 1
        else:  # the bit was a value's, or meant nothing
            assert len(result.differences) <= 1
    assert refusals > 20


@pytest.mark.parametrize("size", [b"Nr\xff\xff\xff\x03", b"\x96\0\0\0\x40\0\0\0\0"])
def test_a_size_in_a_pickle_reserves_no_memory(size):
    """An index of the memo, and the length of a bytearray."""
    tracemalloc.start()
    try:
        with pytest.raises(ValueError):
            pickles.loads(pickle.PROTO + b"\5" + size)
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
    finally:
        tracemalloc.stop()


def test_rank_files_are_sound_archives_that_pytorch_can_map(model_of, converted):
    path = rank_file(converted(model_of(), tp=2, **LEGACY), "01")
    assert zipfile.ZipFile(path).testzip() is None
    mapped, loaded = (torch.load(path, mmap=each, weights_only=True) for each in (True, False))
    assert torch.equal(mapped["model"][NORM], loaded["model"][NORM])


@pytest.mark.parametrize(
    "text", [b"release\r\n", b"\xef\xbb\xbfrelease", "release\n".encode("utf-16")]
)
def test_the_tracker_may_come_from_any_editor(model_of, converted, text):
    checkpoint = converted(model_of())
    (checkpoint / "latest_checkpointed_iteration.txt").write_bytes(text)
    assert snugfit.diff(checkpoint, checkpoint / "release").identical


def test_a_tracker_or_record_that_cannot_be_followed(model_of, converted, refused):
    tracker = (checkpoint := converted(model_of())) / "latest_checkpointed_iteration.txt"
    tracker.write_text("12")
    refused("iter_0000012 is missing", checkpoint, "hf")
    tracker.write_text("")
    refused("should hold a number", checkpoint, "hf")
    tracker.unlink()
    refused("name an iteration, as in .*release", checkpoint, "hf")
    edit_json(checkpoint / "snugfit_convert.json", version=2)
    refused("upgrade Snugfit", checkpoint / "release", "hf")


@pytest.mark.slow
def test_only_an_untouched_earlier_output_is_replaced(source, converted):
    def again(origin, target, **options):
        snugfit.convert(origin, target, to="megatron", tp=2, **options)

    checkpoint = converted(source)
    with pytest.raises(SnugfitError, match="add --overwrite"):
        again(source, checkpoint)
    with pytest.raises(SnugfitError, match="would replace the input"):
        again(checkpoint, checkpoint, overwrite=True)
    with pytest.raises(SnugfitError, match="not an earlier output"):
        again(checkpoint, source, overwrite=True)
    again(source, checkpoint, overwrite=True)
    for added in ("iter_0000100", ".git", "hf/notes", "release/mp_rank_00"):
        (checkpoint / added).mkdir()
        with pytest.raises(SnugfitError, match="not an earlier output"):
            again(source, checkpoint, overwrite=True)
        (checkpoint / added).rmdir()


def test_a_failed_or_faulty_write_leaves_nothing(source, refused, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(copying, "_fill", full)
    refused("No space left", source)
    monkeypatch.setattr(copying, "_fill", lambda *_: None)
    refused("did not read back", source)


def test_layouts_and_arguments_need_no_pytorch(model_of):
    config = json.loads((model_of() / "config.json").read_text())
    script = f"""
import sys
from snugfit.conversion.megatron import arguments, layout, model
arguments.megatron_arguments(model.read_megatron_spec({config!r}), layout.Layout())
sys.exit("torch" in sys.modules)"""
    subprocess.run([sys.executable, "-c", script], check=True)
