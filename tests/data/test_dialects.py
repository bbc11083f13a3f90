"""However a row writes its answer, it gives the tokens of the plain form."""

import csv
import json

import pyarrow as pa
import pytest
from tiny_templates import STOCK, TOOLS, assistant, calling, trained_text, user

from snugfit.data import DataColumns, load_examples
from snugfit.errors import SnugfitError

ASK, DONE = user("Lamps?"), assistant("Three.")
RESULT = {"role": "tool", "content": "3"}
LAMP = {"name": "stock", "arguments": {"item": "lamp"}}
RUG = {"name": "stock", "arguments": {"item": "rug"}}
ITEM = LAMP["arguments"]


@pytest.fixture
def tokens(model):
    tokenizer, _ = model(TOOLS)
    return lambda rows: [tokenizer.spans(each) for each in load_examples(rows, tokenizer)]


def parts(role, *content):
    return {"role": role, "content": list(content)}


DIALECTS = {
    "args": [assistant(None, tool_calls=[{"name": "stock", "args": ITEM, "id": "1"}]), RESULT],
    "parameters": [assistant("", tool_calls=[{"name": "stock", "parameters": ITEM}]), RESULT],
    "roles": [
        {"role": "tool_call", "content": f"<tool_call>\n{json.dumps(LAMP)}\n</tool_call>"},
        {"role": "tool_response", "content": "3"},
    ],
    "typed": [
        parts("assistant", {"type": "tool_call", "value": json.dumps(LAMP)}),
        parts("tool", {"type": "text", "value": "3"}),
    ],
    "Anthropic": [
        parts("assistant", {"type": "tool_use", "id": "1", "name": "stock", "input": ITEM}),
        parts("user", {"type": "tool_result", "tool_use_id": "1", "content": "3"}),
    ],
    "Gemini": [
        {"role": "model", "parts": [{"functionCall": {"name": "stock", "args": ITEM}}]},
        {"role": "user", "parts": [{"functionResponse": {"name": "stock", "response": 3}}]},
    ],
    "Responses": [
        {"type": "function_call", "call_id": "1", "name": "stock", "arguments": json.dumps(ITEM)},
        {"type": "function_call_output", "call_id": "1", "output": "3"},
    ],
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_calls_and_results(dialect, tokens):
    tools = [{"name": "stock", "input_schema": STOCK["parameters"]}]
    found = tokens([{"messages": [ASK, *DIALECTS[dialect], DONE], "tools": tools}])
    assert found == tokens([{"messages": [ASK, calling("lamp"), RESULT, DONE], "tools": [STOCK]}])


def test_text_and_calls_in_a_row_are_one_turn(tokens):
    calls = [{"from": "function_call", "value": json.dumps(each)} for each in (LAMP, RUG)]
    assert tokens([{"messages": [ASK, assistant("Looking."), *calls]}]) == tokens(
        [{"messages": [ASK, calling("lamp", "rug", text="Looking.")]}]
    )


def test_reasoning_may_come_before_a_call(tokens):
    call = {"from": "function_call", "value": f"<think>\nHm.\n</think>\n\n{json.dumps(LAMP)}"}
    [[_, (answer, _)]] = tokens([{"conversations": [ASK, call]}])
    assert answer == f"<think>\nHm.\n</think>\n\n<call>{json.dumps(LAMP)}<|im_end|>"


def test_arguments_under_an_unknown_key_are_not_dropped(tokens):
    call = assistant("", tool_calls=[{"name": "stock", "kwargs": ITEM}])
    with pytest.raises(SnugfitError, match=r"row 1: .*message 2 has 'kwargs' but no 'arguments'"):
        tokens([{"messages": [ASK, call]}])


def test_arrows_padding_goes_and_a_null_that_was_written_stays(tokens):
    def row(key, value):
        schema = {"type": "object", "properties": {key: {"type": "string"}}}
        call = {"function": {"name": "f", "arguments": {key: value}}}
        tools = [{"name": "f", "parameters": schema}]
        return {"messages": [ASK, assistant("", tool_calls=[call])], "tools": tools}

    rows = [row("item", "lamp"), row("port", "Brest")]
    assert tokens(pa.Table.from_pylist(rows).to_pylist()) == tokens(rows)
    bare = [{"messages": each["messages"]} for each in rows]
    assert tokens(pa.Table.from_pylist(bare).to_pylist()) == tokens(bare)
    assert '{"item": null}' in tokens([row("item", None)])[0][1][0]


@pytest.mark.parametrize(
    "flag", [{"loss": False}, {"train": "false"}, {"loss_weight": 0.0}, {"masked": True}]
)
def test_a_turn_that_is_flagged_is_not_trained(flag, base):
    chat = [ASK, assistant("Two.", **flag), user("Sure?"), assistant("Three.", loss=True)]
    assert trained_text(base, load_examples([{"messages": chat}], base)) == ["Three.<|endoftext|>"]


@pytest.mark.parametrize(
    ("key", "good", "bad"), [("label", True, False), ("label", "True", "False"), ("kto_tag", 1, 0)]
)
def test_a_rejected_answer_is_left_out_and_counted(key, good, bad, base):
    for form in (
        lambda a: {"prompt": "q", "completion": a},
        lambda a: {"messages": [ASK, assistant(a)]},
    ):
        examples = load_examples([form("yes") | {key: good}, form("no") | {key: bad}], base)
        assert (trained_text(base, examples), examples.skipped) == (["yes<|endoftext|>"], 1)


def test_a_label_that_may_be_a_class_rejects_nothing_in_silence(pairs):
    rows = [{"prompt": "q", "response": "a", "label": n} for n in (1, 0)]
    with pytest.raises(SnugfitError, match="row 2: 'label' is 0, which may mark a rejected"):
        pairs(rows, skip_bad_rows=True)
    assert len(pairs(rows, DataColumns("prompt"))) == 2
    assert len(pairs([*rows, rows[0] | {"label": 2}])) == 3
    assert pairs([{"text": "q", "label": False}]) == [("q", "false")]
    claim = {"claim": "q", "why": "a", "label": False}
    assert pairs([claim], DataColumns("claim", "why")) == [("q", "a")]


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Lamps?", "answers": ["Three."]},
        {"question": "Lamps?", "answers": "['Three.']"},
        {"question": "Lamps?", "answers": {"text": ["Three.", "3"], "answer_start": [0, 9]}},
        {"prompt": [ASK], "completion": DONE},
        {"prompt": "Lamps?", "completion": [ASK, DONE]},
        {"prompt": json.dumps([ASK]), "completion": json.dumps([DONE])},
        {"messages": [ASK], "answer": "Three."},
        {"messages": f"[{ASK!r}\n {DONE!r}]"},
    ],
)
def test_the_answer_itself_is_trained(row, pairs):
    assert pairs([row]) == [("Lamps?", "Three.")]


