"""Against real megatron-core, in a process of its own: importing it on a CPU takes patching."""

import json
import os
import subprocess
import sys

import megatron_oracle
import pytest
from tiny_models import save_tiny_model

import snugfit

pytestmark = pytest.mark.slow

EXPERTS = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
REQUESTS = [
    ({}, {}),
    ({}, {"tp": 2, "cp": 2, "pp": 2, "zero": 1, "recompute": "full", "max_length": 16384}),
    ({}, {"layers_per_stage": "7,9,9,7", "vpp": 2, "recompute_layers": 2}),
    ({}, {"zero": 3, "recompute": "selective", "flash_attention": False, "tp": 2}),
    ({}, {"zero": 2, "tp": 1}),
    (EXPERTS, {"ep": 4, "tp": 2, "gpus": 64}),
]


def check_arguments(plans):
    from unittest import mock

    import torch
    from megatron.training import arguments

    torch.cuda.get_device_capability = lambda: (9, 0)
    for plan in plans:
        best = plan["strategies"][0]
        with mock.patch("sys.argv", ["pretrain_gpt.py", *plan["megatron_arguments"]]):
            args = arguments.parse_args()
        args.world_size = plan["devices"]
        os.environ["CUDA_DEVICE_MAX_CONNECTIONS"] = "8" if best["zero"] > 1 else "1"
        arguments.validate_args(args)
        assert (args.data_parallel_size, args.micro_batch_size) == (best["dp"], best["micro_batch"])
        assert (args.virtual_pipeline_model_parallel_size or 1) == best["vpp"]
        assert args.sequence_parallel == best["sequence_parallel"]
        assert args.use_distributed_optimizer == (best["zero"] > 0)
        assert (args.recompute_granularity is None) == (best["recompute"] == "none")


def check_blocks(folder):
    from pathlib import Path

    import torch

    from snugfit.blocks import Setting, chain
    from snugfit.blocks.megatron import ADAPTER

    setting = Setting("full", "fp32", None, 1, torch.device("cpu"))
    with ADAPTER.context(setting):
        model = ADAPTER.build(Path(folder), setting).to_empty(device="cpu")
        for each in model.parameters():
            each.data.normal_(0, 0.2)
        batch = ADAPTER.batch(model, *torch.randint(200, (2, 3, 9)))
        blocks = ADAPTER.blocks(model)
        whole = model(batch["ids"], batch["positions"], batch["mask"], labels=batch["targets"])
        torch.testing.assert_close(chain(model, blocks, batch)["head.loss"], whole.mean())
        owned = {each for block in blocks for each in block.parameters(model).values()}
        assert owned == set(model.parameters())
    quick = {"max_length": 8, "repeats": 2, "tp": 2, "precision": "fp32", "device": "cpu"}
    profile = snugfit.profile(folder, adapter="megatron", **quick)
    assert [block.fits for block in profile.blocks] == [True] * 5


def test_megatron_accepts_the_arguments_and_its_blocks_give_its_loss(config, tmp_path):
    if not megatron_oracle.MEGATRON.is_dir() and not os.environ.get("CI"):
        pytest.skip("megatron-core is not installed")
    plans = []
    for index, (changes, pins) in enumerate(REQUESTS):
        job = {"gpu": "h100", "gpus": 16, "batch_size": 64, "max_length": 4096} | pins
        snugfit.plan(config(**changes), output=tmp_path / f"{index}.json", **job)
        plans.append(json.loads((tmp_path / f"{index}.json").read_text()))
    families = {"gpt2": {}, "mixtral": {"num_local_experts": 4}}
    folders = [str(save_tiny_model(tmp_path / f, f, **more)) for f, more in families.items()]
    path = os.pathsep.join(sys.path)
    done = subprocess.run(
        [sys.executable, __file__],
        input=json.dumps([plans, folders]),
        env=os.environ | {"PYTHONPATH": path, "TORCHDYNAMO_DISABLE": "1"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr[-3000:]


if __name__ == "__main__":
    megatron_oracle._import_megatron()
    plans, folders = json.load(sys.stdin)
    for folder in folders:
        check_blocks(folder)
    check_arguments(plans)
