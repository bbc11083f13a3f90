"""Each operator against a plain PyTorch statement of it, and undone, in memory and from disk."""

import dataclasses
import os
import random
import re
from pathlib import Path

import pytest
import torch
from convertible_models import assert_same_tensors, load_tensors, save_model, save_tensors

import snugfit
from snugfit import SnugfitError, operators
from snugfit.checkpoints.streaming import lazy
from snugfit.operators import (
    AddZeros,
    Chain,
    Columns,
    Concatenate,
    Gated,
    InterleaveQKV,
    MergeGateUp,
    MergeQKV,
    Rename,
    ResizeVocabulary,
    Rows,
    SplitExperts,
    TensorParallel,
    Tie,
    Transpose,
    UnevenColumns,
    UnevenQKV,
    UnevenRows,
    read_tensors,
    write_tensors,
)

SEEDS = range(8)


class Draws:
    """Random sizes, and tensors of random bits: NaNs with payloads, and both zeros."""

    def __init__(self, seed):
        self.size = random.Random(seed).randint
        self.generator = torch.Generator().manual_seed(seed)
        self.dtype = (torch.bfloat16, torch.float32, torch.float16)[seed % 3]

    def tensor(self, *shape):
        size = (*shape[:-1], shape[-1] * self.dtype.itemsize)
        return torch.randint(256, size, dtype=torch.uint8, generator=self.generator).view(
            self.dtype
        )


def by_group(groups, *parts):
    return torch.cat([part.unflatten(0, (groups, -1)) for part in parts], 1).flatten(0, 1)


def examples(draw):
    """Name: an operator, its input, and its output."""
    groups, size, width = draw.size(1, 4), draw.size(1, 5), draw.size(1, 6)
    heads, rest = groups * draw.size(1, 3), (width,) * draw.size(0, 1)  # a weight or a bias
    counts = {"heads": heads, "groups": groups}
    q, k, v = (draw.tensor(count * size, *rest) for count in (heads, groups, groups))
    qkv, table = {"q": q, "k": k, "v": v}, draw.tensor(size, width)
    stack, extra = draw.tensor(draw.size(1, 12), size, width), draw.size(0, 4)
    each = {f"3.e{index}": expert for index, expert in enumerate(stack)}
    return {
        "rename": (
            Rename("a.{layer}.e{expert}.*", "b{expert}.{layer}.*"),
            {"a.1.e10.weight": q, "a.12.e0.x.bias": k},
            {"b10.1.weight": q, "b0.12.x.bias": k},
        ),
        "gate and up": (  # layer 0 lacks them
            MergeGateUp("{layer}.{expert}.gate", "{layer}.{expert}.up", "{layer}.{expert}.fc1"),
            {"1.0.gate": k, "1.0.up": v, "2.5.gate": v, "2.5.up": k},
            {"1.0.fc1": torch.cat([k, v]), "2.5.fc1": torch.cat([v, k])},
        ),
        "concatenate": (
            Concatenate(["q", "k"], "qk", [len(q), len(k)]),
            {"q": q, "k": k},
            {"qk": torch.cat([q, k])},
        ),
        "qkv": (MergeQKV(*"qkv", "x", **counts), qkv, {"x": by_group(groups, q, k, v)}),
        "qkv, concatenated": (
            MergeQKV(*"qkv", "x", **counts, interleaved=False),
            qkv,
            {"x": torch.cat([q, k, v])},
        ),
        "qkv, no key": (
            MergeQKV("q", None, "v", "x", **counts),
            {"q": q, "v": v},
            {"x": by_group(groups, q, torch.zeros_like(k), v)},
        ),
        "interleave": (
            InterleaveQKV("x", **counts),
            {"x": torch.cat([q, k, v])},
            {"x": by_group(groups, q, k, v)},
        ),
        "zeros": (
            AddZeros("{layer}.bias", like="{layer}.weight"),
            {"4.weight": table},
            {"4.weight": table, "4.bias": table.new_zeros(size)},
        ),
        "zeros of a shape": (
            AddZeros("z", "x", (2, 3)),
            {"x": table},
            {"x": table, "z": table.new_zeros(2, 3)},
        ),
        "tie": (Tie("x", "head"), {"x": table}, {"x": table, "head": table}),
        "tie by pattern": (
            Tie("{layer}.x", "{layer}.y"),
            {"1.x": table},
            {"1.x": table, "1.y": table},
        ),
        "a number after any text": (  # as Transformer Engine names grouped experts
            Rename("e.{expert}.*", "grouped.*{expert}"),
            {"e.12.fc1.weight": q, "e.100.fc2.bias": k},
            {"grouped.fc1.weight12": q, "grouped.fc2.bias100": k},
        ),
        "pad": (
            ResizeVocabulary("x", size, size + extra),
            {"x": table},
            {"x": torch.cat([table, table.new_zeros(extra, width)])},
        ),
        "experts": (SplitExperts("{layer}.all", "{layer}.e{expert}"), {"3.all": stack}, each),
        "experts, transposed": (
            SplitExperts("{layer}.all", "{layer}.e{expert}", transposed=True),
            {"3.all": stack.mT},
            each,
        ),
        "transpose": (Transpose("x"), {"x": table}, {"x": table.T}),
        "chain": (
            Chain(Transpose("x"), Rename("x", "y"), ResizeVocabulary("y", width, width + 1)),
            {"x": table},
            {"y": torch.cat([table.T, table.new_zeros(1, size)])},
        ),
    }


