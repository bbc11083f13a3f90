"""How a model is spread over devices, and which ways Megatron accepts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from snugfit.conversion.megatron.model import (
    experts_of,
    latent_of,
    shared_expert_size,
    towers_of,
)
from snugfit.errors import SnugfitError
from snugfit.families.megatron import find_sublayer
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Mlp

Format = Literal["legacy", "torch_dist"]
KeyNames = Literal["local", "te"]

_EXPERT_SIZE = "the experts' intermediate size {}"


@dataclass(frozen=True)
class Layout:
    tp: int = 1
    pp: int = 1
    vpp: int = 1
    ep: int = 1
    etp: int | None = None  # None follows `tp`
    # Layers in each of the `pp * vpp` chunks, in the model's order. Chunk c is on stage c % pp.
    # None spreads the language model evenly, and puts a whole tower in the first chunk.
    layers: tuple[int, ...] | None = None
    vision_layers: tuple[int, ...] | None = None
    audio_layers: tuple[int, ...] | None = None
    format: Format = "torch_dist"
    names: KeyNames = "te"
    vocab_multiple: int = 128  # of the rows on each rank

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    def layers_per_chunk(self, model: ModelSpec, part: str = "text") -> tuple[int, ...]:
        if part == "text":
            return self.layers or (len(model.layers) // self.chunks,) * self.chunks
        given = self.vision_layers if part == "vision" else self.audio_layers
        return given or (towers_of(model)[part].num_layers, *[0] * (self.chunks - 1))

    def padded_vocabulary(self, model: ModelSpec) -> int:
        step = self.vocab_multiple * self.tp
        return -(-model.vocab_size // step) * step

    def ranks_of_stage(self) -> list[tuple[int, int]]:
        """The pairs of tensor and expert rank that occur. Megatron numbers both from one device
        rank, so with `etp` below `tp` some pairs never meet."""
        devices = range(math.lcm(self.tp, self.expert_tp * self.ep))
        return sorted({(n % self.tp, n // self.expert_tp % self.ep) for n in devices})


def fault(model: ModelSpec, layout: Layout) -> str | None:
    """Why Megatron would not run the model this way, or None if it would."""
    return next(filter(None, (check(model, layout) for check in _CHECKS.values())), None)


def check_layout(model: ModelSpec, layout: Layout) -> None:
    """Refuse an impossible layout, naming the nearest possible ones."""
    for size, check in _CHECKS.items():
        if reason := check(model, layout):
            near = _nearest(model, layout, size) if size else []
            raise SnugfitError(f"{reason}; try {' or '.join(near)}." if near else f"{reason}.")


def _undivided(flag: str, ranks: int, sizes: Iterable[tuple[int, str]]) -> str | None:
    for size, what in sizes:
        if size % ranks:
            return f"{flag} {ranks} does not divide {what.format(size)}"
    return None


def _tensor_fault(model: ModelSpec, layout: Layout) -> str | None:
    attention, experts, towers = model.attentions[0], experts_of(model), towers_of(model)
    heads, kv_heads = attention.num_heads, attention.num_kv_heads
    sizes = [(heads, "the {} attention heads")]
    if layout.tp % kv_heads:  # several ranks may share a KV head
        sizes.append((kv_heads, "the {} key/value heads, nor is it a multiple"))
    if not (latent := latent_of(model)):
        sizes.append((attention.matmuls[0].out_features, "the {} rows of QKV"))
    elif layout.names == "local" and not towers:
        compressed = latent.kv_lora_rank + latent.rope_head_dim
        sizes.append((latent.q_lora_rank, "the {} compressed query channels"))
        sizes.append((compressed, "the {} compressed key/value channels"))
    if mlp := find_sublayer(model, Mlp):
        sizes.append((mlp.intermediate_size, "the MLP's intermediate size {}"))
    if experts:
        sizes.append((shared_expert_size(experts), "the shared experts' intermediate size {}"))
        if layout.etp is None:
            sizes.append((experts.expert.intermediate_size, _EXPERT_SIZE))
    for part, tower in towers.items():
        if tower.tensor_parallel:
            sizes.append((tower.num_heads, f"the {{}} {part} heads"))
            sizes.append((tower.intermediate_size, f"the {part} MLP's intermediate size {{}}"))
    if towers:  # MindSpeed-MM's release of Megatron cannot share a KV head among ranks
        sizes.append((kv_heads, "the {} key/value heads"))
    return _undivided("--tp", layout.tp, sizes)


def _expert_fault(model: ModelSpec, layout: Layout) -> str | None:
    if not model.num_experts:
        return f"--ep {layout.ep} needs a model with experts" if layout.ep > 1 else None
    return _undivided("--ep", layout.ep, [(model.num_experts, "the {} experts")])


def _expert_tensor_fault(model: ModelSpec, layout: Layout) -> str | None:
    etp = layout.expert_tp
    if not (experts := experts_of(model)):
        return f"--etp {etp} needs a model with experts" if etp != layout.tp else None
    if layout.format == "legacy" and layout.tp % etp:
        return (
            f"--etp {etp} must divide --tp {layout.tp}, since legacy files are named by the latter"
        )
    return _undivided("--etp", etp, [(experts.expert.intermediate_size, _EXPERT_SIZE)])


def _virtual_fault(model: ModelSpec, layout: Layout) -> str | None:
    return f"--vpp {layout.vpp} needs --pp 2 or more" if layout.vpp > layout.pp == 1 else None


def _pipeline_fault(model: ModelSpec, layout: Layout) -> str | None:
    if layout.layers or len(model.layers) % layout.chunks == 0:
        return None
    virtual = f" with --vpp {layout.vpp}" if layout.vpp > 1 else ""
    return f"--pp {layout.pp}{virtual} does not divide the {len(model.layers)} layers"


def _other_fault(model: ModelSpec, layout: Layout) -> str | None:
    towers, name = towers_of(model), model.family.model_type
    totals = {"text": len(model.layers)} | {part: x.num_layers for part, x in towers.items()}
    given = {"text": layout.layers, "vision": layout.vision_layers, "audio": layout.audio_layers}
    for part, counts in given.items():
        flag = "--layers" if part == "text" else f"--{part}-layers"
        if counts and part not in totals:
            return f"{flag} does not apply: {name} has no {part} tower"
        if counts and (len(counts), sum(counts)) != (layout.chunks, totals[part]):
            return (
                f"{flag} needs one number for each of {layout.chunks} chunks (--pp times --vpp), "
                f"adding up to {totals[part]}, as in {_balanced(totals[part], layout.chunks)}"
            )
    if towers and (layout.format, layout.names) != ("legacy", "local"):
        return f"MindSpeed-MM loads {name} only with --layout legacy and --names local"
    return None


_CHECKS: dict[str, Callable[[ModelSpec, Layout], str | None]] = {
    "tp": _tensor_fault,
    "ep": _expert_fault,
    "etp": _expert_tensor_fault,
    "vpp": _virtual_fault,
    "pp": _pipeline_fault,
    "": _other_fault,
}


def _nearest(model: ModelSpec, layout: Layout, size: str) -> list[str]:
    """The valid values on either side of the one that the layout has for `size`, such as "tp"."""
    asked = getattr(layout, size)
    most = max(model.family.num_heads, len(model.layers), model.num_experts, layout.tp)
    changes: Callable[..., Layout] = replace
    valid = [
        n for n in range(1, most + 1) if not _CHECKS[size](model, changes(layout, **{size: n}))
    ]
    near = [n for n in valid if n < asked][-1:] + [n for n in valid if n > asked][:1]
    found = [f"--{size} {n}" for n in near if size != "pp" or n > 1 or layout.vpp == 1]
    if size == "pp" and layout.chunks <= len(model.layers):
        found.append(f"uneven stages with --layers {_balanced(len(model.layers), layout.chunks)}")
    return found


def _balanced(layers: int, chunks: int) -> str:
    """The last chunk also holds the head, so the shorter chunks come last."""
    each, extra = divmod(layers, chunks)
    counts = [str(each + 1 if chunk < extra else each) for chunk in range(min(chunks, 128))]
    return ",".join(counts if len(counts) == chunks else [*counts, "..."])
