"""Writing Megatron's per-rank format: one `torch.save` file for each model-parallel rank."""

from collections import defaultdict
from typing import Any

from snugfit.checkpoints.streaming.copying import FilePlan
from snugfit.checkpoints.streaming.torch_file import add_torch_file
from snugfit.conversion.megatron import keys
from snugfit.conversion.megatron.layout import Layout
from snugfit.conversion.megatron.model import towers_of
from snugfit.families.spec import ModelSpec
from snugfit.operators import Tie

RANK_FILE = "model_optim_rng.pt"
# Stored `args` would have to be complete, since Megatron compares them with its own.
COMMON_STATE = {"checkpoint_version": 3.0}


def rank_folder(tensor: int, stage: int | None, expert: int | None) -> str:
    """`stage` and `expert` are None without pipeline or expert parallelism."""
    return f"mp_rank_{tensor:02}" + "".join(f"_{n:03}" for n in (stage, expert) if n is not None)


def plan_legacy(model: ModelSpec, layout: Layout, whole: keys.Whole) -> dict[str, FilePlan]:
    tensors = keys.padded(model, layout, whole)
    if model.tied and layout.pp > 1:
        tensors = Tie(keys.embedding_name(model), keys.head_name(model)).apply(tensors)
    stored = {keys.stored_name(model, layout, name): name for name in tensors}
    ranks = layout.ranks_of_stage()
    states: defaultdict[tuple[int, int, int], dict[str, Any]] = defaultdict(dict)
    for key, places in keys.placements(model, layout, stored).items():
        name = stored[key]
        split, expert = keys.split_of(model, layout, name), keys.EXPERT.fullmatch(name)
        ways = layout.expert_tp if expert else layout.tp
        parts = split.split(tensors[name], ways) if split else [tensors[name]] * ways
        for chunk, local in places.items():
            home = None
            if expert:
                home, index = divmod(int(expert[2]), model.num_experts // layout.ep)
                grouped, apart = rf"\1\g<3>{index}", rf"\1local_experts.{index}.\3"
                local = keys.EXPERT.sub(grouped if layout.names == "te" else apart, local)
            for tensor_rank, expert_rank in ranks:
                if home in (None, expert_rank):
                    states[tensor_rank, expert_rank, chunk][local] = parts[tensor_rank % ways]

    files = {}
    for stage in range(layout.pp):
        for tensor_rank, expert_rank in ranks:
            content: dict[str, Any] = dict(COMMON_STATE)
            for turn in range(layout.vpp):
                state = states[tensor_rank, expert_rank, turn * layout.pp + stage]
                if not towers_of(model):
                    state |= dict.fromkeys(keys.extra_states(layout, state))
                content[f"model{turn}" if layout.vpp > 1 else "model"] = state
            folder = rank_folder(
                tensor_rank,
                stage if layout.pp > 1 else None,
                expert_rank if layout.ep > 1 else None,
            )
            files[f"{folder}/{RANK_FILE}"] = plan = FilePlan()
            add_torch_file(plan, content)
    return files