@pytest.fixture(params=["in memory", "on disk"])
def place(request, tmp_path, monkeypatch):
    """Functions that put a dict of tensors there, and fetch one back."""
    if request.param == "in memory":
        return dict, dict
    monkeypatch.setattr(lazy, "BLOCK_BYTES", 24)  # so that blocks cut through pieces

    def put(tensors):
        save_tensors(tmp_path, tensors)
        return read_tensors(tmp_path)

    return put, lambda tensors: {
        name: torch.cat([block.read().flatten() for block in each.blocks()]).view(each.shape)
        for name, each in tensors.items()
    }


@pytest.mark.parametrize("name", examples(Draws(0)))
def test_an_operator_does_what_it_says_and_is_undone_exactly(name, place):
    put, fetch = place
    for seed in SEEDS:
        operator, before, after = examples(draw := Draws(seed))[name]
        other = {"unrelated": draw.tensor(3)}
        given = put(before | other)
        applied = operator.apply(given)
        assert_same_tensors(fetch(applied), after | other)
        assert_same_tensors(fetch(operator.revert(applied)), before | other)
        assert_same_tensors(fetch(given), before | other)


@pytest.mark.parametrize("name", examples(Draws(0)))
def test_an_operator_keeps_no_state(name):
    operator, before, after = examples(Draws(1))[name]
    for _ in range(2):  # before any `apply`, and again
        assert_same_tensors(operator.revert(after), before)
    assert_same_tensors(operator.apply(before), after)
    assert hash(operator) == hash(examples(Draws(1))[name][0])
    with pytest.raises(dataclasses.FrozenInstanceError):
        setattr(operator, dataclasses.fields(operator)[0].name, None)


def split_examples(draw):
    """Name: a split, a tensor, and its parts."""
    ranks, size, width = draw.size(1, 4), draw.size(1, 3), draw.size(1, 5)
    heads = ranks + draw.size(0, 5)
    even, gate = draw.tensor(ranks * size, width), draw.tensor(ranks * size, width)
    qkv = draw.tensor(3, heads, size, width)
    dealt = [each.flatten(1, 2) for each in qkv.tensor_split(ranks, 1)]
    pairs = zip(gate.chunk(ranks), even.chunk(ranks), strict=True)
    return {
        "rows": (Rows(), even, even.chunk(ranks)),
        "columns": (Columns(), even.T, even.T.chunk(ranks, 1)),
        "gated": (Gated(), torch.cat([gate, even]), [torch.cat(pair) for pair in pairs]),
        "uneven rows": (UnevenRows(), qkv[0, :, 0], qkv[0, :, 0].tensor_split(ranks)),
        "uneven qkv": (UnevenQKV(heads), qkv.flatten(0, 2), [x.flatten(0, 1) for x in dealt]),
        "uneven columns": (UnevenColumns(heads), qkv[0].flatten(0, 1).T, [x[0].T for x in dealt]),
    }


