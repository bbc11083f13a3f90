"""Our decoder. Modules are named as in Hugging Face checkpoints, so weights load by name."""

from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.checkpoints.hub import WEIGHTS
from snugfit.checkpoints.weights import Whole, write_safetensors
from snugfit.model.base import Feed, LanguageModel, ModelInfo, Reader
from snugfit.model.batch import Batch
from snugfit.model.config import DecoderConfig
from snugfit.model.layers import Linear, RmsNorm, Table
from snugfit.model.rope import Rope
from snugfit.ops.specs import Gate, Heads, Norm, Precision, Projection, Projector, Rotation, Span


class Stage(NamedTuple):
    """Layers that share an input, and what is done to it first."""

    linears: list[Linear]
    before: Norm | Gate | None


class Layer(NamedTuple):
    """A block's operands as plain tuples: decoding looks them up once, not once a token."""

    heads: Heads
    qkv: Projector
    output: Projector
    gate_up: Projector
    down: Projector
    after_attention: Norm | None
    after_mlp: Norm | None
    qk_norms: tuple[Norm, Norm] | None

    def run(
        self, x: Tensor, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None = None
    ) -> Tensor:
        return self.feed_forward(self.attend(x, rotation, spans, cache))

    def attend(
        self, x: Tensor, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None = None
    ) -> Tensor:
        attended = self.mix(self.qkv(x), rotation, spans, cache)
        return self._add(x, attended, self.output, self.after_attention)

    def mix(
        self, qkv: Tensor, rotation: Rotation, spans: Sequence[Span], cache: Tensor | None = None
    ) -> Tensor:
        if self.qk_norms:
            qkv = self._normalize_heads(qkv, *self.qk_norms)
        return ops.attention(qkv, self.heads, rotation, spans, cache)

    def feed_forward(self, x: Tensor) -> Tensor:
        return self._add(x, self.gate_up(x), self.down, self.after_mlp)

    def _add(self, x: Tensor, y: Tensor, project: Projector, after: Norm | None) -> Tensor:
        if after is None:
            return project(y, residual=x)
        return x + ops.rms_norm(project(y).float(), after)

    def _normalize_heads(self, qkv: Tensor, q_norm: Norm, k_norm: Norm) -> Tensor:
        counts = [self.heads.query, self.heads.key_value, self.heads.key_value]
        q, k, v = qkv.unflatten(1, (-1, self.heads.size)).split(counts, dim=1)
        return torch.cat([ops.rms_norm(q, q_norm), ops.rms_norm(k, k_norm), v], dim=1).flatten(1)


class Block(nn.Module):
    offloads = False  # while it waits to be recomputed, its input is in the host's memory

    def __init__(self, config: DecoderConfig, heads: Heads, rope: Rope) -> None:
        super().__init__()
        self.heads, self.rope, self.gate, self.family = heads, rope, config.gate, config.family
        width, inner = config.width, config.mlp_width
        queries, keys = heads.query * heads.size, heads.key_value * heads.size
        self.qkv = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        self.gate_up = {"gate_proj": inner, "up_proj": inner}
        if self.family.fused:
            self.qkv, self.gate_up = {"qkv_proj": queries + 2 * keys}, {"gate_up_proj": 2 * inner}

        self.self_attn, self.mlp = nn.ModuleDict(), nn.ModuleDict()
        for name, outputs in self.qkv.items():
            bias = config.attention_bias or self.family.qkv_bias
            self.self_attn[name] = Linear(width, outputs, bias)
        self.self_attn["o_proj"] = Linear(queries, width, config.attention_bias)
        for name, outputs in self.gate_up.items():
            self.mlp[name] = Linear(width, outputs, config.mlp_bias)
        self.mlp["down_proj"] = Linear(inner, width, config.mlp_bias)

        self.input_layernorm = _norm(config, width)
        self.post_attention_layernorm = _norm(config, width)
        if self.family.gemma:
            self.pre_feedforward_layernorm = _norm(config, width)
            self.post_feedforward_layernorm = _norm(config, width)
        if self.family.qk_norm:
            self.self_attn["q_norm"] = _norm(config, heads.size)
            self.self_attn["k_norm"] = _norm(config, heads.size)

    def stages(self) -> tuple[Stage, Stage, Stage, Stage]:
        attention: Any = self.self_attn
        mlp: Any = self.mlp
        # In Llama, the norm that is named "post attention" is the one before the MLP.
        gemma = self.family.gemma
        before_mlp = self.pre_feedforward_layernorm if gemma else self.post_attention_layernorm
        return (
            Stage([attention[name] for name in self.qkv], self.input_layernorm.norm()),
            Stage([attention["o_proj"]], None),
            Stage([mlp[name] for name in self.gate_up], before_mlp.norm()),
            Stage([mlp["down_proj"]], self.gate),
        )

    def layer(self, precision: Precision, decoding: bool = False) -> Layer:
        qkv, output, gate_up, down = (
            ops.projector([each.projection() for each in linears], precision, before, decoding)
            for linears, before in self.stages()
        )
        attention: Any = self.self_attn
        gemma = self.family.gemma
        return Layer(
            self.heads,
            qkv,
            output,
            gate_up,
            down,
            after_attention=self.post_attention_layernorm.norm() if gemma else None,
            after_mlp=self.post_feedforward_layernorm.norm() if gemma else None,
            qk_norms=(attention["q_norm"].norm(), attention["k_norm"].norm())
            if self.family.qk_norm
            else None,
        )

    def forward(
        self,
        x: Tensor,
        precision: Precision,
        rotation: Rotation,
        spans: Sequence[Span],
        recompute: bool = False,
    ) -> Tensor:
        if recompute:  # inside the call, so that a hook such as FSDP's sees one pass
            return ops.recompute(self.forward, x, precision, rotation, spans, offload=self.offloads)
        return self.layer(precision).run(x, rotation, spans)


