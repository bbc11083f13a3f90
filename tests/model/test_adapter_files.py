import pytest
import torch
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, save_peft_adapter

from snugfit.checkpoints.adapter import LoraSettings, read_adapter, write_adapter
from snugfit.errors import SnugfitError
from snugfit.model import add_lora, extract_adapter, load_model
from snugfit.model.opening import open_model

Q = "base_model.model.model.layers.0.self_attn.q_proj"
A, B = f"{Q}.lora_A.weight", f"{Q}.lora_B.weight"


@pytest.fixture
def adapter(tiny_model, tmp_path):
    model = load_model(tiny_model)
    add_lora(model, LoraSettings(rank=16, alpha=8, targets=("q_proj",)))
    write_adapter(tmp_path, extract_adapter(model, str(tiny_model)))
    return tmp_path


@pytest.mark.parametrize(
    ("rename", "message"),
    [
        (lambda name: name.replace(A, A.removeprefix("base_model.")), "not a LoRA matrix"),
        (lambda name: name.replace("model.layers.0", "layers.0"), "lacks 'model.layers.0"),
        (lambda name: name.replace("0.self_attn.q", "0.self_attn.o"), "nothing uses .*o_proj"),
        (lambda name: "" if name == B else name, "no partner"),
        (lambda name: "" if Q in name else name, "lacks .*layers.0.self_attn.q_proj"),
        (lambda name: {A: B, B: A}.get(name, name), "shapes"),
        (lambda name: "", "lacks"),
    ],
)
def test_a_missing_or_unused_tensor_is_an_error_never_a_no_op(adapter, rename, message):
    path = adapter / "adapter_model.safetensors"
    save_file({rename(k): v.clone() for k, v in load_file(path).items() if rename(k)}, path)
    with pytest.raises(SnugfitError, match=message):
        open_model(adapter).load()


def test_rank_stabilized_lora_is_scaled_by_the_root_of_the_rank(adapter):
    assert read_adapter(adapter).settings.scale == 8 / 16
    edit_json(adapter / "adapter_config.json", use_rslora=True)
    assert read_adapter(adapter).settings.scale == 8 / 4


@pytest.mark.parametrize(
    "option",
    [
        {"use_dora": True},
        {"use_next_years_method": True},
        {"init_lora_weights": "pissa"},
        {"modules_to_save": "lm_head"},
        {"alpha_pattern": {"q_(": 2}},
        {"rank_pattern": {"q_proj": 0}},
        {"trainable_token_indices": [1]},
        {"layers_to_transform": 0},
        {"bias": "all"},
        {"peft_type": "IA3"},
        {"r": 0},
        {"lora_alpha": "8"},
        {"lora_alpha": 10**400},
    ],
)
def test_an_option_that_we_do_not_know_is_refused(adapter, option):
    edit_json(adapter / "adapter_config.json", **option)
    with pytest.raises(SnugfitError, match=rf"\b{next(iter(option))}\b"):
        read_adapter(adapter)


def test_nan_in_an_adapter_is_refused(adapter):
    path = adapter / "adapter_model.safetensors"
    tensors = {name: each.clone() for name, each in load_file(path).items()}
    save_file(tensors | {B: tensors[B] + torch.nan}, path)
    with pytest.raises(SnugfitError, match="NaN"):
        read_adapter(adapter)


def test_a_tokenizer_that_cannot_be_used_is_not_dropped_in_silence(adapter, caplog):
    read_adapter(adapter)
    assert not caplog.text
    (adapter / "added_tokens.json").write_text('{"<|end|>": 260}')
    read_adapter(adapter)
    assert "added_tokens.json but no tokenizer.json" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("added_tokens.json", '{"<|end|>": 260}', "tokens of its own"),
        ("chat_template.jinja", "{{ messages }}", "a chat template of its own"),
    ],
)
def test_an_adapter_never_runs_without_its_own_tokens(tiny_model, tmp_path, name, content, message):
    save_peft_adapter(tiny_model, tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<|pad|>": 3}')  # the base has it too
    assert open_model(tmp_path).adapter
    (tmp_path / name).write_text(content)
    with pytest.raises(SnugfitError, match=message):
        open_model(tmp_path)
