"""`generate`, `eval` and `info` on every kind of MODEL."""

import dataclasses
import json
import math
import shutil

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tiny_models import load_peer, peer_logits, save_tiny_model

import snugfit
from snugfit.checkpoints.run import read_record, write_record
from snugfit.commands.evaluate import evaluate
from snugfit.commands.finetune import finetune
from snugfit.commands.generate import generate
from snugfit.commands.info import info
from snugfit.data import Tokenizer, load_examples
from snugfit.errors import SnugfitError
from snugfit.inference import comparison, scoring
from snugfit.inference.generation import Chat
from snugfit.model import Batch
from snugfit.model.opening import open_model
from snugfit.options.evaluate import EvalOptions
from snugfit.options.finetune import FinetuneOptions
from snugfit.options.generate import GenerateOptions
from snugfit.options.info import InfoOptions

ROWS = [{"prompt": "sky", "response": "blue"}, {"prompt": "a ripe tomato", "response": "red"}]


def train(base, output, **options):
    settings = {"steps": 2, "eval_fraction": 0, "samples": 0, "precision": "fp32"} | options
    finetune(FinetuneOptions(base, ROWS, output, **settings))
    return output


@pytest.fixture(scope="module")
def run(tiny_model, tmp_path_factory):
    """A QLoRA run that knows both rows by heart."""
    return train(tiny_model, tmp_path_factory.mktemp("commands") / "run", steps=80, lr=5e-3)


@pytest.mark.slow
def test_a_run_answers_in_its_format_and_stops_with_no_flags(run, tmp_path):
    pieces = []
    [output] = generate(GenerateOptions(run, " sky\n"), pieces.append).outputs
    assert (output.text, output.tokens, output.stopped) == ("blue", 4, True)
    assert "".join(pieces) == "blue" and len(pieces) > 1

    (tmp_path / "prompts.txt").write_text("a ripe tomato\nsky\n")
    outputs = generate(GenerateOptions(run, prompts=tmp_path / "prompts.txt")).outputs
    assert [(each.prompt, each.text) for each in outputs] == [tuple(r.values()) for r in ROWS[::-1]]


def test_a_run_loads_as_it_was_trained_unless_told_otherwise(run):
    model = open_model(run).load()
    assert model.precision == "fp32" and all(e.weight is None for e in model.linears().values())
    assert open_model(run).load("bf16").precision == "bf16"


def test_a_chat_remembers_its_turns_until_the_context_is_full(run, caplog):
    chat = Chat(GenerateOptions(run, max_new_tokens=6))
    assert chat.reply("sky").text == "blue"
    chat.reply("x" * 300)
    assert [turn["content"] for turn in chat.history[:3]] == ["sky", "blue", "x" * 300]
    chat.reply("y" * 300)
    assert len(chat.history) == 2 and "forgotten" in caplog.text
    with pytest.raises(SnugfitError, match="context length"):
        chat.reply("z" * 600)
    assert chat.history[0]["content"] == "y" * 300


