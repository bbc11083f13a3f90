import dataclasses
import itertools
import random

import pytest

from snugfit.families import read_spec
from snugfit.planning.cluster import Cluster, find_gpu
from snugfit.planning.job import PlanJob
from snugfit.planning.schedule import simulate, warm_up
from snugfit.planning.search import Planner
from snugfit.planning.space import Pins, layouts, variants
from snugfit.planning.strategy import describe


def random_job(seed):
    """Small enough to enumerate, with dense and expert layers, and memory that binds."""
    draw = random.Random(seed)
    config = {
        "model_type": "glm4_moe" if seed % 3 == 0 else "llama",
        "num_hidden_layers": draw.randint(4, 8),
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "vocab_size": draw.choice([8000, 128000]),
        "tie_word_embeddings": draw.random() < 0.5,
    }
    if seed % 3 == 0:
        config |= {"n_routed_experts": 2, "num_experts_per_tok": 1, "first_k_dense_replace": 2}
    job = PlanJob(
        read_spec(config),
        Cluster(find_gpu("a100"), draw.choice([2, 3, 4]), per_node=2),
        batch_size=draw.choice([4, 6]),
        length=draw.choice([1024, 4096]),
        base_bits=draw.choice([32, 32, 4]),
        flash_attention=draw.random() < 0.7,
    )
    roomy = Planner(job, Pins()).fastest(1)[0].peak_memory_bytes
    fixed, factor = job.overheads
    memory = int(fixed + factor * roomy * draw.uniform(0.4, 1.2))
    device = dataclasses.replace(job.cluster.device, memory=memory)
    return dataclasses.replace(job, cluster=dataclasses.replace(job.cluster, device=device))


def every_strategy(job, layout):
    planner, layers = Planner(job, Pins()), len(job.spec.layers)
    chunks = layout.pp * layout.vpp
    for variant in variants(job, layout, Pins()):
        partial = variant.recompute == "partial"
        for depth in range(1, layers // chunks + (chunks > 1)) if partial else [0]:
            pipeline = planner.pipeline(variant._replace(recompute_layers=depth))
            for cuts in itertools.combinations(range(1, layers), layout.pp - 1):
                counts = [end - start for start, end in itertools.pairwise([0, *cuts, layers])]
                if min(counts) >= layout.vpp:
                    yield describe(job, pipeline, counts)


@pytest.mark.slow
def test_the_search_equals_brute_force():
    seen = []
    for seed in range(24):
        job = random_job(seed)
        best = (
            min((each.step_seconds for each in every_strategy(job, layout) if each.fits), default=0)
            for layout in layouts(job, Pins())
        )
        expected, planner = sorted(filter(None, best)), Planner(job, Pins())
        for top in (1, 4, 1000):
            found = planner.fastest(top)
            assert [each.step_seconds for each in found] == pytest.approx(expected[:top], rel=1e-7)
            assert all(each.fits for each in found)
        assert planner.anything_fits() == bool(expected)
        seen += found
    assert {"none", "selective", "partial", "full"} == {each.recompute for each in seen}
    assert any(max(each.layers_per_stage) - min(each.layers_per_stage) > 1 for each in seen)
    for name in ("tp", "pp", "vpp", "dp", "cp", "ep", "zero", "micro_batch"):
        assert any(getattr(each, name) > 1 for each in seen), name


@pytest.mark.parametrize(("pp", "vpp", "count"), [(1, 1, 3), (4, 1, 2), (4, 1, 9), (4, 3, 8)])
def test_the_schedule_has_the_published_bubble_and_backlog(pp, vpp, count):
    """Narayanan et al. (2021), section 2.2; Korthikanti et al. (2022), section 4.2.3."""
    events = simulate([(1 / vpp, 2 / vpp)] * (pp * vpp), pp, count)
    assert max(event.end for event in events) == pytest.approx(3 * (count + (pp - 1) / vpp))
    first = [-1 if event.backward else 1 for event in events if event.stage == 0]
    backlog = pp * (1 + (pp - 1) / (pp * vpp)) if vpp > 1 else min(pp, count)
    assert max(itertools.accumulate(first)) / vpp == pytest.approx(backlog)
    assert min((warm_up(0, pp, vpp) + 1) / vpp, count) == pytest.approx(backlog)


def test_step_time_is_near_that_of_the_simulated_schedule():
    for seed in range(12):
        job = dataclasses.replace(random_job(seed), batch_size=48)
        for each in Planner(job, Pins(pp=job.cluster.devices, vpp=1)).closest(1):
            times = [(stage.forward_seconds, stage.backward_seconds) for stage in each.stages]
            end = max(event.end for event in simulate(times, each.pp, each.micro_batches))
            closing = max(s.synchronization_seconds + s.optimizer_seconds for s in each.stages)
            assert each.step_seconds == pytest.approx(end + closing, rel=0.03)


def gpt3(**pins):
    config = {"model_type": "gpt2", "n_layer": 96, "n_embd": 12288, "n_head": 96}
    spec = read_spec(config | {"vocab_size": 51200, "resid_pdrop": 0.1})
    job = PlanJob(spec, Cluster(find_gpu("a100"), 64), 64, 2048, flash_attention=False)
    pins = {"tp": 8, "pp": 8, "vpp": 1, "micro_batch": 1, "layers_per_stage": (12,) * 8} | pins
    return Planner(job, Pins(**pins)).closest(1)[0]


@pytest.mark.parametrize(
    ("split", "recompute", "factor"),
    [
        (False, "none", 10 + 24 / 8 + 5 * 96 * 2048 / 12288 / 8),
        (True, "none", 34 / 8 + 5 * 96 * 2048 / 12288 / 8),
        (False, "selective", 10 + 24 / 8),
        (True, "selective", 34 / 8),
    ],
)
def test_activations_are_those_of_korthikanti_table_2(split, recompute, factor):
    first = gpt3(sequence_parallel=split, recompute=recompute).stages[0]
    assert first.memory.activations == pytest.approx(96 * 2048 * 12288 * factor, rel=1e-6)


@pytest.mark.parametrize(("zero", "size"), [(0, 18), (1, 6 + 12 / 64), (2, 2 + 16 / 64), (3, 0.25)])
def test_zero_shards_the_bytes_of_a_parameter(zero, size):
    config = {"model_type": "gpt2", "n_layer": 4, "n_embd": 1024, "n_head": 8, "vocab_size": 999}
    job = PlanJob(read_spec(config), Cluster(find_gpu("a100"), 64), 64, 512)
    memory = Planner(job, Pins(dp=64, zero=zero)).fastest(1)[0].stages[0].memory
    held = memory.weights + memory.gradients + memory.optimizer
    assert held == pytest.approx(size * job.spec.parameters, rel=1e-4)