def test_a_cell_of_messages_that_is_cut_short_is_not_taken_for_text(pairs):
    with pytest.raises(SnugfitError, match="row 1: a cell of messages is not valid JSON"):
        pairs([{"prompt": json.dumps([ASK]), "completion": json.dumps([DONE])[:-5]}])


def test_messages_that_python_printed_into_a_table(tmp_path, pairs):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages"], [[user('It\'s "on"?'), DONE]]])
    assert pairs(tmp_path / "a.csv") == [('It\'s "on"?', "Three.")]


@pytest.mark.parametrize(
    "answer",
    [
        {"from": "Oslo", "value": 3},
        [{"type": "model", "value": "X5"}],
        '["a"]',
        json.dumps([user("Hi"), DONE]),
    ],
)
def test_an_answer_in_json_stays_json(answer, pairs):
    text = answer if isinstance(answer, str) else json.dumps(answer)
    assert pairs([{"prompt": "q", "response": answer}]) == [("q", text)]


def test_a_list_of_several_answers_needs_a_choice(pairs):
    rows = [{"question": "q", "answers": each, "tags": each} for each in (["a"], ["b", "c"])]
    with pytest.raises(SnugfitError, match=r"row 1: .*answers\.0 .* answers\.json"):
        pairs(rows)
    assert pairs(rows, DataColumns(response="answers.0")) == [("q", "a"), ("q", "b")]
    whole = [("q", '["a"]'), ("q", '["b", "c"]')]
    assert pairs(rows, DataColumns(response="answers.json")) == whole
    assert pairs(rows, DataColumns(response="tags")) == whole


def test_a_column_of_reasoning_is_trained_unless_the_columns_are_named(pairs):
    rows = [{"question": "q", "reasoning": "Hm.", "answer": "a"}]
    assert pairs(rows) == [("q", "<think>\nHm.\n</think>\n\na")]
    assert pairs(rows, DataColumns("question", "answer")) == [("q", "a")]
