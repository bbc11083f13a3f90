"""Whether a config computes what Megatron computed, where the weights' shapes cannot tell.

A config is turned into Megatron's arguments, so that both sides are compared in the same terms.
"""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from snugfit.conversion.megatron.arguments import megatron_arguments
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.model import latent_of, towers_of
from snugfit.families.spec import ModelSpec

_WINDOW = "sliding_window"


def differences_from_args(args: Mapping[str, Any], model: ModelSpec) -> list[str]:
    """An argument that was not stored, as by another release of Megatron, is taken to agree."""
    if towers_of(model) or not args:
        return []  # MindSpeed-MM takes its settings from another file
    made = megatron_arguments(model, Layout())
    trained, configured = _behaviour({**made.values, **args}, model), _behaviour(made.values, model)
    # Recipes leave out a window that no sequence of the training is long enough to meet.
    window, length = made.values.get("window_size"), args.get("seq_length")
    if window and not trained[_WINDOW] and isinstance(length, int) and length <= window[0] + 1:
        trained[_WINDOW] = configured[_WINDOW]
    return _differences(trained, configured) + [
        f"another {key}, as no argument gives the config's {value!r:.40}"
        for key, value in made.unmet.items()
    ]


def differences_from_config(original: ModelSpec, model: ModelSpec) -> list[str]:
    if towers_of(original) or towers_of(model):
        return []
    first, second = (megatron_arguments(each, Layout()) for each in (original, model))
    return _differences(
        _behaviour(first.values, original) | first.unmet,
        _behaviour(second.values, model) | second.unmet,
    )


def _differences(trained: Mapping[str, Any], configured: Mapping[str, Any]) -> list[str]:
    return [
        f"{key} {trained.get(key) or 'off'!s:.120}, "
        f"where the config has {configured.get(key) or 'it off'!s:.120}"
        for key in {**trained, **configured}
        if trained.get(key) != configured.get(key)
    ]


def _behaviour(args: Mapping[str, Any], model: ModelSpec) -> dict[str, Any]:
    """The arguments in one normal form, mostly under the keys that a config would use."""
    found = {
        model.family.key("rms_norm_eps"): args.get("layernorm_epsilon", args.get("norm_epsilon")),
        "softmax_scale": args.get("softmax_scale"),
        "softmax_type": args.get("softmax_type", "vanilla"),
        _WINDOW: _window(args, len(model.layers)),
    }
    if not model.learned_positions:
        found["rope_theta"] = args.get("rotary_base")
        found["rope_scaling"] = _latent_scaling(args) if latent_of(model) else _scaling(args)
        found["partial_rotary_factor"] = args.get("rotary_percent", 1)
        found["no RoPE in layers"] = _ranges(_flags(args.get("no_rope_freq"), len(model.layers)))
    if model.num_experts:
        top_k, score = args.get("moe_router_topk"), args.get("moe_router_score_function")
        groups = args.get("moe_router_num_groups"), args.get("moe_router_group_topk")
        found["num_experts_per_tok"], found["scoring_func"] = top_k, score or "softmax"
        found["routed_scaling_factor"] = args.get("moe_router_topk_scaling_factor") or 1
        found["n_group and topk_group"] = groups if groups[1] not in (None, groups[0]) else None
        if found["scoring_func"] == "softmax" and top_k != 1:
            found["norm_topk_prob"] = not args.get("moe_router_pre_softmax")
    return found


def _scaling(args: Mapping[str, Any]) -> dict[str, Any] | None:
    kind, found = args.get("position_embedding_type"), {}
    if kind == "yarn":
        found = _yarn(args) | {
            "original_max_position_embeddings": args.get("yarn_original_max_position_embeddings")
            or 4096,
            "beta_fast": args.get("yarn_beta_fast") or 32,
            "beta_slow": args.get("yarn_beta_slow") or 1,
            "truncate": args.get("yarn_correction_range_round_to_int") is not False,
        }
    elif kind != "rope":
        found["position_embedding_type"] = kind
    elif args.get("use_rope_scaling"):
        found["llama3"] = args.get("rope_scaling_factor", 8)
    if (factor := args.get("rotary_seq_len_interpolation_factor")) not in (None, 1):
        found["linear"] = factor
    return found or None


def _latent_scaling(args: Mapping[str, Any]) -> dict[str, Any] | None:
    """YaRN is the default here, and its factor scales the scores even when it is not chosen."""
    found, is_yarn = _yarn(args), args.get("rope_type") != "rope"
    if found["yarn"] == 1 or not (is_yarn or found["mscale_all_dim"]):
        return None
    return found if is_yarn else found | {"rope_type": "rope"}


def _yarn(args: Mapping[str, Any]) -> dict[str, Any]:
    return {
        "yarn": args.get("rotary_scaling_factor", 1),
        "mscale": args.get("mscale", 1),
        "mscale_all_dim": args.get("mscale_all_dim", 0),
    }


def _window(args: Mapping[str, Any], layers: int) -> str | None:
    match args.get("window_size"), args.get("window_attn_skip_freq"):
        case [int(before), _], pattern if before >= 0:
            sliding = _flags(pattern, layers)
            if not isinstance(pattern, list):  # a number marks the layers without a window
                sliding = [not flag for flag in sliding]
            return f"{before + 1} in layers {_ranges(sliding)}" if any(sliding) else None
    return None


def _flags(pattern: Any, layers: int) -> list[bool]:
    """Megatron takes a flag for each layer, or a number N for every Nth layer."""
    if isinstance(pattern, list):
        return list(map(bool, pattern))
    period = pattern if isinstance(pattern, int) and pattern > 0 else layers + 1
    return [(layer + 1) % period == 0 for layer in range(layers)]


def _ranges(flags: list[bool]) -> str:
    """As in `0-2 and 4`."""
    runs = (list(run) for flag, run in groupby(range(len(flags)), flags.__getitem__) if flag)
    return " and ".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)
