"""Rotary position embeddings: how fast each pair of channels turns, under each kind of scaling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from snugfit.families.config import Config
from snugfit.ops import send
from snugfit.ops.specs import Rotation, Span


@dataclass(frozen=True, eq=False)
class Rope:
    speeds: Tensor  # radians a token, fp32 [pairs]
    gain: float = 1.0
    # LongRoPE turns a whole sequence at other speeds once it is longer than `switch`.
    switch: int | None = None
    long_speeds: Tensor | None = None

    def rotation(self, spans: Sequence[Span], device: torch.device) -> Rotation:
        parts = []
        for length, past, _ in spans:
            end, speeds = past + length, self.speeds
            if self.long_speeds is not None and end > (self.switch or 0):
                speeds = self.long_speeds
            parts.append(torch.arange(past, end, dtype=torch.float32)[:, None] * speeds)
        angles = send(torch.cat(parts), device)
        return Rotation(angles.cos() * self.gain, angles.sin() * self.gain)


def read_rope(settings: Config, channels: int, context: int) -> Rope:
    """`settings` are in the layout of `rope_parameters`."""
    older_spelling = settings.get("type", "default")
    kind = settings.get("rope_type", older_spelling)
    theta = settings.number("rope_theta")
    original = settings.count("original_max_position_embeddings", context)
    speeds = 1.0 / theta ** (torch.arange(0, channels, 2, dtype=torch.float32) / channels)
    if kind == "default":
        return Rope(speeds)
    if kind == "linear":
        return Rope(speeds / settings.number("factor"))
    if kind == "llama3":
        return _llama3(settings, speeds, original)
    if kind == "yarn":
        return _yarn(settings, speeds, theta, original, context)
    if kind == "longrope":
        return _longrope(settings, speeds, original, context)
    key = "rope_type" if "rope_type" in settings.values else "type"
    raise settings.refusal(key, "RoPE can be default, linear, llama3, yarn or longrope")


def _slowed(speeds: Tensor, factor: float, share: Tensor) -> Tensor:
    return torch.lerp(speeds, speeds / factor, share.clamp(0, 1))


def _llama3(settings: Config, speeds: Tensor, original: int) -> Rope:
    """Pairs that turn few times within the original context are slowed; fast ones are kept."""
    few, many = settings.number("low_freq_factor"), settings.number("high_freq_factor")
    turns = speeds * original / math.tau
    return Rope(_slowed(speeds, settings.number("factor"), (many - turns) / (many - few)))


def _yarn(settings: Config, speeds: Tensor, theta: float, original: int, context: int) -> Rope:
    """The same idea, blended by the index of the pair, with a gain (Peng et al., 2023)."""
    factor, pairs = settings.number("factor", context / original), len(speeds)
    first, last = (
        pairs * math.log(original / (turns * math.tau), theta)
        for turns in (settings.number("beta_fast", 32), settings.number("beta_slow", 1))
    )
    if settings.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    share = (torch.arange(pairs) - first) / (last - first or 0.001)

    growth = 0.1 * math.log(max(factor, 1))
    above, below = settings.number("mscale", 0), settings.number("mscale_all_dim", 0)
    gain = (1 + above * growth) / (1 + below * growth) if above and below else 1 + growth
    return Rope(_slowed(speeds, factor, share), settings.number("attention_factor", gain))


def _longrope(settings: Config, speeds: Tensor, original: int, context: int) -> Rope:
    def divided(key: str) -> Tensor:
        factors = settings.get(key)
        is_list = isinstance(factors, list) and len(factors) == len(speeds)
        if not is_list or not all(type(each) in (int, float) and each > 0 for each in factors):
            raise settings.refusal(key, f"it should list {len(speeds)} positive numbers")
        return speeds / torch.tensor(factors, dtype=torch.float32)

    factor = max(settings.number("factor", context / original), 1)
    gain = settings.number("attention_factor", math.sqrt(1 + math.log(factor, max(original, 2))))
    return Rope(divided("short_factor"), gain, original, divided("long_factor"))