@pytest.mark.slow
def test_eval_agrees_with_transformers_logits(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(scoring, "_TOKENS_AT_ONCE", 150)  # several uneven batches,
    monkeypatch.setattr(comparison, "_LOGITS_AT_ONCE", 260 * 7)  # each compared in pieces
    other = save_tiny_model(tmp_path, "gemma2", seed=1, head_dim=16, final_logit_softcapping=2.0)
    rows = [*ROWS, {"prompt": "count", "response": "one two three " * 9}, *ROWS]
    models = [other, tiny_model, other]
    first, second, third = evaluate(EvalOptions(models, iter(rows), precision="fp32")).models

    examples = list(load_examples(rows, Tokenizer.load(tiny_model)))
    batch = Batch.pack(examples)
    with torch.no_grad():
        p, q = (
            peer_logits(load_peer(each), examples)[batch.loss_rows].log_softmax(1)
            for each in models[:2]
        )
    assert first.loss == pytest.approx(F.nll_loss(p, batch.targets).item(), rel=1e-5)
    assert second.perplexity == pytest.approx(math.exp(F.nll_loss(q, batch.targets)), rel=1e-4)
    kl = F.kl_div(q, p, log_target=True, reduction="batchmean")
    assert second.kl == pytest.approx(kl.item(), rel=1e-4)
    assert second.top1_agreement == pytest.approx((p.argmax(1) == q.argmax(1)).float().mean())
    assert (third.kl, third.top1_agreement) == (pytest.approx(0, abs=1e-7), 1)
    assert (second.tokens, second.bits_per_weight) == (batch.trained_tokens, 32)
    assert second.bytes == 4 * load_peer(tiny_model).num_parameters()


@pytest.mark.slow
def test_eval_compares_a_run_with_its_base_and_counts_exact_answers(tiny_model, run):
    rows = [*ROWS, {"prompt": "sky", "response": "blu"}, ROWS[0]]
    result = evaluate(EvalOptions([tiny_model, run], rows, generate=True))
    base, tuned = result.models
    assert (base.accuracy, tuned.accuracy, tuned.stopped) == (0, 0.75, 1)
    assert tuned.loss < base.loss and tuned.kl > 0 and tuned.tokens == base.tokens
    assert 8 < tuned.bits_per_weight < 9
    json.dumps(dataclasses.asdict(result), allow_nan=False)


@pytest.mark.slow
def test_eval_tells_of_the_data_once(tiny_model, caplog):
    rows = iter([*ROWS, {"prompt": "sea"}])
    scores = snugfit.eval([tiny_model] * 3, rows, skip_bad_rows=True).models
    assert [each.examples for each in scores] == [2, 2, 2]
    assert caplog.text.count("Broken rows skipped: 1.") == 1


@pytest.mark.slow
def test_eval_says_what_it_left_out(tiny_model, tmp_path):
    rows = [*ROWS, {"prompt": "sea " * 40, "response": "a"}, {"prompt": "a", "response": "b" * 99}]
    [whole] = snugfit.eval(tiny_model, rows).models
    assert (whole.examples, whole.skipped, whole.truncated, whole.left_out) == (4, 0, 0, [])
    [cut] = snugfit.eval(tiny_model, rows, max_length=64, report=tmp_path / "a.html").models
    assert (cut.examples, cut.skipped, cut.truncated) == (3, 1, 1)
    assert "--max-length 64: 1. Examples whose end is cut" in (tmp_path / "a.html").read_text()


@pytest.mark.slow
def test_models_that_read_other_tokens_are_not_compared(tiny_model, tmp_path):
    template = (
        "{% for m in messages %}{{ m.role }}> {{ m.content }}{{ eos_token }}{% endfor %}"
        "{% if add_generation_prompt %}assistant> {% endif %}"
    )
    other = save_tiny_model(tmp_path, chat_template=template)
    score = evaluate(EvalOptions([tiny_model, other], ROWS)).models[1]
    assert score.kl is None and score.top1_agreement is None


def test_eval_refuses_what_it_cannot_do(tiny_model):
    with pytest.raises(SnugfitError, match="raw text"):
        evaluate(EvalOptions(tiny_model, [{"text": "just some text"}], generate=True))
    with pytest.raises(SnugfitError, match="context length"):
        evaluate(EvalOptions(tiny_model, ROWS, max_length=513))


def test_a_run_follows_a_moved_base_and_refuses_a_changed_one(tiny_model, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    train(shutil.copytree(tiny_model, here / "base"), here / "run")
    here.rename(there)
    assert open_model(there / "run").base.folder == (there / "base").resolve()
    save_tiny_model(there / "base", seed=1)
    with pytest.raises(SnugfitError, match="has changed"):
        generate(GenerateOptions(there / "run", "sky"))
    shutil.rmtree(there / "base")
    with pytest.raises(SnugfitError, match="no longer at"):
        open_model(there / "run")


def test_an_unfinished_run_is_described_but_not_used(run, tmp_path):
    write_record(tmp_path, dataclasses.replace(read_record(run), results=None))
    assert not info(InfoOptions(tmp_path)).run.finished
    with pytest.raises(SnugfitError, match="--resume"):
        generate(GenerateOptions(tmp_path, "sky"))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "method"),
    [
        ("llama", "lora"),
        ("llama", "full"),
        ("gpt2", "qlora"),
        ("gpt2", "full"),
        ("mixtral", "qlora"),
    ],
)
def test_every_command_works_on_every_kind_of_run(tmp_path, family, method):
    base = save_tiny_model(tmp_path / "base", family)
    run = train(base, tmp_path / "run", method=method, steps=5, lr=3e-3, precision="auto")
    before, after = evaluate(EvalOptions([base, run], ROWS)).models
    assert after.loss < before.loss and after.kl > 0
    [output] = generate(GenerateOptions(run, "sky", max_new_tokens=3)).outputs
    assert output.stopped or output.tokens == 3
    described = info(InfoOptions(run))
    assert (described.model.architecture, described.run.method) == (family, method)
    assert described.model.parameters == load_peer(base).num_parameters()
    assert (described.adapter is None) == (method == "full")


