"""Language models: loading, LoRA, losses and generation.

outline = read_outline(folder)           # from config.json alone; `.context_length`
memory = estimate_memory(outline, "qlora", precision, settings)  # checks the targets too
memory.peak_bytes(tokens, recompute)     # beyond the idle process, for one micro-batch
model = load_model(folder, "qlora", precision, device)           # in eval mode
add_lora(model, LoraSettings(rank=16), seed=0)
model.recompute = True
losses = model.token_losses(Batch.pack(examples, model.device))  # one per trained token
write_adapter(run, extract_adapter(model, base, revision))       # or save_model, for "full"
completions = complete(model, prompts, stop_ids, Sampling(max_new_tokens=64))
"""

from snugfit.model.base import LanguageModel, Outline
from snugfit.model.batch import Batch
from snugfit.model.device import choose_device
from snugfit.model.generation import Completion, Sampling, complete
from snugfit.model.loading import load_model, read_outline, save_model
from snugfit.model.lora import add_lora, apply_adapter, extract_adapter
from snugfit.model.memory import estimate_memory
from snugfit.planning.footprint import MemoryEstimate

__all__ = [
    "Batch",
    "Completion",
    "LanguageModel",
    "MemoryEstimate",
    "Outline",
    "Sampling",
    "add_lora",
    "apply_adapter",
    "choose_device",
    "complete",
    "estimate_memory",
    "extract_adapter",
    "load_model",
    "read_outline",
    "save_model",
]
