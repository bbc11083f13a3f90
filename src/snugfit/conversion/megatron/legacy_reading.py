"""Reading Megatron's per-rank format. The layout is inferred from the files' names and contents."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from snugfit.checkpoints.streaming.lazy import LazyTensor, Shape, same_bits
from snugfit.checkpoints.streaming.torch_file import read_torch_file
from snugfit.conversion.megatron import keys
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.legacy import RANK_FILE, rank_folder
from snugfit.errors import SnugfitError
from snugfit.families.spec import ModelSpec
from snugfit.operators.base import naming
from snugfit.progress import progress

_FOLDER = re.compile(r"mp_rank_(\d{2,4})(?:_(\d{3,4}))?(?:_(\d{3,4}))?", re.ASCII)
_WRONG_CONFIG = "copy it there, or check that the config is this model's"


class _Rank(NamedTuple):
    tensor: int
    stage: int
    expert: int


class _File(NamedTuple):
    path: Path
    chunks: list[dict[str, LazyTensor]]  # under local names
    te: bool
    iteration: Any


def rank_folders(folder: Path) -> dict[tuple[int, ...], Path]:
    found = ((_FOLDER.fullmatch(path.name), path) for path in sorted(folder.iterdir()))
    return {tuple(int(n) for n in match.groups() if n): path for match, path in found if match}


def read_common_state(folder: Path) -> Any:
    return read_torch_file(min(rank_folders(folder).values()) / RANK_FILE)


def read_legacy(
    folder: Path, model: ModelSpec, shapes: Mapping[str, Shape]
) -> tuple[keys.Whole, Layout]:
    """`shapes` are those of the whole model. They reveal a missing last rank."""
    files, layout = _survey(folder, model, shapes)
    held: defaultdict[str, dict[_Rank, LazyTensor]] = defaultdict(dict)
    counts: dict[str, list[int]] = {stack.part: [] for stack in keys.stacks(model)}
    for chunk in range(layout.chunks):
        turn, stage = divmod(chunk, layout.pp)
        states = {rank: file.chunks[turn] for rank, file in files.items() if rank.stage == stage}
        names = {name for state in states.values() for name in state}
        numbered = {name: name for name in sorted(names)}
        for stack in keys.stacks(model):
            layers = {n: layer for n in names if (layer := stack.layer_of(n)) is not None}
            before = sum(counts[stack.part])
            numbered |= {name: stack.renumbered(name, before + n) for name, n in layers.items()}
            counts[stack.part].append(max(layers.values(), default=-1) + 1)
        for local, name in numbered.items():
            if name in held and name in keys.ON_EVERY_STAGE:
                continue
            if name in held:
                raise SnugfitError(f"{folder}: more than one pipeline stage holds {name!r}.")
            for rank, state in states.items():
                if local not in state:
                    raise SnugfitError(f"{files[rank].path} lacks {local!r}.")
                held[_global_expert(name, rank, model, layout)][rank] = state[local]
    layout = replace(
        layout,
        layers=tuple(counts["text"]),
        vision_layers=tuple(counts.get("vision", ())) or None,
        audio_layers=tuple(counts.get("audio", ())) or None,
    )
    whole = {}
    with progress("Comparing the ranks' copies", len(held), "tensor") as advance:
        for name, parts in held.items():
            whole[name] = _merged(name, parts, files, model, layout)
            advance()
    return whole, layout


def _read_file(path: Path) -> _File:
    if not path.is_file():
        raise SnugfitError(f"{path} is missing.")
    content = read_torch_file(path)
    content = content if isinstance(content, dict) else {}
    turns = [f"model{turn}" for turn in range(len(content)) if f"model{turn}" in content]
    states = [content.get(key) for key in turns or ["model"]]
    version = content.get("checkpoint_version") or 3
    chunks, te = [], False
    for state in states:
        if not isinstance(state, dict) or "language_model" in state or version != 3:
            raise SnugfitError(f"{path} holds no megatron-core model of checkpoint_version 3.")
        tensors: keys.Whole = {}
        for name, value in state.items():
            if re.search(r"_extra_state\d*$", name := str(name)) or value is None:
                continue
            if not isinstance(value, LazyTensor):
                raise SnugfitError(f"{path}: {name!r} is not a plain tensor (FP8 is not read).")
            if tensors.setdefault(local := keys.local_name(name), value) is not value:
                raise SnugfitError(f"{path} holds {local!r} under two names.")
            te |= local != name
        chunks.append(tensors)
    iteration = content.get("iteration")
    return _File(path, chunks, te, iteration if isinstance(iteration, int) else None)


def _survey(
    folder: Path, model: ModelSpec, shapes: Mapping[str, Shape]
) -> tuple[dict[_Rank, _File], Layout]:
    found = {
        numbers: _read_file(path / RANK_FILE) for numbers, path in rank_folders(folder).items()
    }
    if len(lengths := {len(numbers) for numbers in found}) > 1:
        raise SnugfitError(f"{folder} mixes the mp_rank_* folders of different layouts.")
    first, length = found[min(found)], lengths.pop()
    for file in found.values():
        if (len(file.chunks), file.iteration) != (len(first.chunks), first.iteration):
            raise SnugfitError(f"{file.path} and {first.path} are from different checkpoints.")

    # `mp_rank_00_001` is a second expert rank only if one file reaches from end to end.
    ends = keys.embedding_name(model), keys.stacks(model)[0].last[0] + "weight"
    unstaged = all(any(name in chunk for chunk in first.chunks) for name in ends)
    staged = length == 3 or (length == 2 and not (unstaged and model.num_experts))
    by_expert = length == 3 or (length == 2 and not staged)
    files = {
        _Rank(numbers[0], numbers[1] if staged else 0, numbers[-1] if by_expert else 0): file
        for numbers, file in found.items()
    }
    tp, pp, ep = (max(numbers) + 1 for numbers in zip(*files, strict=True))
    tensors = {name: x for file in files.values() for c in file.chunks for name, x in c.items()}
    if staged and ends[0] in tensors and ends[1] not in tensors:
        if _count_layers(files, model) < len(model.layers):
            pp += 1  # the last stage is missing
    elif staged and ends[1] not in tensors:
        pp = max(pp, 2)  # a first stage that holds only a tower is not a model with a frozen rest
    indices = [int(match[2]) for match in map(keys.EXPERT.fullmatch, tensors) if match]
    if by_expert and indices:
        ep = max(ep, model.num_experts // (max(indices) + 1))
    tp = max(tp, next(_ways(tensors, shapes, "self_attention.linear_proj.weight"), 1))
    etp = next(_ways(tensors, shapes, "local_experts.0.linear_fc2.weight"), tp)
    names: Any = "te" if any(file.te for file in files.values()) else "local"
    layout = Layout(
        tp, pp, len(first.chunks), ep, etp if tp % etp == 0 else tp, format="legacy", names=names
    )
    for stage in range(pp):
        for tensor, expert in layout.ranks_of_stage():
            if _Rank(tensor, stage, expert) not in files:
                name = rank_folder(tensor, stage if staged else None, expert if by_expert else None)
                raise SnugfitError(f"{folder / name} is missing; {_WRONG_CONFIG}.")
    return files, layout


def _count_layers(files: Mapping[_Rank, _File], model: ModelSpec) -> int:
    text = keys.stacks(model)[0]
    layers = {
        (rank.stage, turn, text.layer_of(name))
        for rank, file in files.items()
        for turn, chunk in enumerate(file.chunks)
        for name in chunk
    }
    return sum(layer is not None for *_, layer in layers)


def _ways(tensors: keys.Whole, shapes: Mapping[str, Shape], ending: str) -> Iterator[int]:
    """Into how many parts the columns of such a tensor were cut."""
    for name, tensor in tensors.items():
        if name.endswith(ending) and len(tensor.shape) == 2 and tensor.shape[1]:
            root = name.partition(".")[0]
            like = (shapes[key] for key in shapes if key.endswith(ending) and key.startswith(root))
            rows, columns = next(like, (0, 0))
            if rows == tensor.shape[0] > 0 and columns % tensor.shape[1] == 0:
                yield columns // tensor.shape[1]


def _global_expert(name: str, rank: _Rank, model: ModelSpec, layout: Layout) -> str:
    if not (model.num_experts and (expert := keys.EXPERT.fullmatch(name))):
        return name
    each = model.num_experts // layout.ep
    if int(expert[2]) >= each:
        raise SnugfitError(f"{name!r} is one expert too many: the config has {model.num_experts}.")
    return f"{expert[1]}local_experts.{rank.expert * each + int(expert[2])}.{expert[3]}"


def _merged(
    name: str,
    held: Mapping[_Rank, LazyTensor],
    files: Mapping[_Rank, _File],
    model: ModelSpec,
    layout: Layout,
) -> LazyTensor:
    split = keys.split_of(model, layout, name)
    ways = 1 if split is None else layout.expert_tp if keys.EXPERT.fullmatch(name) else layout.tp
    owners: dict[int, _Rank] = {}
    for rank, tensor in held.items():
        owner = owners.setdefault(rank.tensor % ways, rank)
        if not same_bits(held[owner], tensor):
            raise SnugfitError(
                f"{files[owner].path} and {files[rank].path} should hold the same {name!r}, "
                "but differ; are they from one checkpoint?"
            )
    parts = [held[owners[index]] for index in range(ways)]
    with naming([name]):
        return split.merge(parts) if split else parts[0]
