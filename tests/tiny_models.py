"""Tiny random models of every family, saved by Transformers as real checkpoints are."""

import json
from pathlib import Path

from snugfit.families import families

# From the product, so that a new family cannot go untested.
NATIVE_FAMILIES = [name for name, family in families().items() if family.native]
END_OF_TEXT = "<|endoftext|>"
VOCABULARY = 260  # four special tokens and the 256 bytes

_SHAPE = {
    "vocab_size": VOCABULARY,
    "hidden_size": 64,
    "intermediate_size": 160,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "bos_token_id": 0,
    "eos_token_id": 0,
    "pad_token_id": None,
}
# Without these, Transformers would make a model of another design.
_NEEDED = {
    "granitemoehybrid": lambda layers: {
        "layer_types": ["attention"] * layers,
        "num_local_experts": 0,
        "position_embedding_type": "rope",
        "shared_intermediate_size": 96,
    }
}
_MULTIPLIERS = {
    "embedding_multiplier": 3,
    "attention_multiplier": 0.4,
    "residual_multiplier": 0.6,
    "logits_scaling": 2.5,
}
# Settings in which a family differs from its defaults, and which llama.cpp can run too.
USUAL = {
    "gemma2": {"head_dim": 16, "query_pre_attn_scalar": 16},
    "gemma3_text": {"head_dim": 16, "query_pre_attn_scalar": 16, "num_hidden_layers": 6},
    "granite": _MULTIPLIERS | {"attention_bias": True, "mlp_bias": True},
    "granitemoehybrid": _MULTIPLIERS | {"tie_word_embeddings": True},
    "llama": {"tie_word_embeddings": True},
    "qwen3": {"head_dim": 32},
}


def save_tokenizer(folder, chat_template=None):
    """One token a byte, so that any text can be encoded."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    specials = [END_OF_TEXT, "<|im_start|>", "<|im_end|>", "<|pad|>"]
    tokens = specials + sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_special_tokens(specials)
    tokenizer.save(str(Path(folder) / "tokenizer.json"))
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "bos_token": END_OF_TEXT,
        "eos_token": END_OF_TEXT,
    }
    if chat_template:
        config["chat_template"] = chat_template
    (Path(folder) / "tokenizer_config.json").write_text(json.dumps(config))


def save_tiny_model(
    folder, family="llama", *, seed=0, dtype="float32", shard=False, chat_template=None, **settings
):
    """Every parameter is random, norms and biases too, so that none can be ignored unnoticed."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    settings = _SHAPE | settings
    if family in _NEEDED:
        settings = _NEEDED[family](settings["num_hidden_layers"]) | settings
    config = AutoConfig.for_model(family, **settings)
    with torch.random.fork_rng():
        model = AutoModelForCausalLM.from_config(config)
        torch.manual_seed(seed)
        for name, parameter in model.named_parameters():
            is_scale = parameter.ndim == 1 and name.endswith("weight") and "gemma" not in family
            parameter.data.normal_(float(is_scale), 0.2 if parameter.ndim == 1 else 0.1)
    model.to(getattr(torch, dtype))
    model.save_pretrained(folder, max_shard_size="100KB" if shard else "1GB")
    save_tokenizer(folder, chat_template)
    return Path(folder)


def load_peer(folder):
    """The same checkpoint in Transformers, in fp32."""
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, attn_implementation="eager"
    )


def edit_json(path, drop=(), **changes):
    content = json.loads(Path(path).read_text()) | changes
    Path(path).write_text(json.dumps({k: v for k, v in content.items() if k not in drop}))


def random_examples(lengths, seed=0, prompt=2):
    """Examples whose first `prompt` tokens carry no loss."""
    from types import SimpleNamespace

    import numpy as np

    random = np.random.default_rng(seed)
    return [
        SimpleNamespace(ids=random.integers(4, VOCABULARY, n), trained=np.arange(n) >= prompt)
        for n in lengths
    ]


def peer_logits(peer, examples):
    import torch

    return torch.cat([peer(torch.tensor(each.ids)[None]).logits[0] for each in examples])


def randomize_lora(model, seed=0):
    """A fresh adapter changes nothing, and so would hide any fault."""
    import torch

    generator = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        if name.endswith("lora_B"):
            parameter.data.normal_(0, 0.05, generator=generator)


def save_peft_adapter(base, folder, vocabulary=None, **options):
    """An adapter made by PEFT, with all that it trains moved at random. Returns PEFT's model."""
    import torch
    from peft import LoraConfig, get_peft_model

    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = load_peer(base)
        if vocabulary:
            model.resize_token_embeddings(vocabulary, mean_resizing=False)
        defaults = {"r": 4, "lora_alpha": 6, "target_modules": "all-linear"}
        peer = get_peft_model(model, LoraConfig(**defaults | options))
        for parameter in peer.parameters():
            if parameter.requires_grad:
                parameter.data += 0.05 * torch.randn_like(parameter)
    peer.save_pretrained(folder)
    return peer.eval()
