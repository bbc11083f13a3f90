"""Cross-entropy of a chunk of logits."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from snugfit.ops.backends.triton.launching import launch

_TILE = 4096


def cross_entropy(logits: Tensor, targets: Tensor, softcap: float, gradient: bool) -> Tensor:
    """Each row's loss. With `gradient`, the contiguous `logits` become the gradient of it."""
    rows, vocab_size = logits.shape
    losses = logits.new_empty(rows, dtype=torch.float32)
    tile = min(triton.next_power_of_2(vocab_size), _TILE)
    constants = vocab_size, float(softcap), gradient, tile
    launch(_cross_entropy, (rows,), tile, losses, logits, targets, *constants)
    return losses


@triton.jit
def capped(scores, SOFTCAP: tl.constexpr):
    """`SOFTCAP * tanh(scores / SOFTCAP)`, if it is not 0."""
    if SOFTCAP > 0:
        scores = SOFTCAP * (2.0 * tl.sigmoid(scores * (2.0 / SOFTCAP)) - 1.0)
    return scores


@triton.jit
def _cross_entropy(
    losses, logits, targets, VOCAB: tl.constexpr, SOFTCAP: tl.constexpr, GRADIENT: tl.constexpr,
    TILE: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    own, target = logits + row * VOCAB, tl.load(targets + row)
    # The target's logit is picked up on the way: a load of its own could race with the stores.
    highest = tl.full((), float("-inf"), tl.float32)
    total, target_logit = tl.full((), 0.0, tl.float32), tl.zeros((TILE,), tl.float32)
    for first in range(0, VOCAB, TILE):
        token = first + tl.arange(0, TILE)
        scores = capped(tl.load(own + token, token < VOCAB, other=0.0).to(tl.float32), SOFTCAP)
        target_logit = tl.where(token == target, scores, target_logit)
        scores = tl.where(token < VOCAB, scores, float("-inf"))
        higher = tl.maximum(highest, tl.max(scores, 0))
        total = total * tl.exp(highest - higher) + tl.sum(tl.exp(scores - higher), 0)
        highest = higher
    tl.store(losses + row, tl.log(total) + (highest - tl.sum(target_logit, 0)))
    if GRADIENT:
        for first in range(0, VOCAB, TILE):
            token = first + tl.arange(0, TILE)
            scores = capped(tl.load(own + token, token < VOCAB, other=0.0).to(tl.float32), SOFTCAP)
            slope = tl.exp(scores - highest) / total - tl.where(token == target, 1.0, 0.0)
            if SOFTCAP > 0:
                slope *= 1.0 - scores * scores / (SOFTCAP * SOFTCAP)
            tl.store(own + token, slope, token < VOCAB)