def test_info_needs_only_a_config(tiny_model, tmp_path):
    shutil.copy(tiny_model / "config.json", tmp_path)
    described = info(InfoOptions(tmp_path))
    assert described.model.layers == 2 and "down_proj" in described.model.targets
    assert info(InfoOptions()).model is None


@pytest.mark.slow
def test_a_run_prefers_its_columns_and_reads_data_that_has_others(tiny_model, tmp_path):
    own = [{"en": "sky", "fr": "ciel", "prompt": "other", "response": "longer text"}]
    columns = {"prompt_column": "en", "response_column": "fr"}
    run = finetune(FinetuneOptions(tiny_model, own, tmp_path / "run", steps=1, **columns)).output
    for rows, answer in ((own, "ciel"), (ROWS[:1], "blue")):
        assert evaluate(EvalOptions(run, rows)).models[0].tokens == len(answer) + 1
        [output] = generate(GenerateOptions(run, prompts=rows, max_new_tokens=1)).outputs
        assert output.prompt == "sky"
    with pytest.raises(SnugfitError, match="no column 'en'"):
        evaluate(EvalOptions(run, ROWS, **columns))


@pytest.mark.slow
def test_errors_and_changes_follow_from_each_examples_losses(tiny_model, tmp_path):
    other = save_tiny_model(tmp_path, seed=1)
    rows = [{"text": "héllo wörld " * count} for count in (1, 9, 4, 2, 6)]
    first, second = evaluate(EvalOptions([tiny_model, other], rows, precision="fp32")).models
    examples, sums = load_examples(rows, Tokenizer.load(tiny_model)), []
    with torch.no_grad():
        for peer in map(load_peer, (tiny_model, other)):
            ids = (torch.tensor(each.ids)[None].long() for each in examples)
            sums.append(np.array([peer(x, labels=x).loss.item() * (x.numel() - 1) for x in ids]))
    tokens = examples.lengths - 1

    def bootstrapped(values):
        draws = np.random.default_rng(0).integers(5, size=(20_000, 5))
        return (values[draws].sum(1) / tokens[draws].sum(1)).std()

    assert first.loss_error == pytest.approx(bootstrapped(sums[0]), rel=0.35)
    assert second.loss_change_error == pytest.approx(bootstrapped(sums[1] - sums[0]), rel=0.35)
    assert second.loss_change == pytest.approx((sums[1] - sums[0]).sum() / tokens.sum(), abs=1e-5)
    assert second.perplexity_change == pytest.approx(second.perplexity / first.perplexity - 1)
    text_bytes = sum(tokens) - len(rows)  # a token a byte, and each text ends in a stop token
    assert first.bits_per_byte == pytest.approx(sums[0].sum() / math.log(2) / text_bytes, rel=1e-4)
    assert len(second.block_errors) == 2 and min(second.block_errors) > 0.5
    assert evaluate(EvalOptions(tiny_model, rows[:1])).models[0].loss_error is None


@pytest.mark.slow
def test_the_report_keeps_names_as_text_and_replaces_nothing_unasked(tiny_model, tmp_path):
    small, page = tmp_path / "<script>small", tmp_path / "report.html"
    snugfit.quantize(tiny_model, small, override="v_proj=int6")
    snugfit.eval([tiny_model, small], ROWS, report=page)
    text = page.read_text()
    assert (
        "<script" not in text
        and "&lt;script&gt;small" in text
        and "http" not in text.replace("http-equiv", "")
    )
    assert (text.count("<svg"), text.count(">6</td>"), text.count(">4</td>")) == (3, 2, 12)
    with pytest.raises(SnugfitError, match="--overwrite"):
        snugfit.eval(small, ROWS, report=page)
    snugfit.eval(small, ROWS, report=page, overwrite=True)
    assert page.read_text().count("<svg") == 1
