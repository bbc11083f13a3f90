"""RoPE in GGUF's terms. Each candidate is kept only if it gives the model's own speeds."""

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from snugfit.checkpoints.gguf_file import Value
from snugfit.errors import SnugfitError
from snugfit.families.config import Config
from snugfit.model.config import DecoderConfig
from snugfit.model.rope import Rope, read_rope

_SCALING = "{arch}.rope.scaling."


def describe_rope(
    architecture: str, values: Mapping[str, Any], config: DecoderConfig, note: Callable[[str], None]
) -> tuple[dict[str, Value], dict[str, Tensor]]:
    """Metadata, and tensors that divide the speeds. `values` is the config as it is written."""
    values = {**config.family.defaults, **values}
    has_local = "rope_local_base_freq" in values
    ropes = {heads.window > 0 and has_local: rope for heads, rope in reversed(config.attention)}
    rope, pairs = ropes.get(False), len(config.attention[0][1].speeds)
    refusal = SnugfitError(
        f"llama.cpp cannot run {config.architecture} with this RoPE scaling; use --format hf."
    )
    metadata: dict[str, Value] = {"{arch}.rope.dimension_count": 2 * pairs}
    if local := ropes.get(True):
        theta, plain = _base(local, values)
        if not _same(local.speeds, plain) or local.gain != 1:
            raise refusal
        metadata["{arch}.rope.freq_base_swa"] = theta
    if rope is None:
        return metadata, {}

    theta, plain = _base(rope, values)
    metadata["{arch}.rope.freq_base"] = theta
    factor, gain = float(plain[-1] / rope.speeds[-1]), rope.gain
    original = rope.switch or _original_context(values) or config.context_length
    scaling: dict[str, Value] = {}
    tensors = {}
    if rope.long_speeds is not None:
        if architecture not in ("llama", "phi3"):
            raise refusal
        scaling = {"type": "longrope", "original_context_length": original}
        tensors["rope_factors_long.weight"] = plain / rope.long_speeds
        tensors["rope_factors_short.weight"] = plain / rope.speeds
        note(
            f"llama.cpp picks LongRoPE's factors by its context size, not by the text's length: "
            f"for the source's answers to short prompts, give it -c {original} or less."
        )
    elif _same(rope.speeds, plain / factor):
        if not math.isclose(factor, 1, rel_tol=1e-5):
            scaling = {"type": "linear", "factor": factor}
    elif not config.family.gemma and (found := _yarn_factor(rope, theta, original, values)):
        scaling = {"type": "yarn", "factor": found, "original_context_length": original}
        gain /= 1 + 0.1 * math.log(found)  # llama.cpp applies this much by itself
    elif architecture == "llama":
        tensors["rope_freqs.weight"] = plain / rope.speeds
    else:
        raise refusal
    if not math.isclose(gain, 1):
        if has_local:
            raise refusal
        scaling["attn_factor"] = float(gain)
    return metadata | {_SCALING + key: value for key, value in scaling.items()}, tensors


def _numbers(values: Mapping[str, Any], *keys: str) -> Iterator[float]:
    """The values of these keys in either layout of a config, the innermost first."""
    for inner in values.values():
        if isinstance(inner, dict):
            yield from _numbers(inner, *keys)
    yield from (float(values[key]) for key in keys if isinstance(values.get(key), int | float))


def _original_context(values: Mapping[str, Any]) -> int:
    key = "original_max_position_embeddings"
    return int(values.get(key) or next(_numbers(values, key), 0))


def _base(rope: Rope, values: Mapping[str, Any]) -> tuple[float, Tensor]:
    """The base that the speeds were made from, and its speeds before any scaling."""
    exponents = torch.arange(len(rope.speeds)) / len(rope.speeds)
    thetas = [*_numbers(values, "rope_theta", "rope_local_base_freq"), 1e4]
    bases = [(theta, 1 / theta**exponents) for theta in thetas]
    even = (base for base in bases if _same(rope.speeds / rope.speeds[0], base[1]))
    return next(even, bases[0])


def _yarn_factor(
    rope: Rope, theta: float, original: int, values: Mapping[str, Any]
) -> float | None:
    for factor in (
        *_numbers(values, "factor"),
        values.get("max_position_embeddings", 0) / original,
    ):
        usual = {"rope_type": "yarn", "rope_theta": theta, "factor": max(factor, 1)}
        speeds = read_rope(Config(usual, "RoPE"), 2 * len(rope.speeds), original).speeds
        if _same(rope.speeds, speeds):
            return factor
    return None


def _same(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-5, atol=0)
