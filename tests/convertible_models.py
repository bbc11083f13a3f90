"""Tiny random checkpoints of every family that `convert` knows, with every value random."""

import json
from pathlib import Path

from tiny_models import save_tokenizer

VOCABULARY = 100
_TEXT = {
    "vocab_size": VOCABULARY,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 64,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
_WIDE_HEADS = _TEXT | {"head_dim": 12}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 24}
_DEEPSEEK = (_TEXT | _EXPERTS) | {
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "first_k_dense_replace": 1,
    "kv_lora_rank": 12,
    "q_lora_rank": 20,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 14,
}
_MROPE = _TEXT | {"rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
_PATCHES = {"depth": 3, "num_heads": 4, "patch_size": 2}
_VISION = _PATCHES | {"hidden_size": 16, "intermediate_size": 28, "out_hidden_size": 32}
_AUDIO = {"encoder_layers": 2, "encoder_attention_heads": 4, "encoder_ffn_dim": 20, "d_model": 24}
SETTINGS = {
    "llama": _WIDE_HEADS,
    "mistral": _WIDE_HEADS | {"sliding_window": 5},
    "smollm3": _TEXT | {"no_rope_layer_interval": 3},
    "qwen2": _TEXT,
    "qwen3": _WIDE_HEADS,
    "gpt2": {"vocab_size": VOCABULARY, "n_embd": 32, "n_layer": 4, "n_head": 4, "n_positions": 64},
    "mixtral": _TEXT | {"num_local_experts": 4},
    "qwen3_moe": _WIDE_HEADS | _EXPERTS | {"num_experts": 4, "norm_topk_prob": True},
    "deepseek_v2": _DEEPSEEK | {"q_lora_rank": None, "routed_scaling_factor": 1.5},
    "deepseek_v3": _DEEPSEEK | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1},
    "qwen2_vl": {
        "text_config": _MROPE,
        "vision_config": _PATCHES | {"embed_dim": 16, "hidden_size": 32},
    },
    "qwen2_5_vl": {"text_config": _MROPE, "vision_config": _VISION, "tie_word_embeddings": True},
    "qwen2_5_omni": {
        "thinker_config": {
            "text_config": _MROPE,
            "vision_config": _VISION,
            "audio_config": _AUDIO | {"output_dim": 32, "num_mel_bins": 6},
        },
        "enable_audio_output": False,
    },
    "deepseek_vl_v2": {},
}
MULTIMODAL = ("qwen2_vl", "qwen2_5_vl", "qwen2_5_omni", "deepseek_vl_v2")
WITH_EXPERTS = ("mixtral", "qwen3_moe", "deepseek_v2", "deepseek_v3", "deepseek_vl_v2")


def build_model(family, **settings):
    import torch
    import transformers

    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(SETTINGS[family] | settings))
    )
    with torch.random.fork_rng():
        if family in MULTIMODAL:
            name = type(config).__name__.replace("Config", "ForConditionalGeneration")
            model = getattr(transformers, name)(config)
        else:
            model = transformers.AutoModelForCausalLM.from_config(config)
        torch.manual_seed(0)
        for name, tensor in model.state_dict().items():
            tensor.normal_(float(tensor.ndim == 1 and name.endswith("weight")), 0.2)
    return model.eval()


def save_model(folder, family="llama", *, dtype="float32", as_in_memory=False, **settings):
    """`as_in_memory` keeps Transformers 5's own names, and so stacks the experts."""
    import torch

    if family == "deepseek_vl_v2":
        return _save_deepseek_vl(Path(folder), dtype, **settings)
    model = build_model(family, **settings).to(getattr(torch, dtype))
    model.save_pretrained(folder, save_original_format=not as_in_memory)
    save_tokenizer(folder)
    return Path(folder)