class Body(nn.Module):
    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.embed_tokens = Table(config.vocabulary, config.width)
        self.blocks = tuple(Block(config, heads, rope) for heads, rope in config.attention)
        self.layers = nn.ModuleList(self.blocks)
        self.norm = _norm(config, config.width)


class Decoder(LanguageModel):
    """Built without memory; `snugfit.model.loading` fills it."""

    def __init__(self, config: DecoderConfig) -> None:
        super().__init__()
        self.model = Body(config)
        self.lm_head = None if config.tied else Table(config.vocabulary, config.width)
        self.embedding_scale = config.width**0.5 if config.family.gemma else None
        self.logit_softcap = config.logit_softcap
        self.ropes = {rope for _, rope in config.attention}
        self.rope_switch = next((rope.switch for rope in self.ropes if rope.switch), None)
        self.info = ModelInfo(
            architecture=config.architecture,
            native=True,
            layers=len(config.attention),
            width=config.width,
            vocabulary=config.vocabulary,
            context_length=config.context_length,
            tied=config.tied,
            stored_dtype=config.stored_dtype,
            parameters=sum(parameter.numel() for parameter in self.parameters()),
            linears={name: linear.shape for name, linear in self.linears().items()},
        )

    @property
    def device(self) -> torch.device:
        return self.model.norm.weight.device  # the embedding may stay in its file

    def hidden(self, batch: Batch) -> Tensor:
        x, rotations = self.embed(batch.ids, batch.spans, self.device)
        for index, block in enumerate(self.model.blocks):
            x = block(x, self.precision, rotations[block.rope], batch.spans, self.recomputes(index))
        return ops.rms_norm(x, self.model.norm.norm())

    def reader(self, lanes: int, capacity: int) -> Reader:
        device, norm = self.device, self.model.norm.norm()
        layers = []
        for block in self.model.blocks:
            shape = 2, block.heads.key_value, lanes * capacity, block.heads.size
            cache = torch.empty(shape, dtype=torch.float32, device=device)
            layers.append((block.layer(self.precision, decoding=True), block.rope, cache))

        def read(feeds: Sequence[Feed]) -> Tensor:
            spans = [Span(len(ids), past, lane * capacity) for lane, ids, past in feeds]
            ids = torch.tensor([token for feed in feeds for token in feed.ids])
            x, rotations = self.embed(ids, spans, device)
            for layer, rope, cache in layers:
                x = layer.run(x, rotations[rope], spans, cache)
            if len(x) > len(spans):
                x = x[[end - 1 for end in accumulate(span.length for span in spans)]]
            return ops.rms_norm(x, norm)

        return read

    def is_mapped(self, parameter: Tensor) -> bool:
        """Whether it stays in its file, and so takes no memory."""
        table = self.model.embed_tokens
        return parameter is table.weight and table.release is not None

    def head(self) -> Projection:
        return Projection((self.lm_head or self.model.embed_tokens).base_weight())

    def linears(self) -> dict[str, Linear]:
        return {name: each for name, each in self.named_modules() if isinstance(each, Linear)}

    def blocks(self) -> Sequence[nn.Module]:
        return self.model.blocks

    def save_weights(self, folder: Path, whole: Whole) -> None:
        write_safetensors(folder / WEIGHTS, dict(self.named_parameters()), whole)

    def embed(
        self, ids: Tensor, spans: Sequence[Span], device: torch.device | None = None
    ) -> tuple[Tensor, dict[Rope, Rotation]]:
        x = self.model.embed_tokens.rows(ids, device or ids.device)
        if self.embedding_scale:
            x = x * self.embedding_scale
        return x, {rope: rope.rotation(spans, x.device) for rope in self.ropes}


def _norm(config: DecoderConfig, width: int) -> RmsNorm:
    return RmsNorm(width, config.eps, offset=float(config.family.gemma))
