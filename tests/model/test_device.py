"""Made-up NVIDIA cards: ones that PyTorch has no code for, and ones that are too small."""

from itertools import product

import pytest
import torch
from tiny_models import save_tiny_model

import snugfit
from snugfit.commands.cli import main
from snugfit.model import choose_device, read_model_info
from snugfit.ops.backends import reference
from snugfit.ops.specs import Heads, Span
from snugfit.planning.tracking import LiveBytes
from snugfit.training.memory import estimate_memory

CUDA_13 = "sm_75 sm_80 sm_86 sm_90 sm_100 sm_120 compute_120"


@pytest.fixture
def install(monkeypatch):
    def installed(card, built):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
        monkeypatch.setattr(torch.cuda, "get_arch_list", built.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: divmod(card, 10))
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: f"Card {card} ({built})")

    return installed


def test_a_card_without_code_gives_way_to_the_cpu_unless_it_is_asked_for(install, caplog):
    install(61, CUDA_13)
    assert choose_device("auto") == choose_device("auto") == torch.device("cpu")
    assert caplog.text.count("has no code for the Card 61") == 1
    with pytest.raises(snugfit.SnugfitError, match=r"capability 6\.1.*--device cpu"):
        choose_device("cuda")


def test_binaries_run_on_the_cards_of_pytorchs_own_table(install):
    table = torch.cuda.DEVICE_REQUIREMENT
    for target, card in product(table.keys() - {101}, table):  # CUDA 13 renamed 101 to 110
        install(card, f"sm_{target}")
        assert (choose_device("auto").type == "cuda") == (card in table[target]), (target, card)


@pytest.mark.parametrize(
    ("card", "built", "expected"),
    [
        (120, "sm_80 sm_90", "cpu"),
        (120, "sm_80 sm_90 compute_90", "cuda"),  # the driver compiles the PTX
        (70, CUDA_13, "cpu"),
        (121, "sm_120a compute_90a", "cpu"),
        (110, "gfx90a gfx1100", "cuda"),
    ],
)
def test_ptx_and_other_targets(install, card, built, expected):
    install(card, built)
    assert choose_device("auto").type == expected


@pytest.mark.parametrize(
    ("error", "is_of_a_gpu"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"), True),
        (RuntimeError("MPS backend out of memory (MPS allocated: 9.00 GB)"), True),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), False),
    ],
)
def test_a_full_gpu_leads_to_the_cpu(tiny_model, monkeypatch, capsys, error, is_of_a_gpu):
    def fail(*_):
        raise error

    monkeypatch.setattr("snugfit.model.loading._load_tensor", fail)
    assert main(["generate", str(tiny_model), "Hello"]) == 1
    assert ("--device cpu" in capsys.readouterr().err) == is_of_a_gpu


def test_plan_offers_the_cpu_for_this_machines_small_card(tiny_model, monkeypatch):
    monkeypatch.setattr("snugfit.planning.hardware.local_gpus", lambda: [("NVIDIA T4", 1 << 28)])
    assert "--device cpu" in snugfit.plan(tiny_model).remedies
    assert "--device cpu" not in snugfit.plan(tiny_model, gpu="t4", memory="256MiB").remedies


def test_soft_capped_attention_stays_within_its_share_of_the_estimate(tmp_path, monkeypatch):
    """On a 64th of a GPU's scale, where all the scores would take 16 times a block's memory."""
    monkeypatch.setattr(reference, "_CPU_SCORES", reference._GPU_SCORES // 64)
    monkeypatch.setattr("snugfit.ops.kernels", lambda _: "triton")
    infos = [
        read_model_info(save_tiny_model(tmp_path / str(cap), "gemma2", attn_logit_softcapping=cap))
        for cap in (None, 50.0)
    ]
    plain, capped = (
        estimate_memory(each, "qlora", "bf16", device="cuda").peak_bytes(1024, False)
        for each in infos
    )
    qkv = [torch.randn(4, 1024, 2, requires_grad=True) for _ in range(3)]
    with LiveBytes(qkv, float("inf")) as live:
        heads = Heads(4, 4, 2, 0.5, 0, 50.0)
        out = reference.attend_spans(*qkv, heads=heads, spans=[Span(1024)], cache=None)
        kept = live.now
        out.sum().backward()
    assert kept <= 2 * out.nbytes
    assert 0.5 < 64 * live.peak / (capped - plain) <= 1
