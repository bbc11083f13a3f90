"""Each family's Hugging Face tensors, and the operators that turn them into Megatron's."""

from snugfit.checkpoints.families.family import Family
from snugfit.checkpoints.families.multimodal import deepseek_vl, qwen_omni, qwen_vl
from snugfit.checkpoints.families.text import decoder, gpt2
from snugfit.megatron.architecture import Architecture

_OTHERS = {
    "gpt2": gpt2,
    "qwen2_vl": qwen_vl,
    "qwen2_5_vl": qwen_vl,
    "qwen2_5_omni": qwen_omni,
    "deepseek_vl_v2": deepseek_vl,
}


def describe(model: Architecture) -> Family:
    return _OTHERS[model.family](model) if model.family in _OTHERS else decoder(model)
