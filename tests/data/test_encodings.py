"""Text that is not UTF-8 is read as `--encoding` says, and never by a guess."""

import gzip
import json
import random

import pytest

from snugfit.data import DataColumns, load_examples, read_prompts
from snugfit.data.readers import characters
from snugfit.errors import SnugfitError

WORDS = {
    "cp1252": "Grüße",
    "cp1250": "hasło",
    "cp1251": "пароль",
    "gbk": "密码",
    "cp932": "暗証番号",
    "iso2022_jp": "カード",
    "utf-16-le": "пароль",
    "utf-16-be": "一つ",
}


def written(suffix, rows):
    if suffix == "csv":
        return "prompt,response\n" + "".join(f"{prompt},{answer}\n" for prompt, answer in rows)
    records = [json.dumps({"prompt": p, "response": a}, ensure_ascii=False) for p, a in rows]
    return "\n".join(records) if suffix == "jsonl" else f"[{','.join(records)}]"


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "json"])
@pytest.mark.parametrize("encoding", WORDS)
def test_another_encoding_is_refused_until_it_is_named(encoding, suffix, save, pairs):
    rows = [("plain", "row"), *((f"word {n}", WORDS[encoding]) for n in range(3))]
    path = save(f"a.{suffix}", written(suffix, rows).encode(encoding))
    line = 1 if encoding.startswith("utf-16") else {"csv": 3, "jsonl": 2, "json": 1}[suffix]
    for skip_bad_rows in (False, True):
        with pytest.raises(SnugfitError, match=f"a.{suffix}, line {line}: .*--encoding"):
            pairs(path, skip_bad_rows=skip_bad_rows)
    assert pairs(path, DataColumns(encoding=encoding)) == rows


@pytest.mark.parametrize("encoding", WORDS)
def test_raw_text_and_prompts_take_the_encoding(encoding, save, base):
    text = f"{WORDS[encoding]} {WORDS[encoding]}"
    path = save("a.txt.gz", gzip.compress(text.encode(encoding)))
    with pytest.raises(SnugfitError, match=r"line 1: .*--encoding"):
        load_examples(path, base)
    named = DataColumns(encoding=encoding)
    assert base.decode(load_examples(path, base, named)[0].ids) == text + "<|endoftext|>"
    assert read_prompts(path, named)[0].question == text


@pytest.mark.parametrize("seed", range(8))
def test_only_a_few_damaged_rows_can_be_skipped(seed, save, pairs, monkeypatch):
    monkeypatch.setattr(characters, "_BLOCK", 100)
    rows = [(f"größe {n}", "x") for n in range(300)]
    lines = written("csv", rows).encode().splitlines(keepends=True)
    damaged = sorted(random.Random(seed).sample(range(300), seed + 1))
    for index in damaged:
        lines[index + 1] = [b"\xe9", b"\0"][seed % 2] + lines[index + 1]
    path = save("a.csv", b"".join(lines))
    message = f"line {damaged[0] + 2}: .*--encoding"
    with pytest.raises(SnugfitError, match=message):
        pairs(path)
    if len(damaged) <= 4:  # One, and one more for each hundred lines.
        kept = [row for index, row in enumerate(rows) if index not in damaged]
        assert pairs(path, skip_bad_rows=True) == kept
    else:
        with pytest.raises(SnugfitError, match=message):
            pairs(path, skip_bad_rows=True)


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_overrules_the_named_encoding(marked, save, pairs):
    path = save("a.csv", written("csv", [("Grüße", "x")]).encode(marked))
    assert pairs(path, DataColumns(encoding="cp1252")) == [("Grüße", "x")]


def test_bytes_that_the_named_or_marked_encoding_lacks_are_placed(save, pairs):
    text = written("csv", [("a", "b"), ("c", "d")])
    with pytest.raises(SnugfitError, match=r"line 4: .*damaged character when read as CP1252"):
        pairs(save("a.csv", text.encode() + b"\x81,x"), DataColumns(encoding="cp1252"))
    with pytest.raises(SnugfitError, match=r"line 3: .*damaged character when read as UTF-16"):
        pairs(save("b.csv", text.encode("utf-16")[:-1]))


@pytest.mark.parametrize("name", ["ansi-1252", "base64", "rot13", "undefined", "a\0"])
def test_an_encoding_must_be_one_of_text(name, save, pairs):
    with pytest.raises(SnugfitError, match="--encoding must name a text encoding"):
        pairs(save("a.csv", written("csv", [("a", "b")])), DataColumns(encoding=name))


def test_control_characters_of_real_text_are_kept(save, pairs):
    rows = [("What is \x1b[31mred\x1b(B?", "a\x0cpage")] * 3
    assert pairs(save("a.csv", written("csv", rows))) == rows
