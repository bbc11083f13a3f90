"""Each family's Hugging Face tensors, and the operators that turn them into Megatron's."""

from snugfit.conversion.megatron.architecture import Architecture
from snugfit.conversion.megatron.tensors.family import Family
from snugfit.conversion.megatron.tensors.multimodal import deepseek_vl, qwen_omni, qwen_vl
from snugfit.conversion.megatron.tensors.text import decoder, gpt2

_OTHERS = {
    "gpt2": gpt2,
    "qwen2_vl": qwen_vl,
    "qwen2_5_vl": qwen_vl,
    "qwen2_5_omni": qwen_omni,
    "deepseek_vl_v2": deepseek_vl,
}


def describe(model: Architecture) -> Family:
    return _OTHERS[model.family](model) if model.family in _OTHERS else decoder(model)
