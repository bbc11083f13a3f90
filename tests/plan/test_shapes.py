import pytest
import torch
from tiny_models import NATIVE_FAMILIES
from transformers import AutoConfig, AutoModelForCausalLM

from snugfit import SnugfitError
from snugfit.ops.formats import nf4
from snugfit.planning import configs
from snugfit.planning.configs import read_shape
from snugfit.planning.native import DECODER_FAMILIES
from snugfit.training.footprint import NF4_BYTES

CHANGES = {"deepseek_v2": {"num_experts_per_tok": 6}, "nemotron": {"num_key_value_heads": 8}}


@pytest.mark.parametrize("family", configs._FAMILIES)
def test_parameters_and_layer_names_are_those_of_transformers(family):
    config = AutoConfig.for_model(family, num_hidden_layers=4, **CHANGES.get(family, {}))
    shape = read_shape(config.to_dict(), "config")
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config)
    assert shape.parameters == pytest.approx(model.num_parameters(), rel=1e-3)
    names = {name.rpartition(".")[2] for name, _ in model.named_modules()}
    assert {name for matrix in shape.matrices for name, _ in matrix.layers} <= names


def test_what_the_planner_repeats_of_torch_modules_is_still_true():
    assert set(NATIVE_FAMILIES) == DECODER_FAMILIES
    assert NF4_BYTES == 1 / 2 + 1 / nf4.BLOCK + 8 / (nf4.BLOCK * nf4.GROUP)


SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 99}


def test_an_unknown_family_is_planned_with_a_warning(caplog):
    read_shape(SMALL | {"model_type": "novel", "intermediate_size": 8}, "config")
    assert "does not know 'novel'" in caplog.text


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "mamba", "num_attention_heads": None}, "lacks num_attention_heads"),
        ({"hidden_size": "64"}, "hidden_size.* should be a positive number"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.* up to 1,024"),
        ({"vocab_size": float("nan")}, "vocab_size.* should be a positive number"),
        ({"num_key_value_heads": 3}, "do not suit 3"),
        ({"num_experts": 4, "num_experts_per_tok": 5}, "num_experts_per_tok.* up to 4"),
    ],
)
def test_a_config_that_cannot_be_planned_is_refused(changes, message):
    with pytest.raises(SnugfitError, match=message):
        read_shape(SMALL | {"model_type": "gpt_neox"} | changes, "config")
