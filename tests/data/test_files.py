"""Files as people save them."""

import codecs
import csv
import datetime
import gzip
import io
import json
import random
import sys
import unicodedata

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from snugfit.data import DataColumns, load_examples, read_prompts
from snugfit.data.readers import json_files
from snugfit.data.readers.records import MAX_RECORD_CHARACTERS
from snugfit.errors import SnugfitError

ROWS = [
    ("Où est ma carte, s'il vous plaît?", "card_arrival"),
    ('It said "declined"; why?\nI had 20 €.', "declined"),
    ("my card", "lost"),
]
RECORDS = [{"text": text, "category": category} for text, category in ROWS]


def table(rows=ROWS, header=("text", "category"), **dialect):
    out = io.StringIO()
    csv.writer(out, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return out.getvalue()


def workbook(*sheets):
    book = openpyxl.Workbook()
    book.remove(book.active)
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
    return book


def parquet(records):
    out = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(records), out)
    return out.getvalue()


CLEAN = table()
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)
CONVERSATIONS = [
    [{"role": "user", "content": text}, {"role": "assistant", "content": category}]
    for text, category in ROWS
]
SAVED = {
    "clean.csv": CLEAN,
    "excel-unicode-text.txt": table(delimiter="\t").encode("utf-16"),
    "by-column.json": json.dumps({key: [row[key] for row in RECORDS] for key in RECORDS[0]}),
    "pandas-default.json": json.dumps(
        {key: {str(n): row[key] for n, row in enumerate(RECORDS)} for key in RECORDS[0]}
    ),
    "bare-conversations.jsonl": "".join(json.dumps(turns) + "\n" for turns in CONVERSATIONS),
    "bare-conversations.json": json.dumps(CONVERSATIONS, indent=1),
    "joined-arrays.json": json.dumps(RECORDS[:2]) + "\n" + json.dumps(RECORDS[2:]),
    "bom.csv": codecs.BOM_UTF8 + CLEAN.encode(),
    "utf16.csv": CLEAN.encode("utf-16"),
    "utf16-big-endian.csv": codecs.BOM_UTF16_BE + CLEAN.encode("utf-16-be"),
    "utf32.csv": CLEAN.encode("utf-32"),
    "crlf.csv": CLEAN.replace("\n", "\r\n"),
    "cr.csv": CLEAN.replace("\n", "\r"),
    "decomposed.csv": unicodedata.normalize("NFD", CLEAN),
    "semicolons.csv": table(delimiter=";"),
    "declared.csv": "sep=|\n" + table(delimiter="|"),
    "tabs.tsv": table(delimiter="\t"),
    "all-quoted.CSV": table(quoting=csv.QUOTE_ALL),
    "padded.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "header-case.csv": table(header=(" TEXT ", "Category ")),
    "title.csv": "Support tickets, March\n\n" + CLEAN,
    "details.csv": "Exported,2024-03-01\nRows,3\n" + CLEAN,
    "empty-rows.csv": table([(), ROWS[0], ("", " "), *ROWS[1:], ("", "")]),
    "reversed.csv": table([row[::-1] for row in ROWS], ("category", "text")),
    "index-column.csv": table([(i, *row) for i, row in enumerate(ROWS)], ("", "text", "category")),
    "joined.csv": table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "no-header.csv": table(ROWS[1:], ROWS[0]),
    "no-header-title.tsv": "# Exported\n" + table(ROWS[1:], ROWS[0], delimiter="\t"),
    "zipped.csv.gz": gzip.compress(CLEAN.encode("utf-16")),
    "lines.jsonl": LINES,
    "lines.json": LINES,
    "fenced.jsonl": "```json\n" + LINES + "```\n",
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "array.jsonl": json.dumps(RECORDS),
    "objects.jsonl": "\n".join(json.dumps(record, indent=1) for record in RECORDS),
    "wrapped.json": json.dumps({"version": 1, "data": RECORDS}),
    "described.json": json.dumps({"version": 1, "name": "x", "message": "ok", "data": RECORDS}),
    "any-key.json": json.dumps({"count": 3, "tickets": RECORDS}, indent=1),
    "wrapped-twice.json": json.dumps({"status": 200, "data": {"total": 3, "items": RECORDS}}),
    "pages.jsonl": [{"page": 1, "of": 2, "results": page} for page in (RECORDS[:2], RECORDS[2:])],
    "pandas-split.json": json.dumps({"columns": [*RECORDS[0]], "index": [0, 1, 2], "data": ROWS}),
    "pandas-index.json": json.dumps(dict(enumerate(RECORDS))),
    "pandas-table.json": json.dumps({"schema": {"fields": [{"name": "text"}]}, "data": RECORDS}),
    "by-id.json": json.dumps(dict(zip("abc", RECORDS, strict=True))),
    "a-record-a-line.json": '{"data": [' + ",\n".join(map(json.dumps, RECORDS)) + "]}",
    "lines.txt": LINES,
    "array.txt": json.dumps(RECORDS, indent=2),
    "conversations.txt": CONVERSATIONS,
    "commas.txt": "\n" + CLEAN,
    "table.parquet": parquet(RECORDS),
}