def _save_deepseek_vl(folder, dtype, **settings):
    """Transformers lacks it. The names and shapes follow DeepSeek's modeling code."""
    import torch
    from tiny_models import edit_json

    settings = SETTINGS["deepseek_v3"] | settings
    save_model(folder, "deepseek_v3", dtype=dtype, **settings)
    linears = {"patch_embed.proj": (8, 3, 2, 2), "norm": (8,), "attn_pool.norm": (8,)}
    linears |= {"attn_pool.q": (8, 8), "attn_pool.kv": (16, 8), "attn_pool.proj": (8, 8)}
    for block in ("blocks.0", "blocks.1", "attn_pool"):
        linears |= {f"{block}.mlp.fc1": (29, 8), f"{block}.mlp.fc2": (8, 29)}
    for block in ("blocks.0", "blocks.1"):
        linears |= {f"{block}.attn.qkv": (24, 8), f"{block}.attn.proj": (8, 8)}
        linears |= {f"{block}.norm1": (8,), f"{block}.norm2": (8,)}
    linears = {f"vision.{name}": shape for name, shape in linears.items()}
    linears |= {"projector.layers.0": (32, 32), "projector.layers.2": (32, 32)}
    shapes = {"vision.pos_embed": (1, 9, 8), "vision.attn_pool.latent": (1, 1, 8)}
    shapes |= {"image_newline": (32,), "view_seperator": (32,)}
    for name, shape in linears.items():
        shapes |= {f"{name}.weight": shape, f"{name}.bias": shape[:1]}
    generator = torch.Generator().manual_seed(0)
    tensors = {f"language.{name}": tensor for name, tensor in load_tensors(folder).items()}
    for name, shape in shapes.items():
        tensors[name] = torch.randn(shape, generator=generator).to(getattr(torch, dtype))
    save_tensors(folder, tensors)
    (folder / "config.json").write_text("{}")
    edit_json(
        folder / "config.json",
        model_type="deepseek_vl_v2",
        language_config=settings | {"topk_method": "noaux_tc", "n_shared_experts": 1},
        vision_config={
            "layers": 2,
            "width": 8,
            "mlp_ratio": 3.7362,
            "patch_size": 2,
            "image_size": 6,
        },
        projector_config={"input_dim": 8, "n_embed": 32},
    )
    return folder


def load_tensors(folder):
    from safetensors.torch import load

    files = sorted(Path(folder).glob("model*.safetensors"))
    return {name: each for file in files for name, each in load(file.read_bytes()).items()}


def save_tensors(folder, tensors):
    from safetensors.torch import save_file

    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, Path(folder) / "model.safetensors", {"format": "pt"})


def assert_same_tensors(found, wanted):
    """Dicts or folders, bit for bit, by PyTorch and the safetensors library alone."""
    import torch

    found, wanted = (x if isinstance(x, dict) else load_tensors(x) for x in (found, wanted))
    assert wanted
    assert sorted(found) == sorted(wanted)
    for name, tensor in wanted.items():
        assert (found[name].shape, found[name].dtype) == (tensor.shape, tensor.dtype), name
        bits = (x.contiguous().flatten().view(torch.uint8) for x in (found[name], tensor))
        assert torch.equal(*bits), name


def rank_file(checkpoint, rank):
    return Path(checkpoint) / f"release/mp_rank_{rank}/model_optim_rng.pt"


def load_rank(checkpoint, rank, key="model"):
    import torch

    state = torch.load(rank_file(checkpoint, rank), weights_only=True)[key]
    return {name: tensor for name, tensor in state.items() if tensor is not None}


def edit_ranks(checkpoint, change, ranks="*"):
    """Let `change` alter what each rank file holds, and save it again with PyTorch."""
    import torch

    for path in Path(checkpoint).glob(f"release/mp_rank_{ranks}/model_optim_rng.pt"):
        content = torch.load(path, weights_only=True)
        change(content)
        torch.save(content, path)


def as_foreign(checkpoint):
    """Remove all that Megatron would not have written."""
    import shutil

    shutil.rmtree(checkpoint / "hf")
    (checkpoint / "snugfit_convert.json").unlink()
    return checkpoint