@pytest.mark.parametrize("name", split_examples(Draws(0)))
def test_merging_undoes_splitting(name, place):
    put, fetch = place
    for seed in SEEDS:
        split, whole, parts = split_examples(draw := Draws(seed))[name]
        norm, parallel = {"norm": draw.tensor(3)}, TensorParallel(len(parts), {"{layer}.*": split})
        shards = parallel.apply(put({"7.weight": whole} | norm))
        for shard, part in zip(shards, parts, strict=True):
            assert_same_tensors(fetch(shard), {"7.weight": part} | norm)
        assert_same_tensors(fetch(parallel.revert(shards)), {"7.weight": whole} | norm)


def test_drawn_rows_follow_the_table_and_the_seed(place):
    put, fetch = place
    mean, spread = torch.tensor([5.0, -2.0]), torch.tensor([0.1, 3.0])
    table = {"x": mean + spread * torch.randn(500, 2, generator=torch.Generator().manual_seed(0))}
    grow, given = ResizeVocabulary("x", 500, 1500, fill="normal", seed=1), put(table)
    drawn = fetch(grow.apply(given))["x"][500:]
    assert (((drawn.mean(0) - mean) / spread).abs() < 0.2).all()
    torch.testing.assert_close(drawn.std(0), spread, rtol=0.15, atol=0)
    assert torch.equal(drawn, grow.apply(table)["x"][500:])
    assert not torch.equal(drawn, dataclasses.replace(grow, seed=2).apply(table)["x"][500:])
    assert_same_tensors(fetch(grow.revert(grow.apply(given))), table)


X, HALF = torch.ones(6, 5), torch.ones(6, 5).half()
HEADS = {"heads": 2, "groups": 2}


@pytest.mark.parametrize(
    ("action", "message"),
    [
        (lambda: TensorParallel(4, {"x": Rows()}).apply({"x": X}), "'x': 6 cannot be divided"),
        (lambda: Columns().split(X, 2), "5 cannot be divided"),
        (lambda: Gated().split(X, 2), "3 cannot be divided"),
        (lambda: Columns().split(X[0], 1), "too few dimensions"),
        (lambda: UnevenQKV(2).split(X, 3), "too few for 3 ranks"),
        (lambda: Rows().merge([X, X[:4]]), "should be 5"),
        (lambda: TensorParallel(2, {}).revert([{"x": X}, {"x": -X}]), "different values"),
        (lambda: TensorParallel(2, {}).revert([{"x": X}, {}]), "Rank 1 lacks 'x'"),
        (lambda: MergeGateUp("g", "u", "x").apply({"u": X}), "'g' is missing"),
        (lambda: MergeGateUp("g", "u", "x").apply({"g": X, "u": X[:4]}), "rows should number"),
        (lambda: MergeGateUp("g", "u", "x").apply({"g": X, "u": HALF}), "both torch.float16"),
        (lambda: MergeGateUp("g", "u", "x").apply({"g": X, "u": X, "x": X}), "both be named 'x'"),
        (lambda: MergeQKV("q", None, "v", "x", **HEADS).revert({"x": X}), "no longer zero"),
        (lambda: MergeQKV(*"qkv", "x", heads=3, groups=2), "cannot form"),
        (lambda: AddZeros("b", "w").revert({"w": X, "b": X}), "'b' is no longer zero"),
        (lambda: Tie("x", "y").revert({"x": X, "y": -X}), "cannot be tied"),
        (lambda: Rename("a.*", "b.*").apply({"a.x": X, "b.y": X}), "'b.y' already has"),
        (lambda: MergeGateUp("g*", "u*", "x*").apply({"g1": X, "u1": X, "x2": X}), "'x2' already"),
        (lambda: MergeQKV("q*", "k*", "v*", "x*", **HEADS).apply({"x2": X}), "'x2' already"),
        (lambda: Rename("{expert}.*", "x*{expert}").apply({"2.fc1": X}), "in two ways"),
        (lambda: Rename("a.{layer}", "b"), "need the same gaps"),
        (lambda: ResizeVocabulary("x", 6, 4), "can only grow"),
        (lambda: ResizeVocabulary("x", 4, 8).apply({"x": X}), "should number 4"),
        (lambda: SplitExperts("x", "{expert}").revert({"0": X, "2": X}), "expert 1 is missing"),
    ],
)
def test_what_could_not_be_undone_is_refused(action, message):
    with pytest.raises(SnugfitError, match=message):
        action()