@pytest.mark.parametrize("name", SAVED)
def test_every_way_of_saving_gives_the_same_tokens(name, save, pairs, base):
    path = save(name, SAVED[name])
    assert pairs(path) == ROWS
    assert load_examples(path, base).fingerprint == load_examples(RECORDS, base).fingerprint


def test_a_workbook_is_read_from_the_sheet_with_the_table(tmp_path, pairs, caplog):
    data = [["Tickets"], [], [None, "Text", "Category"], *([None, *row] for row in ROWS)]
    workbook([["Notes"], ["Ask before sharing."]], data).save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == ROWS
    assert "read the sheet 'Sheet1', and not 'Sheet'" in caplog.text


def test_one_of_several_sheets_with_tables_is_not_guessed(tmp_path, pairs):
    header = ["text", "category"]
    workbook([header], [header, *ROWS[:1]], [header, *ROWS[1:]]).save(tmp_path / "a.xlsx")
    with pytest.raises(SnugfitError, match=r"a\.xlsx has .* the sheets 'Sheet1', 'Sheet2'; hide"):
        pairs(tmp_path / "a.xlsx")


def test_hidden_rows_and_sheets_are_left_out_and_counted(tmp_path, pairs, caplog):
    header = ["text", "category"]
    book = workbook([header, ["old", "x"]], [header, ROWS[0], ["a", "x"], ["b", 2], *ROWS[1:]])
    book.worksheets[0].sheet_state, book.active = "hidden", 1
    for number in (3, 4, 9):  # The last is empty.
        book.worksheets[1].row_dimensions[number].hidden = True
    book.save(tmp_path / "a.xlsx")
    assert pairs(tmp_path / "a.xlsx") == ROWS
    assert "hidden rows left out: 2, from row 3" in caplog.text


def test_sheet_cells_are_read_as_shown(tmp_path, pairs):
    values = [7, 1.1, 0.25, 12, 0.1 + 0.2, datetime.datetime(2024, 3, 1), "007"]
    book = workbook([["prompt", "answer"], *(["q", value] for value in values)])
    for cell, style in {"B2": "000", "B3": "0.00", "B4": "0%"}.items():
        book.worksheets[0][cell].number_format = style
    book.save(tmp_path / "a.xlsx")
    answers = [answer for _, answer in pairs(tmp_path / "a.xlsx")]
    assert answers == ["007", "1.10", "25%", "12", "0.3", "2024-03-01", "007"]


def test_no_header_keeps_the_first_row_and_cells_stay_text(save, pairs):
    rows = [("agent", "007"), ("country", "NA"), ("nothing", "None"), ("version", "1.10")]
    path = save("a.csv", table(rows[1:], rows[0]))
    assert pairs(path) == rows
    assert pairs(path, DataColumns("2", "1")) == [row[::-1] for row in rows]
    assert pairs(save("a.jsonl", '{"prompt": 7, "answer": 1.10}')) == [("7", "1.10")]


