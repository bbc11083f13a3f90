"""Language models: our decoder, LoRA, and the fallback to Transformers."""

from snugfit.model.base import LanguageModel, ModelInfo
from snugfit.model.batch import Batch
from snugfit.model.device import choose_device
from snugfit.model.loading import load_model, read_model_info, save_model
from snugfit.model.lora import add_lora, apply_adapter, extract_adapter

__all__ = [
    "Batch",
    "LanguageModel",
    "ModelInfo",
    "add_lora",
    "apply_adapter",
    "choose_device",
    "extract_adapter",
    "load_model",
    "read_model_info",
    "save_model",
]
