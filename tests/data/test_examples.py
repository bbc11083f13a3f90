"""Lengths, windows, the held-out draw and the cache."""

import copy
import os
import random
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer

from snugfit.data import Example, Examples, encoding, hold_out, load_examples, overlap
from snugfit.errors import SnugfitError

SHORT = {"prompt": "my card", "response": "lost"}
LONG_PROMPT = {"prompt": "word " * 50, "response": "lost"}
LONG_ANSWER = {"prompt": "my card", "response": "word " * 5000}


def test_long_examples_are_counted_and_never_left_without_an_answer(base, caplog):
    examples = load_examples([SHORT, LONG_PROMPT, LONG_ANSWER], base, max_length=20)
    assert (len(examples), examples.skipped, examples.truncated) == (2, 1, 1)
    assert examples.lengths.tolist() == [13, 20] and examples.trained_lengths.tolist() == [2, 9]
    assert examples[1].ids[-1] not in base.stop_ids  # A cut answer must not teach stopping.
    assert "no room for the answer within --max-length 20: 1" in caplog.text
    assert "cut off at --max-length 20: 1" in caplog.text
    with pytest.raises(SnugfitError, match="length of 20 tokens; raise --max-length"):
        load_examples([LONG_PROMPT] * 2, base, max_length=20)


def test_conversations_are_whole_up_to_the_context_and_raw_text_is_in_windows(base, save):
    examples = load_examples([[SHORT, LONG_ANSWER], [{"text": "word " * 1500}]], base)
    assert examples.lengths.tolist() == [13, 5012, 1024, 478]
    assert (examples.skipped, examples.truncated) == (0, 0)

    tokenizer, path = copy.copy(base), save("a.jsonl", [SHORT, LONG_PROMPT, LONG_ANSWER])
    tokenizer.context_length = 5012
    assert len(load_examples(path, tokenizer)) == 3
    tokenizer.context_length = 20
    with pytest.raises(SnugfitError, match=r"2 of 3 .* of 20 tokens.*line 2.*--max-length 20"):
        load_examples(path, tokenizer)
    kept = load_examples(path, tokenizer, skip_bad_rows=True)
    assert (kept.lengths.tolist(), kept.skipped, kept.truncated) == ([13], 2, 0)
    assert load_examples([{"text": "word " * 30}], tokenizer).lengths.tolist() == [20, 12]


def test_a_conversation_cut_in_a_prompt_ends_on_its_last_answer(base):
    record = {"history": [["my card", "lost"]], **LONG_PROMPT}
    examples = load_examples([record], base, max_length=20)
    assert examples.truncated == 1
    assert examples.fingerprint == load_examples([SHORT], base).fingerprint


@pytest.mark.parametrize("max_length", [2, 7, 64, 10_000])
def test_raw_text_is_cut_into_windows_with_nothing_dropped(
    max_length, base, base_folder, save, monkeypatch
):
    monkeypatch.setattr(encoding, "_CHUNK_CHARACTERS", 100)
    monkeypatch.setattr(encoding, "_BATCH_CHARACTERS", 300)
    words = ["The", "café's", " 2024", "\n\n", "  ", "字。", "=", "cat", "sat", "down"]
    text = " ".join(random.Random(max_length).choices(words, k=600))
    ids = [*Tokenizer.from_file(str(base_folder / "tokenizer.json")).encode(text).ids, 0]
    expected = [ids[i : i + max_length] for i in range(0, len(ids), max_length)]
    if len(expected[-1]) == 1:
        expected[-1] = ids[-2:]
    path = save("a.md", text.replace("\n", "\r\n"))
    examples = load_examples(path, base, max_length=max_length)
    assert [example.ids.tolist() for example in examples] == expected
    assert examples.trained_tokens == examples.tokens - len(examples)
    assert (
        load_examples(path, base, max_length=max_length, limit=3).fingerprint
        == examples[:3].fingerprint
    )


def test_a_lone_last_token_is_still_a_target(base):
    examples = load_examples([{"text": "one two three"}], base, max_length=3)
    assert [base.decode(e.ids) for e in examples] == ["one two three", " three<|endoftext|>"]


def test_the_fingerprint_follows_ids_and_masks():
    def fingerprint(ids, trained):
        return Examples.of([Example(np.array(ids, np.int32), np.array(trained, bool))]).fingerprint

    same = fingerprint([5, 0, 7], [0, 1, 1])
    assert same == fingerprint([5, 0, 7], [0, 1, 1])
    assert len({same, fingerprint([5, 0, 7], [0, 0, 1]), fingerprint([5, 1, 7], [0, 1, 1])}) == 3


