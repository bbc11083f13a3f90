import pytest
import torch
from tiny_models import random_examples, randomize_lora, save_tiny_model

from snugfit import ops
from snugfit.checkpoints.adapter import LoraSettings
from snugfit.errors import SnugfitError
from snugfit.inference.engine import Sampling, complete
from snugfit.model import Batch, add_lora, load_model, read_model_info
from snugfit.training.memory import estimate_memory

BATCH = Batch.pack(random_examples([20, 7, 33]))


def adapted(folder, method="qlora", precision="fp32", **settings):
    model = load_model(folder, method, ops.choose_precision(precision, "cpu", True))
    add_lora(model, LoraSettings(**settings))
    randomize_lora(model)
    return model.train()


def gradient(model):
    model.zero_grad()
    torch.manual_seed(0)
    model.token_losses(BATCH).mean().backward()
    return torch.cat([each.grad.flatten() for each in model.parameters() if each.requires_grad])


@pytest.mark.parametrize("family", ["llama", "gpt2"])
def test_packed_examples_do_not_see_each_other(tmp_path, family, each_backend):
    model = adapted(save_tiny_model(tmp_path, family))
    first, other, second = random_examples([13, 13, 9])
    with torch.no_grad():
        before = model.logits(Batch.pack([first, second]))
        after = model.logits(Batch.pack([other, second]))
    assert torch.equal(before[13:], after[13:])
    assert not torch.equal(before[:13], after[:13])


def test_no_target_crosses_into_the_next_example():
    first, lone, second = random_examples([4, 1, 3], prompt=0)
    batch = Batch.pack([first, lone, second])
    assert batch.loss_rows.tolist() == [0, 1, 2, 5, 6]
    assert batch.targets.tolist() == [*first.ids[1:], *second.ids[1:]]


def test_a_batch_with_no_targets_has_no_losses(tiny_model, each_backend):
    losses = adapted(tiny_model).token_losses(Batch.pack(random_examples([2])))
    assert losses.shape == (0,)
    losses.sum().backward()


@pytest.mark.parametrize("precision", ["fp32", "auto"])
def test_evaluating_between_steps_leaves_gradients_unchanged(tiny_model, precision, each_backend):
    expected = gradient(adapted(tiny_model, precision=precision, dropout=0.1))
    model = adapted(tiny_model, precision=precision, dropout=0.1)
    for _ in range(2):
        with torch.no_grad():
            model.eval().token_losses(BATCH)
        complete(model.train(), [[5, 6]], (), Sampling(3, temperature=1.0))
        assert torch.equal(gradient(model), expected)


def test_dropout_acts_only_in_training_and_recomputation_repeats_it(tiny_model, each_backend):
    model = adapted(tiny_model, dropout=0.3)
    kept = gradient(model)
    model.recompute = True
    torch.testing.assert_close(gradient(model), kept)
    without = gradient(adapted(tiny_model))
    torch.testing.assert_close(gradient(model.eval()), without)
    assert not torch.allclose(kept, without)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "int8"])
def test_lower_precisions_keep_the_gradients_direction(tiny_model, precision, each_backend):
    exact, rounded = (gradient(adapted(tiny_model, precision=p)) for p in ("fp32", precision))
    assert torch.cosine_similarity(exact, rounded, dim=0) > 0.99


@pytest.mark.parametrize("method", ["qlora", "lora"])
def test_the_frozen_base_does_not_change_by_a_bit(tiny_model, method, each_backend):
    model = adapted(tiny_model, method, "auto")
    before = {name: each.clone() for name, each in model.state_dict().items()}
    optimizer = torch.optim.AdamW(model.parameters(), 0.01, weight_decay=0.1)
    for _ in range(3):
        gradient(model)
        optimizer.step()
    for name, after in model.state_dict().items():
        assert torch.equal(after, before[name]) != ("lora_" in name), name


def test_an_unknown_target_is_an_error_that_lists_the_layers(tiny_model):
    with pytest.raises(SnugfitError, match=r"'proj'.*q_proj, k_proj"):
        add_lora(load_model(tiny_model), LoraSettings(targets=("q_proj", "proj")))


@pytest.mark.parametrize("method", ["qlora", "lora", "full"])
def test_sizes_from_the_config_are_the_loaded_models(tmp_path, method):
    folder = save_tiny_model(tmp_path, dtype="bfloat16", tie_word_embeddings=True)
    estimate = estimate_memory(read_model_info(folder), method, "fp32", LoraSettings(rank=4))
    model = load_model(folder, method)
    held = sum(each.nbytes for each in model.parameters())
    assert estimate.weight_bytes == pytest.approx(held, rel=0.02)
    if method != "full":
        add_lora(model, LoraSettings(rank=4))
    trained = sum(each.numel() for each in model.parameters() if each.requires_grad)
    assert estimate.trained_parameters == trained
    assert estimate.peak_bytes(512, recompute=True) < estimate.peak_bytes(512, recompute=False)
