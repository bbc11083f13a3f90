"""The settings of popular checkpoints, with their extra keys. Per-channel factors are made up."""

import json

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from snugfit.model import read_model_info

COMMON = {
    "_name_or_path": "base",
    "attention_dropout": 0.0,
    "bos_token_id": 1,
    "eos_token_id": [2, 3],
    "hidden_act": "silu",
    "initializer_range": 0.02,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "torch_dtype": "bfloat16",
    "transformers_version": "4.43.0.dev0",
    "use_cache": True,
}
SIZES = (
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "vocab_size",
)


def config(family, *sizes, **settings):
    shape = dict(zip(SIZES, sizes, strict=True))
    return COMMON | {"model_type": family, "num_hidden_layers": 2} | shape | settings


LLAMA3 = {
    "rope_type": "llama3",
    "factor": 32.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
YARN = {"factor": 4.0, "original_max_position_embeddings": 32768}
QWEN = {"max_window_layers": 21, "use_sliding_window": False, "rope_theta": 1e6}
GEMMA = {
    "cache_implementation": "hybrid",
    "head_dim": 256,
    "hidden_act": "gelu_pytorch_tanh",
    "hidden_activation": "gelu_pytorch_tanh",
    "query_pre_attn_scalar": 256,
}
GEMMA3 = GEMMA | {
    "attn_logit_softcapping": None,
    "final_logit_softcapping": None,
    "rope_local_base_freq": 10000,
    "sliding_window": 512,
}
PHI = {
    "auto_map": {"AutoConfig": "configuration_phi3.Phi3Config"},
    "attention_bias": False,
    "embd_pdrop": 0.0,
    "resid_pdrop": 0.0,
    "original_max_position_embeddings": 4096,
    "sliding_window": 262144,
    "rope_scaling": {"type": "longrope", "short_factor": [1] * 48, "long_factor": [1.5] * 48},
}
# fmt: off
PUBLISHED = {
    "Llama-2-7b": config("llama", 4096, 11008, 32, 32, 4096, 32000, pretraining_tp=1),
    "llama-7b": config("llama", 4096, 11008, 32, None, 2048, 32000, max_sequence_length=2048),
    "TinyLlama": config("llama", 2048, 5632, 32, 4, 2048, 32000, attention_bias=False),
    "unsloth/Llama-3.2-1B": config(
        "llama", 2048, 8192, 32, 8, 131072, 128256, head_dim=64, rope_scaling=LLAMA3,
        tie_word_embeddings=True, unsloth_fixed=True, unsloth_version="2024.9"),
    "SmolLM2-1.7B-Instruct": config(
        "llama", 2048, 8192, 32, 32, 8192, 49152, is_llama_config=True, rope_interleaved=False,
        **{"transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}}}),
    "deepseek-coder-1.3b": config(
        "llama", 2048, 5504, 16, 16, 16384, 32256, rope_scaling={"type": "linear", "factor": 4.0}),
    "SmolLM3-3B": config(
        "smollm3", 2048, 11008, 16, 4, 65536, 128256, layer_types=["full_attention"] * 2,
        no_rope_layer_interval=4, no_rope_layers=[1, 1], max_window_layers=28, pretraining_tp=2,
        sliding_window=None, use_sliding_window=False),
    "Mistral-7B-v0.1": config("mistral", 4096, 14336, 32, 8, 32768, 32000, sliding_window=4096),
    "Mistral-Nemo": config(
        "mistral", 5120, 14336, 32, 8, 131072, 131072, head_dim=128, sliding_window=None),
    "Qwen2.5-0.5B": config(
        "qwen2", 896, 4864, 14, 2, 32768, 151936, **QWEN, sliding_window=32768, use_mrope=False),
    "Qwen2.5-7B with YaRN": config(
        "qwen2", 3584, 18944, 28, 4, 32768, 152064, **QWEN, rope_scaling=YARN | {"type": "yarn"}),
    "Qwen3-0.6B": config(
        "qwen3", 1024, 3072, 16, 8, 40960, 151936, **QWEN, head_dim=128, sliding_window=None),
    "DeepSeek-R1-0528-Qwen3-8B": config(
        "qwen3", 4096, 12288, 32, 8, 131072, 151936, **QWEN, head_dim=128, sliding_window=None,
        rope_scaling=YARN | {"rope_type": "yarn", "attn_factor": 0.8782488562869419}),
    "Qwen2.5-7B-Instruct-1M": config(
        "qwen2", 3584, 18944, 28, 4, 1010000, 152064, **QWEN, sliding_window=32768,
        dual_chunk_attention_config={"chunk_size": 262144, "local_size": 8192}),
    "gemma-2-9b": config(
        "gemma2", 3584, 14336, 16, 8, 8192, 256000, **GEMMA, attn_logit_softcapping=50.0,
        final_logit_softcapping=30.0, sliding_window=4096, sliding_window_size=4096),
    "gemma-3-1b": config(
        "gemma3_text", 1152, 6912, 4, 1, 32768, 262144, **GEMMA3, sliding_window_pattern=6),
    "gemma-3-270m": config(
        "gemma3_text", 640, 2048, 4, 1, 32768, 262144, **GEMMA3, _sliding_window_pattern=6,
        layer_types=["sliding_attention", "full_attention"], use_bidirectional_attention=False),
    "Phi-3.5-mini": config("phi3", 3072, 8192, 32, 32, 131072, 32064, **PHI),
    "Phi-4-mini": config(
        "phi3", 3072, 8192, 24, 8, 131072, 200064, **PHI, full_attn_mod=1, interpolate_factor=1,
        lm_head_bias=False, mlp_bias=False, partial_rotary_factor=0.75, tie_word_embeddings=True),
    "a config saved with all of Transformers' defaults": config(
        "llama", 2048, 5632, 32, 4, 2048, 32000, is_decoder=True, early_stopping=True,
        no_repeat_ngram_size=3, suppress_tokens=[5], bad_words_ids=[[5]], max_new_tokens=64,
        finetuning_task="chat", problem_type="regression", chunk_size_feed_forward=0),
}
# fmt: on


@pytest.mark.parametrize("name", PUBLISHED)
def test_a_published_config_opens_with_the_parameters_that_transformers_gives_it(name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(PUBLISHED[name]))
    with torch.device("meta"):
        peer = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))
    info = read_model_info(tmp_path)
    assert info.native
    assert info.parameters == sum(parameter.numel() for parameter in peer.parameters())
