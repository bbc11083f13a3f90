import numpy as np
import pytest
import torch
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from snugfit.errors import SnugfitError
from snugfit.inference.engine import Sampling, choose_tokens, complete
from snugfit.model import load_model

PROMPTS = [[5, 6, 7], [9], [5, 6, 7], [20] * 12]


@pytest.fixture(scope="module")
def model(tiny_model):
    return load_model(tiny_model)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"), [(1.0, 0, 1.0), (0.6, 4, 1.0), (1.5, 0, 0.7), (2.0, 6, 0.8)]
)
def test_tokens_are_drawn_from_transformers_distribution(temperature, top_k, top_p):
    logits = scores = torch.randn(1, 12, generator=torch.Generator().manual_seed(0)) * 1.5
    warpers = TemperatureLogitsWarper(temperature), TopKLogitsWarper(top_k or 12)
    for warper in (*warpers, TopPLogitsWarper(top_p)):
        scores = warper(None, scores)
    expected, draws = scores.softmax(1)[0].numpy(), 4000
    sampling = Sampling(1, temperature, top_k, top_p)
    drawn = choose_tokens(logits.expand(draws, -1), sampling, [np.random.default_rng(0)] * draws)
    shares = np.bincount(drawn, minlength=12) / draws
    assert shares == pytest.approx(expected, abs=0.025)
    assert not shares[expected == 0].any()


def test_a_seed_fixes_the_answers_whatever_the_batch_size(model):
    def answers(seed, batch_size):
        return complete(
            model, PROMPTS, range(30), Sampling(9, 1.0, seed=seed), batch_size=batch_size
        )

    assert answers(1, 1) == answers(1, 3) != answers(2, 3)
    assert answers(1, 4)[0] != answers(1, 4)[2]  # the same prompt twice gets two samples


def test_tokens_are_streamed_without_the_stop_token(model):
    [free] = complete(model, PROMPTS[:1], (), Sampling(8))
    stop, seen = free.ids[-1], []
    [stopped] = complete(
        model, PROMPTS[:1], [stop], Sampling(8), on_token=lambda _, t: seen.append(t)
    )
    assert seen == stopped.ids == free.ids[: free.ids.index(stop)]
    assert stopped.stopped and not free.stopped


def test_answers_end_at_the_context_length(model):
    [completion] = complete(model, [[5] * 509], (), Sampling(10**12))
    assert len(completion.ids) == 3 and not completion.stopped


@pytest.mark.parametrize(
    ("prompt", "message"),
    [([], "empty"), ([5] * 512, "context length is 512"), ([260], "token 260")],
)
def test_impossible_prompts_are_refused(model, prompt, message):
    with pytest.raises(SnugfitError, match=message):
        complete(model, [prompt], (), Sampling())


def test_nan_logits_are_an_error_not_an_answer():
    with pytest.raises(SnugfitError, match="NaN"):
        choose_tokens(torch.tensor([[0.0, torch.nan, 1.0]]), Sampling(), [])
