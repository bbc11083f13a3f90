"""Megatron's `torch_dist` format: whole tensors, in chunks, that load into any layout.

Experts, and layers if all are alike, have no number in a key: they stack in leading dimensions.
"""

import itertools
import json
import math
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.distributed import DistcpReader, DistcpWriter
from snugfit.checkpoints.streaming.lazy import LazyTensor, Shape
from snugfit.checkpoints.streaming.torch_file import add_torch_file, read_torch_file
from snugfit.conversion.megatron import keys
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.legacy import COMMON_STATE
from snugfit.errors import SnugfitError
from snugfit.families.megatron import find_sublayer
from snugfit.families.spec import ModelSpec
from snugfit.families.sublayers import Mlp

_BACKENDS = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}
_COMMON = "common.pt"
_TRAINING_STATE = re.compile(r"(chained_\d+\.)*(optimizer|rng_state|rerun_state_machine).*")
_LAYERS, _EXPERTS = "decoder.layers.", ".experts.experts."
_ATTENTION_STATE = ".core_attention._extra_state/"
_FINAL_STATE = "decoder.final_layernorm._extra_state/shard_0_1"
_MOST_STACKED = 1 << 17


def plan_torch_dist(model: ModelSpec, layout: Layout, whole: keys.Whole) -> dict[str, FilePlan]:
    """Each rank's part is a chunk of its own, since a rank reads every chunk it touches in full."""
    writer, states = DistcpWriter(), []
    tensors = keys.padded(model, layout, whole)
    for name, places in keys.placements(model, layout, tensors).items():
        tensor, split = tensors[name], keys.split_of(model, layout, name)
        key, index, stack = _stacked(model, keys.stored_name(model, layout, name))
        ways, first = layout.tp, 0
        if _EXPERTS in key:
            ways = layout.expert_tp
            first = index[-1] * layout.ep // stack[-1] * ways
        first += min(places) % layout.pp * math.lcm(layout.tp, layout.expert_tp * layout.ep)
        dim = split.dim if split else 0
        shares = split.spans(tensor.shape[dim], ways) if split else [[(0, tensor.shape[0])]]
        for rank, spans in enumerate(shares, first):
            for start, length in spans:
                part = tensor.narrow(dim, start, length)
                for _ in stack:
                    part = part.unsqueeze(0)
                corner = index + tuple(start if n == dim else 0 for n in range(len(tensor.shape)))
                writer.add_chunk(f"__{rank}_0.distcp", key, stack + tensor.shape, corner, part)
        shard = "_".join(".".join(map(str, each)) for each in (index or (0,), stack or (1,)))
        states += [f"{state}/shard_{shard}" for state in keys.extra_states(layout, [key])]
    # Megatron fails on a state that it lacks, and ignores one that it does not look for.
    if layout.names == "te":  # older releases look for the attention's
        beside = ".linear_proj._extra_state/"
        states += [each.replace(beside, _ATTENTION_STATE) for each in states if beside in each]
    elif not model.num_experts:  # its last norm is Transformer Engine's, wherever that is installed
        states.append(_FINAL_STATE)
    writer.add_objects("__0_0.distcp", states, [None])
    common = FilePlan()
    add_torch_file(common, COMMON_STATE)
    backends = FilePlan.holding(json.dumps(_BACKENDS).encode())
    return writer.files() | {_COMMON: common, "metadata.json": backends}


def _stacked(model: ModelSpec, name: str) -> tuple[str, Shape, Shape]:
    """The key, the index in its leading dimensions, and their sizes."""
    index: Shape = ()
    stack: Shape = ()
    if expert := keys.EXPERT.fullmatch(name):
        name = f"{expert[1]}experts.{expert[3]}"
        index, stack = (int(expert[2]),), (model.num_experts,)
    if name.startswith(_LAYERS) and not (model.num_experts and find_sublayer(model, Mlp)):
        layer, _, rest = name.removeprefix(_LAYERS).partition(".")
        name, index, stack = _LAYERS + rest, (int(layer), *index), (len(model.layers), *stack)
    return name, index, stack


def read_common_state(folder: Path) -> Any:
    if (folder / _COMMON).is_file():
        return read_torch_file(folder / _COMMON)
    stored = DistcpReader(folder).read("common_state/shard_0_1")
    return stored[0] if isinstance(stored, list) and stored else None


def read_torch_dist(folder: Path) -> tuple[keys.Whole, Layout]:
    """The format has no parallel layout of its own, so the one returned says little."""
    backend = read_json(folder / "metadata.json").get("sharded_backend")
    if backend != "torch_dist":
        raise SnugfitError(f"{folder} is in the format {backend!r:.40}; save it as torch_dist.")
    reader = DistcpReader(folder)
    parts: defaultdict[str, list[tuple[Shape, LazyTensor]]] = defaultdict(list)
    shapes = {}
    for key, tensor in reader.tensors(_is_weight).items():
        template, depth = keys.local_name(key).replace("{", "{{").replace("}", "}}"), 0
        if re.match(r"decoder\.layers\.\D", key):
            template, depth = template.replace(_LAYERS, _LAYERS + "{}.", 1), 1
        if _EXPERTS in key:
            template, depth = template.replace(_EXPERTS, ".experts.local_experts.{}.", 1), depth + 1
        for corner, chunk in tensor.chunks.items():
            if len(chunk.shape) <= depth or math.prod(chunk.shape[:depth]) > _MOST_STACKED:
                raise SnugfitError(f"{folder}: {key!r} cannot have the shape {list(tensor.shape)}.")
            for index in itertools.product(*map(range, chunk.shape[:depth])):
                name, part = template.format(*map(sum, zip(corner, index, strict=False))), chunk
                for each in index:
                    part = part.select(0, each)
                parts[name].append((corner[depth:], part))
                shapes[name] = tensor.shape[depth:]
    for name, shape in shapes.items():
        if not _tiles(shape, parts[name]):
            raise SnugfitError(f"{folder}: the chunks of {name!r} leave a gap or overlap.")
    te = reader.has_object(_ATTENTION_STATE)
    tp = len(parts.get("embedding.word_embeddings.weight", [None]))
    whole = {name: LazyTensor.assembled(shape, parts[name]) for name, shape in shapes.items()}
    return whole, Layout(tp, format="torch_dist", names="te" if te else "local")


def _is_weight(key: str) -> bool:
    return not _TRAINING_STATE.fullmatch(key) and "._extra_state" not in key


def _tiles(shape: Shape, parts: list[tuple[Shape, LazyTensor]]) -> bool:
    """Whether the parts, each at its offset, cover the shape exactly once, in one dtype."""
    boxes = [[range(at, at + n) for at, n in zip(c, x.shape, strict=True)] for c, x in parts]
    return (
        len({part.dtype for _, part in parts}) == 1
        and sum(math.prod(part.shape) for _, part in parts) == math.prod(shape)
        and all(side.stop <= n for box in boxes for side, n in zip(box, shape, strict=True))
        and not any(
            all(max(a.start, b.start) < min(a.stop, b.stop) for a, b in zip(*pair, strict=True))
            for pair in itertools.combinations(boxes, 2)
        )
    )
