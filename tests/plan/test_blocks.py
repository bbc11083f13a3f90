import pytest
import torch
from tiny_models import NATIVE_FAMILIES, VOCABULARY, load_peer, save_tiny_model
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from snugfit.blocks import chain
from snugfit.blocks.choosing import choose_adapter
from snugfit.families import families
from snugfit.families.others import Unknown
from snugfit.model import load_model

EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LATENT = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
    "first_k_dense_replace": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 16,
}
MODELS = {
    "llama": {},
    "olmo2": {},
    "granite": {"residual_multiplier": 0.3, "logits_scaling": 4, "embedding_multiplier": 3},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"sliding_window": 4, "head_dim": 16},
    "gpt2": {},
    "gemma": {"head_dim": 16},
    "starcoder2": {"sliding_window": 4},
    "mixtral": {"num_local_experts": 4},
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 32},
    "qwen3_moe": EXPERTS,
    "olmoe": EXPERTS,
    "deepseek_v2": LATENT,
    "deepseek_v3": LATENT,
}
WHOLE = {
    "gpt_neox": {},
    "cohere": {"logit_scale": 0.5},
    "bloom": {},
    "opt": {"word_embed_proj_dim": 32, "ffn_dim": 64, "dropout": 0.0},
}


def test_every_family_that_transformers_runs_in_halves_is_tested():
    halved = {
        name
        for name, family in families().items()
        if name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        and (not issubclass(family, Unknown) or family.sequential)
    }
    assert halved - set(NATIVE_FAMILIES) <= MODELS.keys()


@pytest.mark.parametrize("family", MODELS | WHOLE)
def test_chained_blocks_give_the_loss_of_transformers_with_the_weights_they_name(tmp_path, family):
    folder = save_tiny_model(tmp_path, family, **(MODELS | WHOLE)[family])
    ids = torch.randint(VOCABULARY, (2, 11), generator=torch.Generator().manual_seed(0))
    targets = torch.cat([ids[:, 1:], torch.full((2, 1), -100)], dim=1)
    model, (_, adapter) = load_model(folder, "full"), choose_adapter("auto", folder)
    blocks = adapter.blocks(model)
    assert any(block.kind == "layer" for block in blocks) == (family in WHOLE)
    values = chain(model, blocks, adapter.batch(model, ids, targets))
    expected = load_peer(folder)(ids, labels=ids).loss
    assert values["head.loss"].item() == pytest.approx(expected.item(), rel=1e-5)

    owned = set()
    for block in blocks:
        model.zero_grad()
        inputs = {
            name: value.detach() if torch.is_tensor(value) else value
            for name, value in block.take(values).items()
        }
        block(model, inputs)[block.outputs[0]].sum().backward()
        used = {each for each in model.parameters() if each.grad is not None}
        assert used == set(block.parameters(model).values()), block.name
        owned |= used
    assert owned == set(model.parameters())