def test_held_out_is_a_seeded_random_draw_from_a_sorted_file_and_shares_no_prompt(base):
    rows = [
        {"text": f"ticket {i // 2}", "label": f"label {i // 100}{'.' * (i % 2)}"}
        for i in range(1000)
    ]
    examples = load_examples(rows, base)
    train, held = hold_out(examples, 0.2, seed=1)
    assert (len(train), len(held)) == (800, 200)
    seen, unseen = ([base.prompt_and_answer(e) for e in part] for part in (train, held))
    assert not {tuple(ids) for ids, _ in seen} & {tuple(ids) for ids, _ in unseen}
    assert len({answer.rstrip(".") for _, answer in unseen}) == 10
    assert (overlap(train, held), overlap(examples, held)) == (0, 200)
    assert hold_out(examples, 0.2, 1)[1].fingerprint == held.fingerprint
    assert hold_out(examples, 0.2, 2)[1].fingerprint != held.fingerprint


@pytest.mark.parametrize("seed", range(3))
def test_prompts_that_differ_in_case_or_spacing_stay_on_one_side(seed, base):
    forms = ("Where is parcel {}?", "where is parcel {}", "WHERE  IS PARCEL {} ?")
    rows = [{"prompt": form.format(n), "response": str(n)} for form in forms for n in range(40)]
    examples = load_examples(rows, base)
    train, held = hold_out(examples, 0.25, seed)
    seen, unseen = ({base.prompt_and_answer(e)[1] for e in part} for part in (train, held))
    assert (len(seen), len(unseen), len(held)) == (30, 10, 30)
    assert overlap(examples[:40], examples[40:]) == 80
    folded, exact = (hold_out(examples[:40], 0.25, seed, exact=each)[1] for each in (False, True))
    assert folded.fingerprint == exact.fingerprint


def test_holding_out_always_leaves_something_to_train_on(base, caplog):
    def sizes(rows, fraction):
        return tuple(map(len, hold_out(load_examples(rows, base), fraction, 0)))

    assert sizes([SHORT, LONG_PROMPT], 0) == (2, 0)
    assert sizes([SHORT, LONG_PROMPT], 0.01) == sizes([SHORT, LONG_PROMPT], 0.99) == (1, 1)
    assert sizes([SHORT] * 9 + [LONG_PROMPT], 0.2) == (9, 1)
    assert sizes([SHORT] * 3, 0.5) == (3, 0) and "only one prompt" in caplog.text
    assert load_examples([SHORT] * 3, base).duplicates == 2


def cached_files():
    return [path for path in Path(os.environ["SNUGFIT_CACHE"]).rglob("*") if path.is_file()]


def test_a_second_load_reuses_the_tokens_and_repeats_the_warnings(base, save, monkeypatch, caplog):
    path = save("a.jsonl", [SHORT, LONG_ANSWER])
    first = load_examples(path, base, max_length=1024)
    monkeypatch.delattr(encoding.Encoder, "flush")
    second = load_examples(path, base, max_length=1024)
    assert (second.fingerprint, second.summary) == (first.fingerprint, first.summary)
    assert second[1].ids.tolist() == first[1].ids.tolist()
    assert caplog.text.count("cut off") == 2


def test_the_cache_is_never_stale(base, instruct, save):
    path = save("a.jsonl", [SHORT])
    found = [
        load_examples(path, base),
        load_examples(path, instruct),
        load_examples(path, base, max_length=12),
    ]
    before = path.stat()
    save("a.jsonl", [{**SHORT, "response": "gone"}])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    found.append(load_examples(path, base))
    assert len({examples.fingerprint for examples in found}) == 4


@pytest.mark.parametrize("kept", [slice(0), slice(40), slice(4, None)])
def test_a_damaged_cache_is_made_again(kept, base, save):
    path = save("a.jsonl", [SHORT])
    expected = load_examples(path, base).fingerprint
    [file] = cached_files()
    content = file.read_bytes()
    file.write_bytes(content[kept])
    assert load_examples(path, base).fingerprint == expected
    assert file.read_bytes() == content


def test_a_failed_load_leaves_nothing_and_old_files_go(base, save):
    load_examples(save("a.jsonl", [SHORT]), base)
    os.utime(cached_files()[0], (0, 0))
    with pytest.raises(SnugfitError):
        load_examples(save("b.jsonl", [SHORT, {"prompt": "a"}]), base)
    assert cached_files() == []


def test_an_unwritable_cache_costs_only_the_reuse(base, save, monkeypatch, caplog):
    monkeypatch.setenv("SNUGFIT_CACHE", str(save("file", "")))
    assert len(load_examples(save("a.jsonl", [SHORT]), base)) == 1
    assert "SNUGFIT_CACHE" in caplog.text


@pytest.mark.slow
def test_reading_text_imports_nothing_heavy():
    code = "import sys, snugfit.data; print(*{'torch', 'pyarrow', 'openpyxl'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == ""