def test_splits_are_immutable():
    for split, *_ in split_examples(Draws(0)).values():
        with pytest.raises(dataclasses.FrozenInstanceError):
            split.dim = 1


@pytest.mark.parametrize(
    "step",
    [
        lambda x: x.transpose(-1, -2),
        lambda x: x.narrow(-1, 1, 2),
        lambda x: x.select(-1, 2),
        lambda x: x.unsqueeze(-1),
    ],
)
def test_a_tensor_on_disk_counts_dimensions_from_the_end_too(step, tmp_path):
    write_tensors(tmp_path / "x.pt", {"x": (values := torch.rand(2, 3, 4))})
    assert torch.equal(step(read_tensors(tmp_path / "x.pt")["x"]).read(), step(values))


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
def test_a_tensor_on_disk_is_never_read_from_another_file(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tensors(name, {"x": X})
    os.utime(name, (1, 1))  # a clock can tick more slowly than this test runs
    tensors = read_tensors(name)
    monkeypatch.chdir(tmp_path.parent)
    assert torch.equal(tensors["x"].read(), X)
    write_tensors(tmp_path / name, {"x": -X}, overwrite=True)
    with pytest.raises(SnugfitError, match="changed while"):
        tensors["x"].read()


@pytest.mark.parametrize("name", ["x.pt", "x.safetensors"])
@pytest.mark.parametrize("value", [object(), [X], X.to(torch.complex64)])
def test_what_a_file_cannot_hold_is_refused(name, value, tmp_path):
    with pytest.raises(SnugfitError):
        write_tensors(tmp_path / name, {"x": value})
    assert not list(tmp_path.iterdir())


def test_every_public_operator_has_an_example():
    tried = {
        type(each[0]) for table in (examples, split_examples) for each in table(Draws(0)).values()
    }
    public = {getattr(operators, name) for name in operators.__all__ if name[0].isupper()}
    assert public - tried == {operators.Operator, operators.Split, TensorParallel}


def test_the_family_in_the_manual_converts_as_its_llama_twin(tmp_path, monkeypatch):
    """Phi-3 is Llama with fused projections."""
    shape = {"num_attention_heads": 32, "num_key_value_heads": 32, "head_dim": 2}
    llama = save_model(tmp_path / "llama", vocab_size=256, **shape)
    tensors = load_tensors(llama)
    fused = {
        "self_attn.qkv": "self_attn.q self_attn.k self_attn.v",
        "mlp.gate_up": "mlp.gate mlp.up",
    }
    for layer in range(4):
        name = f"model.layers.{layer}.{{}}_proj.weight".format
        for whole, parts in fused.items():
            tensors[name(whole)] = torch.cat([tensors.pop(name(part)) for part in parts.split()])
    monkeypatch.chdir(tmp_path)
    Path("Phi-3-mini-4k-instruct").mkdir()
    write_tensors("Phi-3-mini-4k-instruct/model.safetensors", tensors)
    manual = (Path(__file__).parents[2] / "docs/convert.md").read_text()
    exec(re.search(r"```python\n(from snugfit.operators.*?)```", manual, re.S)[1], {})
    assert snugfit.diff(llama, "phi3").identical