def test_a_first_row_that_may_be_either_is_not_guessed(save, pairs):
    path = save("a.csv", "Frage,Antwort\nHund,dog\n")
    with pytest.raises(SnugfitError, match=r"'Frage', 'Antwort'.*--prompt-column.*--no-header"):
        pairs(path)
    assert pairs(path, DataColumns("frage", "antwort")) == [("Hund", "dog")]
    assert pairs(path, DataColumns("1", "2", header=True)) == [("Hund", "dog")]
    assert pairs(path, DataColumns(header=False)) == [("Frage", "Antwort"), ("Hund", "dog")]


def test_a_label_that_is_a_familiar_name_is_not_a_header(save, pairs):
    rows = [("Is it far?", "question"), ("Go home", "order"), ("Why", "question")]
    assert pairs(save("a.csv", table(rows[1:], rows[0]))) == rows


def test_a_tsv_that_quotes_nothing(save, pairs):
    path = save("a.tsv", 'prompt\tanswer\n"Hi" she said\t1\n"unclosed\t2\nlast\t3\n')
    assert pairs(path) == [('"Hi" she said', "1"), ('"unclosed', "2"), ("last", "3")]


@pytest.mark.parametrize("last", ['It is 12"\tsize', 'How long?\t12"'])
@pytest.mark.parametrize("first", ['"Pending\tstate', 'Say\t"Pending'])
def test_two_stray_quotes_do_not_join_the_rows_of_a_tsv(first, last, save, pairs):
    path = save("a.tsv", f"prompt\tanswer\na\tb\n{first}\nc\td\n\n{last}\n")
    with pytest.raises(SnugfitError, match="line 3: its quote closes on line 6"):
        pairs(path)
    assert pairs(path, skip_bad_rows=True) == [("a", "b"), ("c", "d"), tuple(last.split("\t"))]


def test_a_tsv_may_quote_lines_that_are_indented_with_tabs(save, pairs):
    rows = [("Write f", "def f():\n\tx = 1\n\treturn x"), ("a\tb\nc\td", "e")]
    assert pairs(save("a.tsv", table(rows, delimiter="\t"))) == rows


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "a"} is what the server takes.\nIt answers at once.',
        "Input, output, and all that lies between them\nare the subject of this book.",
        "[1] A note.\n[2] Another.",
    ],
)
def test_prose_that_starts_like_records_stays_raw_text(text, save, base):
    (example,) = load_examples(save("a.txt", text), base)
    assert base.decode(example.ids) == text + "<|endoftext|>"


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("key", ["items", "sources"])
def test_a_record_that_holds_a_list_of_objects_is_no_wrapper(count, key, save, pairs):
    extra = {key: [{"id": 1, "text": "x"}]}
    turns = [{"role": "user", "text": "a"}, {"role": "assistant", "text": "b"}]
    for record in ({"prompt": "a", "response": "b"}, {"messages": turns}):
        assert pairs(save("a.jsonl", [record | extra] * count)) == [("a", "b")] * count


def test_a_wrapper_names_the_records_that_are_not_read(save, pairs, caplog):
    path = save("a.json", json.dumps({"test": RECORDS[:1], "train": RECORDS, "seed": 0}))
    assert pairs(path) == ROWS
    assert "read the records under 'train', and not 'test'." in caplog.text


