"""Decoding. Prompts of any lengths share a pass, and a finished one hands its slot to the next."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.model.base import DecodeInput, LanguageModel
from snugfit.progress import progress

_PREFILL_TOKENS = 1024  # a pass takes no more new prompts once it has this many tokens


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 256
    temperature: float = 0.0  # 0 takes the likeliest token
    top_k: int = 0
    top_p: float = 1.0
    seed: int | None = None


@dataclass
class Completion:
    ids: list[int] = field(default_factory=list)  # without the stop token
    stopped: bool = False  # ended on a stop token, not on a limit


@dataclass
class _Running:
    index: int
    limit: int
    random: np.random.Generator
    feed: DecodeInput


@torch.no_grad()
def complete(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    *,
    batch_size: int = 16,
    on_token: Callable[[int, int], None] | None = None,
    on_finish: Callable[[int], None] | None = None,
) -> list[Completion]:
    """Continue each prompt. The callbacks get the prompt's index, and `on_token` the token too."""
    if not prompts:
        return []
    limits = [_room(model, prompt, sampling.max_new_tokens) for prompt in prompts]
    capacity = max(len(prompt) + limit for prompt, limit in zip(prompts, limits, strict=True))
    free = list(range(min(batch_size, len(prompts))))
    was_training = model.training
    read = model.eval().decode_step(len(free), capacity)
    # Each prompt has its own random stream, so the batch size does not change what is drawn.
    entropy = np.random.SeedSequence(sampling.seed).entropy
    completions = [Completion() for _ in prompts]
    waiting = deque(range(len(prompts)))
    running: list[_Running] = []
    try:
        while waiting or running:
            admitted = 0
            while waiting and free and admitted < _PREFILL_TOKENS:
                index = waiting.popleft()
                random = np.random.default_rng(np.random.SeedSequence(entropy, spawn_key=[index]))
                feed = DecodeInput(free.pop(), prompts[index], 0)
                running.append(_Running(index, limits[index], random, feed))
                admitted += len(feed.ids)

            logits = model.head_logits(read([each.feed for each in running]))
            tokens = choose_tokens(logits, sampling, [each.random for each in running])
            stepped, running = running, []
            for each, token in zip(stepped, tokens, strict=True):
                completion, (slot, fed, past) = completions[each.index], each.feed
                completion.stopped = token in stop_ids
                if not completion.stopped:
                    completion.ids.append(token)
                    if on_token:
                        on_token(each.index, token)
                if completion.stopped or len(completion.ids) == each.limit:
                    free.append(slot)
                    if on_finish:
                        on_finish(each.index)
                    continue
                each.feed = DecodeInput(slot, [token], past + len(fed))
                if each.feed.past == model.rope_switch:
                    each.feed = DecodeInput(slot, [*prompts[each.index], *completion.ids], 0)
                running.append(each)
    finally:
        model.train(was_training)
    return completions


def complete_with_progress(
    model: LanguageModel,
    prompts: Sequence[Sequence[int]],
    stop_ids: Collection[int],
    sampling: Sampling,
    batch_size: int,
) -> list[Completion]:
    with progress("Answering", len(prompts), "prompt") as advance:
        return complete(
            model, prompts, stop_ids, sampling, batch_size=batch_size, on_finish=lambda _: advance()
        )


def choose_tokens(
    logits: Tensor, sampling: Sampling, randoms: Sequence[np.random.Generator]
) -> list[int]:
    scores = logits.cpu().numpy()  # NumPy's argmax is vectorized; PyTorch's is not
    best = scores.argmax(axis=1)
    if not np.isfinite(scores[np.arange(len(best)), best]).all():
        raise SnugfitError("The model's logits are NaN or Inf; try --precision fp32.")
    if sampling.temperature == 0:
        return best.tolist()
    return [_draw(row, sampling, random) for row, random in zip(scores, randoms, strict=True)]


def _draw(scores: np.ndarray, sampling: Sampling, random: np.random.Generator) -> int:
    tokens = np.arange(len(scores))
    if 0 < sampling.top_k < len(scores):
        tokens = np.sort(np.argpartition(scores, -sampling.top_k)[-sampling.top_k :])
    with np.errstate(over="ignore"):  # a tiny temperature sends the rest to -inf, as it should
        weights = np.exp((scores[tokens].astype(np.float64) - scores.max()) / sampling.temperature)
    if sampling.top_p < 1:
        weights /= weights.sum()
        # Tokens this unlikely cannot add up to 1 - p, so they need not be sorted.
        likely = np.flatnonzero(weights >= min((1 - sampling.top_p) / len(weights), weights.max()))
        order = likely[np.argsort(-weights[likely], kind="stable")]
        order = order[: np.searchsorted(weights[order].cumsum(), sampling.top_p) + 1]
        tokens, weights = tokens[order], weights[order]
    totals = weights.cumsum()
    return int(tokens[np.searchsorted(totals, random.random() * totals[-1], side="right")])


def _room(model: LanguageModel, prompt: Sequence[int], wanted: int) -> int:
    """How many tokens may follow a prompt."""
    context = model.info.context_length
    if not prompt:
        raise SnugfitError("The prompt is empty, and this model has no start token to continue.")
    if context and len(prompt) >= context:
        raise SnugfitError(
            f"A prompt of {len(prompt):,} tokens leaves no room to answer: "
            f"the model's context length is {context:,}."
        )
    model.check_ids(torch.tensor(prompt))
    return min(wanted, context - len(prompt)) if context else wanted
