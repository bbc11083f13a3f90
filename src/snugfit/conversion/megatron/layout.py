"""How a model is spread over devices, and which ways Megatron accepts."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal

from snugfit.conversion.megatron.architecture import Architecture
from snugfit.errors import SnugfitError

Format = Literal["legacy", "torch_dist"]
Names = Literal["local", "te"]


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
    names: Names = "te"
    vocab_multiple: int = 128  # of the rows on each rank

    @property
    def chunks(self) -> int:
        return self.pp * self.vpp

    @property
    def expert_tp(self) -> int:
        return self.etp or self.tp

    def layers_per_chunk(self, model: Architecture, part: str = "text") -> tuple[int, ...]:
        if part == "text":
            return self.layers or (model.layers // self.chunks,) * self.chunks
        given = self.vision_layers if part == "vision" else self.audio_layers
        return given or (model.towers[part].layers, *[0] * (self.chunks - 1))

    def padded_vocabulary(self, model: Architecture) -> int:
        step = self.vocab_multiple * self.tp
        return -(-model.vocabulary // step) * step

    def ranks_of_stage(self) -> list[tuple[int, int]]:
        """The pairs of tensor and expert rank that occur. Megatron numbers both from one device
        rank, so with `etp` below `tp` some pairs never meet."""
        devices = range(math.lcm(self.tp, self.expert_tp * self.ep))
        return sorted({(n % self.tp, n // self.expert_tp % self.ep) for n in devices})


def fault(model: Architecture, layout: Layout) -> str | None:
    """Why Megatron would not run the model this way, or None if it would."""
    return next(filter(None, (check(model, layout) for check in _CHECKS.values())), None)


def check_layout(model: Architecture, layout: Layout) -> None:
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


def _tensor_fault(model: Architecture, layout: Layout) -> str | None:
    sizes = [(model.heads, "the {} attention heads")]
    if layout.tp % model.groups:  # several ranks may share a group
        sizes.append((model.groups, "the {} key/value heads, nor is it a multiple"))
    if not (latent := model.latent):
        sizes.append(((model.heads + 2 * model.groups) * model.head_size, "the {} rows of QKV"))
    elif layout.names == "local" and not model.towers:
        sizes.append((latent.query_rank, "the {} compressed query channels"))
        sizes.append((latent.rank + latent.rotary, "the {} compressed key/value channels"))
    if not (model.experts and all(model.experts.layers)):
        sizes.append((model.mlp_width, "the MLP's width {}"))
    if model.experts:
        sizes.append((model.experts.shared_width, "the shared experts' width {}"))
        if layout.etp is None:
            sizes.append((model.experts.width, "the experts' width {}"))
    for part, tower in model.towers.items():
        if tower.cut:
            sizes.append((tower.heads, f"the {{}} {part} heads"))
            sizes.append((tower.mlp_width, f"the {part} MLP's width {{}}"))
    if model.towers:  # MindSpeed-MM's Megatron is older than shared groups
        sizes.append((model.groups, "the {} key/value heads"))
    return _undivided("--tp", layout.tp, sizes)


def _expert_fault(model: Architecture, layout: Layout) -> str | None:
    if not model.experts:
        return f"--ep {layout.ep} needs a model with experts" if layout.ep > 1 else None
    return _undivided("--ep", layout.ep, [(model.experts.count, "the {} experts")])


def _expert_tensor_fault(model: Architecture, layout: Layout) -> str | None:
    etp = layout.expert_tp
    if not model.experts:
        return f"--etp {etp} needs a model with experts" if etp != layout.tp else None
    if layout.format == "legacy" and layout.tp % etp:
        return (
            f"--etp {etp} must divide --tp {layout.tp}, since legacy files are named by the latter"
        )
    return _undivided("--etp", etp, [(model.experts.width, "the experts' width {}")])


def _virtual_fault(model: Architecture, layout: Layout) -> str | None:
    return f"--vpp {layout.vpp} needs --pp 2 or more" if layout.vpp > layout.pp == 1 else None


def _pipeline_fault(model: Architecture, layout: Layout) -> str | None:
    if layout.layers or model.layers % layout.chunks == 0:
        return None
    virtual = f" with --vpp {layout.vpp}" if layout.vpp > 1 else ""
    return f"--pp {layout.pp}{virtual} does not divide the {model.layers} layers"


def _other_fault(model: Architecture, layout: Layout) -> str | None:
    totals = {"text": model.layers} | {part: each.layers for part, each in model.towers.items()}
    given = {"text": layout.layers, "vision": layout.vision_layers, "audio": layout.audio_layers}
    for part, counts in given.items():
        flag = "--layers" if part == "text" else f"--{part}-layers"
        if counts and part not in totals:
            return f"{flag} does not apply: {model.family} has no {part} tower"
        if counts and (len(counts), sum(counts)) != (layout.chunks, totals[part]):
            return (
                f"{flag} needs one number for each of {layout.chunks} chunks (--pp times --vpp), "
                f"adding up to {totals[part]}, as in {_balanced(totals[part], layout.chunks)}"
            )
    if model.towers and (layout.format, layout.names) != ("legacy", "local"):
        return f"MindSpeed-MM loads {model.family} only with --layout legacy and --names local"
    return None


_CHECKS: dict[str, Callable[[Architecture, Layout], str | None]] = {
    "tp": _tensor_fault,
    "ep": _expert_fault,
    "etp": _expert_tensor_fault,
    "vpp": _virtual_fault,
    "pp": _pipeline_fault,
    "": _other_fault,
}


def _nearest(model: Architecture, layout: Layout, size: str) -> list[str]:
    asked = getattr(layout, size)
    most = max(model.heads, model.layers, model.experts.count if model.experts else 0, layout.tp)
    changes: Callable[..., Layout] = replace
    valid = [
        n for n in range(1, most + 1) if not _CHECKS[size](model, changes(layout, **{size: n}))
    ]
    near = [n for n in valid if n < asked][-1:] + [n for n in valid if n > asked][:1]
    found = [f"--{size} {n}" for n in near if size != "pp" or n > 1 or layout.vpp == 1]
    if size == "pp" and layout.chunks <= model.layers:
        found.append(f"uneven stages with --layers {_balanced(model.layers, layout.chunks)}")
    return found


def _balanced(layers: int, chunks: int) -> str:
    """The last chunk also holds the head, so the shorter chunks come last."""
    counts = [
        str(layers // chunks + (chunk < layers % chunks)) for chunk in range(min(chunks, 128))
    ]
    return ",".join(counts) + ",..." * (chunks > len(counts))