@pytest.mark.slow
@pytest.mark.parametrize("indent", [None, 1])
def test_a_table_in_one_object_may_be_larger_than_a_record(indent, save, monkeypatch):
    texts = [f"{n} " + "x" * (MAX_RECORD_CHARACTERS // 16) for n in range(17)]
    content = json.dumps({"data": [{"text": text} for text in texts], "n": 17}, indent=indent)
    path = save("a.json", content)
    assert [prompt.question for prompt in read_prompts(path)] == texts
    with pytest.raises(SnugfitError, match=r"line \d+: not valid JSON"):
        read_prompts(save("cut.json", content[:-30]))
    monkeypatch.setattr(json_files, "MAX_TABLE_CHARACTERS", len(content) - 1)
    with pytest.raises(SnugfitError, match="for a table; save it as JSON Lines"):
        read_prompts(path)


@pytest.mark.slow
def test_a_record_in_a_table_keeps_its_limit(save):
    path = save("a.json", json.dumps({"data": [{}, {"text": "x" * MAX_RECORD_CHARACTERS}]}))
    with pytest.raises(SnugfitError, match="record 2: the record is over the limit"):
        read_prompts(path)


def test_a_long_cell(save):
    text = "word " * 100_000 + "end"
    assert read_prompts(save("a.csv", table([(text, "x")])))[0].question == text


@pytest.mark.parametrize("seed", range(6))
def test_random_cells_survive(seed, save, pairs, monkeypatch):
    monkeypatch.setattr(json_files, "_BLOCK", 50)  # Records straddle the scanner's buffer.
    draw = random.Random(seed)
    signs = [*"ab,;|\t\n\"'\\{}[]é字🙂 ", "//", "```"]
    rows = [
        tuple("x" + "".join(draw.choices(signs, k=draw.randrange(30))) + "y" for _ in "ab")
        for _ in range(60)
    ]
    assert pairs(save("a.csv", table(rows, delimiter=",;\t"[seed % 3]))) == rows
    records = [{"prompt": prompt, "response": response} for prompt, response in rows]
    assert pairs(save("a.json", json.dumps(records, indent=seed % 2 or None))) == rows


GOOD = '{"prompt": "a", "response": "b"}\n'
BROKEN = {
    "cells.csv": ('prompt,response\n"a\n",b\nc,d,e\na,b\n', "line 4: it has 3 cells, not 2"),
    "quote.csv": ('prompt,response\na,b\n"c,d\na,b\n', "line 3: a quote is unclosed"),
    "empty.csv": ("prompt,response\na,b\nc, \na,b\n", "line 3: 'response' is empty"),
    "byte.csv": (b"\xef\xbb\xbfprompt,response\na,b\nc,\xff\na,b\n", "line 3: .*damaged character"),
    "syntax.jsonl": (GOOD + '\n{"prompt": \n' + GOOD, "line 3: it is not valid JSON"),
    "first.jsonl": ('{"prompt": "a\n' + GOOD * 2, "line 1: it is not valid JSON"),
    "title.jsonl": ("My data\n" + GOOD * 2, "line 1: it is not valid JSON"),
    "missing.jsonl": ('{"prompt": "a"}\n' + GOOD * 2, "line 1: 'response' is missing"),
    "split.json": (
        '{"columns": ["prompt", "response"], "data": [["a", "b"], ["c"], ["a", "b"]]}',
        "record 2: it is not a list of 2 cells",
    ),
    "wrapped.json": (f'{{"data": [{GOOD},{GOOD},{{"prompt": "a"}}]}}', "record 3: 'response' is"),
    "broken.txt": ('{"prompt": "a\n' + GOOD * 2, "line 1: it is not valid JSON"),
    "list.jsonl": (GOOD + "[1]\n" + GOOD, "line 2: it is not an object"),
    "half.jsonl": (GOOD * 2 + GOOD.replace("b", "\\ud83d"), "line 3: .*damaged character"),
    "deep.jsonl": (GOOD * 2 + '{"a":' * 65 + "1" + "}" * 65, "line 3: .*limit of 64"),
    "deeper.jsonl": (GOOD * 2 + "[" * 100_000, "line 3: .*limit of 64"),
    "array.json": (f"[\n{GOOD},{GOOD},null]", "line 4: it is not an object"),
}


@pytest.mark.parametrize("name", BROKEN)
def test_a_broken_row_is_placed_and_skipped_only_on_request(name, save, base, pairs, caplog):
    content, message = BROKEN[name]
    path = save(name, content)
    with pytest.raises(SnugfitError, match=f"{name}, {message}.*--skip-bad-rows"):
        pairs(path)
    assert pairs(path, skip_bad_rows=True) == [("a", "b")] * 2
    assert load_examples(path, base, skip_bad_rows=True).skipped == 1
    assert "Broken rows skipped: 1" in caplog.text


UNREADABLE = {
    "empty.csv": ("", "holds no examples"),
    "header.csv": ("prompt,response\n", "holds no examples"),
    "blank.txt": (" \n", "holds no examples"),
    "broken.jsonl": ("{oops}\n" * 5, r"is broken, as at \S*broken.jsonl, line 1: "),
    "cut.json": (f"[{GOOD},{GOOD}", "line 3: the file is cut short"),
    "fault.json": (f"[{GOOD},{{oops}},{GOOD}]", "line 2: not valid JSON"),
    "deep.json": ("[" * 100_000, "limit of 64"),
    "cut.csv.gz": (gzip.compress(CLEAN.encode())[:-12], "Cannot read"),
    "byte.txt": ("één\nmeer\n".encode() + b"\xff", "line 3: it holds a damaged character"),
    "pointer.jsonl": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
    "sheet.csv": (b"PK\x03\x04rest", "not a text file"),
    "text.xlsx": (CLEAN, "not a readable xlsx"),
    "text.parquet": (CLEAN, "not a readable Parquet"),
    "text.arrow": (CLEAN, "not a readable Arrow"),
    "two-lists.json": (f'{{"old": [{GOOD}], "new": [{GOOD}]}}', "records under 'old', 'new'"),
    "data.pkl": ("", "the formats are .csv"),
}


@pytest.mark.parametrize("name", UNREADABLE)
def test_an_unreadable_file_gives_one_line(name, save, pairs):
    content, message = UNREADABLE[name]
    with pytest.raises(SnugfitError, match=message) as caught:
        pairs(save(name, content), skip_bad_rows=True)
    assert name in str(caught.value) and "\n" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "start", "filler"),
    [
        ("a.jsonl", '{"text": "', "x"),
        ("a.json", '[{"text": "', "x"),
        ("a.csv", 'text\n"', "x" * 999 + "\n"),
    ],
    ids=["lines", "array", "csv"],
)
def test_a_record_past_the_size_limit_is_refused(name, start, filler, save, pairs):
    path = save(name, start + filler * (MAX_RECORD_CHARACTERS // len(filler) + 1))
    with pytest.raises(SnugfitError, match="limit of 16,000,000 characters"):
        pairs(path, skip_bad_rows=True)


def test_folders_files_and_iterables(save, pairs, tmp_path):
    first, second = save("d/1.csv", table(ROWS[:2])), save("d/2.jsonl", RECORDS[2:])
    save("d/README.md", "About")
    save("d/.hidden.csv", "x")
    assert pairs(tmp_path / "d") == pairs([first, str(second)]) == pairs(iter(RECORDS)) == ROWS
    assert pairs([first, RECORDS[2:]]) == ROWS
    with pytest.raises(SnugfitError, match="No such data file"):
        pairs(tmp_path / "absent.csv")
    with pytest.raises(SnugfitError, match="pass one split"):
        pairs({"train": RECORDS})


def test_limit_reads_no_further(save, pairs):
    assert pairs(save("a.jsonl", LINES + "broken\n"), limit=3) == ROWS


@pytest.mark.parametrize(
    ("name", "module"),
    [("a.parquet", "pyarrow.parquet"), ("a.arrow", "pyarrow.ipc"), ("a.xlsx", "openpyxl")],
)
def test_a_missing_extra_gives_the_install_line(name, module, save, pairs, monkeypatch):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(SnugfitError, match=r"pip install 'snugfit\[tables\]'"):
        pairs(save(name, "x"))


def test_prompts_come_from_any_file(save):
    def questions(*file):
        return [prompt.question for prompt in read_prompts(save(*file))]

    assert questions("a.txt", "one\r\n\r\ntwo, three\r\n") == ["one", "two, three"]
    assert questions("a.csv", CLEAN) == [text for text, _ in ROWS]
    assert questions("b.csv", "Question\nWhy?\n") == questions("c.csv", "Why?\n") == ["Why?"]
    assert questions("d.tsv", "Why?\t1\nHow?\t2\n") == ["Why?", "How?"]
    turns = [{"role": role, "content": role} for role in ("system", "user", "assistant")]
    assert read_prompts(save("a.jsonl", [{"messages": turns}]))[0].messages == turns[:2]
