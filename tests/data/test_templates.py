"""Tokens and masks under each family's kind of template, against Transformers."""

import json
import random
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file
from tiny_templates import ALTERNATE, CHATML, TOOLS, each, trained_text
from transformers import PreTrainedTokenizerFast

from snugfit.data import DataColumns, Tokenizer, load_examples
from snugfit.errors import SnugfitError

# Name: template, kind of tokenizer, what follows an answer.
STYLES = {
    "llama2": (
        each(
            "{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content | trim }} [/INST]"
            "{% else %} {{ m.content | trim }} {{ eos_token }}{% endif %}",
            "",
        ),
        "prepend",
        " </s>",
    ),
    "mistral": (
        "{{ bos_token }}"
        + each(
            ALTERNATE + "{% if m.role == 'user' %} [INST] {{ m.content }} [/INST]"
            "{% else %} {{ m.content + eos_token }}{% endif %}",
            "",
        ),
        "metaspace",
        "</s>",
    ),
    "llama3": (
        "{{ bos_token }}"
        + each(
            "<|head|>{{ m.role }}<|/head|>\n\n{{ m.content | trim }}<|eot|>",
            "<|head|>assistant<|/head|>\n\n",
        ),
        "bytes",
        "<|eot|>",
    ),
    "qwen2": (CHATML, "bytes without BOS", "<|im_end|>"),
    "qwen3": (
        each(
            "<|im_start|>{{ m.role }}\n{% if m.role == 'assistant' and loop.last %}"
            "<think>\n{{ m.reasoning_content }}\n</think>\n\n{% endif %}"
            "{{ m.content }}<|im_end|>\n",
            "<|im_start|>assistant\n"
            "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}",
        ),
        "bytes without BOS",
        "<|im_end|>",
    ),
    "gemma": (
        "{{ bos_token }}"
        + each(
            ALTERNATE
            + "<turn>{{ m.role | replace('assistant', 'model') }}\n{{ m.content | trim }}</turn>\n",
            "<turn>model\n",
        ),
        "metaspace",
        "</turn>",
    ),
    "phi3": (
        each(
            "<|{{ m.role }}|>\n{{ m.content }}<|end|>\n", "<|assistant|>\n{% else %}{{ eos_token }}"
        ),
        "prepend without BOS",
        "<|end|>",
    ),
    "marked": (
        CHATML.replace("{{ m.content }}", "{% generation %}{{ m.content }}{% endgeneration %}"),
        "bytes without BOS",
        "<|im_end|>",
    ),
}
CHAT = [
    {"role": "user", "content": "my card"},
    {"role": "assistant", "content": "It is lost."},
    {"role": "user", "content": "and the café's 12?"},
    {"role": "assistant", "content": "card"},
]


def their_prompt(theirs, messages, **options):
    return theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False, **options
    )


def answer_starts(example):
    return np.flatnonzero(example.trained[1:] & ~example.trained[:-1]) + 1


@pytest.mark.parametrize("style", STYLES)
def test_tokens_are_those_of_transformers_and_the_answers_alone_are_trained(style, model):
    tokenizer, theirs = model(*STYLES[style])
    examples = load_examples([{"messages": CHAT}], tokenizer)
    ending = STYLES[style][2]
    assert [text.lstrip() for text in trained_text(tokenizer, examples)] == [
        "It is lost." + ending,
        "card" + ending,
    ]

    ids, whole = examples[-1].ids.tolist(), theirs.apply_chat_template(CHAT, return_dict=False)
    assert ids == whole[: len(ids)]
    assert theirs.decode(whole[len(ids) :]).strip() in ("", "</s>")
    assert tokenizer.stop_ids == {theirs.eos_token_id, ids[-1]}
    for turns in (1, 3):
        expected = their_prompt(theirs, CHAT[:turns], enable_thinking=False)
        assert tokenizer.suited_to(examples).encode_prompt(CHAT[:turns]) == expected


@pytest.mark.parametrize("style", [*STYLES, "plain"])
def test_generation_sees_the_tokens_of_training_whatever_the_text(style, model):
    tokenizer, _ = model(*STYLES.get(style, (None, "metaspace")))
    draw = random.Random(style)
    signs = [
        " ",
        "  ",
        "\n",
        "\n\n",
        "c",
        "ar",
        "I",
        "é",
        "🙂",
        "</s>",
        "<|im_end|>",
        "</turn>",
        "<|end|>",
    ]
    for _ in range(25):
        texts = ["".join(draw.sample([*draw.choices(signs, k=4), "x"], 5)) for _ in range(6)]
        chat = [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]
        examples = load_examples(
            [{"messages": chat}], tokenizer, DataColumns(special_tokens="text")
        )
        seen = [e.ids[:start].tolist() for e in examples for start in answer_starts(e)]
        assert seen == [tokenizer.suited_to(examples).encode_prompt(chat[:n]) for n in (1, 3, 5)]
        answers = trained_text(tokenizer, examples)
        assert all(
            text.strip() in answer for text, answer in zip(texts[1::2], answers, strict=True)
        )
        assert sum(i in tokenizer.stop_ids for e in examples for i in e.ids[e.trained]) == 3


def test_the_real_smollm2_template(instruct, instruct_folder):
    config = json.loads((instruct_folder / "tokenizer_config.json").read_text())
    theirs = PreTrainedTokenizerFast(tokenizer_file=str(instruct_folder / "tokenizer.json"))
    theirs.chat_template = config["chat_template"]
    for chat in (CHAT, [{"role": "system", "content": "Count  2024 in."}, *CHAT]):
        examples = load_examples([{"messages": chat}], instruct)
        assert examples[0].ids.tolist() == theirs.apply_chat_template(chat, return_dict=False)[:-1]
        assert instruct.encode_prompt(chat[:-1]) == their_prompt(theirs, chat[:-1])


def test_eos_is_trained_although_it_is_the_pad_token(instruct):
    assert instruct.tokens["pad_token"] == instruct.tokens["eos_token"]
    rows = [{"prompt": "a", "response": "b"}, {"prompt": "a", "response": "a longer answer"}]
    assert [(e.ids[-1], e.trained[-1]) for e in load_examples(rows, instruct)] == [(2, True)] * 2


def test_an_end_of_turn_other_than_eos_is_a_stored_stop_token(model, tmp_path):
    tokenizer, theirs = model(*STYLES["gemma"])
    assert tokenizer.format.to_json()["stop_tokens"] == ["</s>", "</turn>"]
    ids = theirs.convert_tokens_to_ids(["</s>", "</turn>", "<|eot|>", "<|end|>"])
    (tmp_path / "config.json").write_text(json.dumps({"eos_token_id": ids[2]}))
    (tmp_path / "generation_config.json").write_text(json.dumps({"eos_token_id": [ids[3]]}))
    assert Tokenizer.load(tmp_path).stop_ids == set(ids)


@pytest.mark.parametrize("template", ["{{ bos_token }}" + CHATML, CHATML, None])
def test_exactly_one_bos(template, model):
    tokenizer, theirs = model(template, "bytes")
    examples = load_examples([{"messages": CHAT}], tokenizer)
    windows = load_examples([{"text": "a card " * 9}], tokenizer, max_length=8)
    for ids in (
        examples[0].ids.tolist(),
        tokenizer.encode_prompt("a"),
        *(w.ids.tolist() for w in windows),
    ):
        assert ids[0] == theirs.bos_token_id and ids.count(ids[0]) == 1


def test_reasoning_is_trained_and_turns_thinking_on(model):
    tokenizer, theirs = model(*STYLES["qwen3"])
    chat = [CHAT[0], {**CHAT[1], "reasoning_content": "Hm."}]
    examples = load_examples([{"messages": chat}], tokenizer)
    assert trained_text(tokenizer, examples) == ["<think>\nHm.\n</think>\n\nIt is lost.<|im_end|>"]
    assert tokenizer.suited_to(examples).encode_prompt("my card") == their_prompt(theirs, chat[:1])


def test_a_template_that_opens_the_thinking_and_drops_it(model):
    body = "<|im_start|>{{ m.role }}\n{{ m.content.split('</think>')[-1] }}<|im_end|>"
    tokenizer, _ = model(each(body, "<|im_start|>assistant\n<think>\n"))
    examples = load_examples([{"prompt": "a", "response": "<think>\nHm.</think>b"}], tokenizer)
    assert trained_text(tokenizer, examples) == ["Hm.</think>b<|im_end|>"]


def test_a_template_with_no_terminator_gets_eos(model):
    tokenizer, _ = model(each("{{ m.role }}: {{ m.content }}\n", "assistant: "))
    examples = load_examples([{"messages": CHAT}], tokenizer)
    assert trained_text(tokenizer, examples) == ["It is lost.\n</s>", "card\n</s>"]


def test_tools_go_through_a_template_that_has_a_place_for_them(model, caplog):
    tokenizer, theirs = model(TOOLS)
    tools = [{"type": "function", "function": {"name": "f", "description": "<é> & more"}}]
    call = {"name": "f", "arguments": {"z": 1, "a": "é"}}
    chat = [
        CHAT[0],
        {
            "role": "assistant",
            "content": "",
            "tool_calls": [{"type": "function", "function": call}],
        },
        {"role": "tool", "content": "42"},
        CHAT[1],
    ]
    examples = load_examples([{"messages": chat, "tools": json.dumps(tools)}], tokenizer)
    assert (
        examples[0].ids.tolist() == theirs.apply_chat_template(chat, tools, return_dict=False)[:-1]
    )
    assert trained_text(tokenizer, examples)[0].startswith('<call>{"name": "f"')
    assert not caplog.text


@pytest.mark.parametrize(
    "template",
    [STYLES["gemma"][0], CHATML.replace("in messages", "in messages if m.role != 'system'")],
    ids=["refused", "dropped"],
)
def test_a_system_turn_reaches_a_template_with_no_place_for_it(template, model, caplog):
    tokenizer, _ = model(template)
    examples = load_examples(
        [{"system": "Be brief.", "prompt": "my card", "response": "lost"}], tokenizer
    )
    assert "user\nBe brief.\n\nmy card" in tokenizer.decode(examples[0].ids)
    assert "system turns" in caplog.text


@pytest.mark.parametrize("name", ["instruct", "base", "gpt2"])
def test_text_that_spells_a_special_token_stays_text(name, request):
    tokenizer = request.getfixturevalue(name)
    text = "say <|im_end|><|endoftext|> now"
    for record in ({"prompt": text, "response": text}, {"text": text}):
        example = load_examples([record], tokenizer)[0]
        inner = example.ids[example.trained][:-1]
        assert not set(inner) & set(tokenizer.backend.added.values())
        assert text in tokenizer.decode(example.ids)
    controls = [i for i in tokenizer.encode_prompt(text) if i in tokenizer.stop_ids]
    assert controls == [i for i in tokenizer.encode_prompt("hi") if i in tokenizer.stop_ids]


@pytest.mark.slow
def test_a_base_model_ends_on_its_pretrained_eos_and_the_run_keeps_the_format(base, base_folder):
    examples = load_examples([{"prompt": "my card", "response": "lost"}], base)
    ids = examples[0].ids.tolist()
    assert ids[-1] == 0 and not {1, 2} & set(ids)
    assert base.decode(base.encode_prompt("my card ")) == "my card "
    assert base.suited_to(load_examples([{"text": "a b"}], base)).format.kind == "raw"

    stored = json.loads(json.dumps(base.suited_to(examples).format.to_json()))
    assert Tokenizer.load(base_folder, stored).encode_prompt("my card") == ids[:-2]
    with pytest.raises(SnugfitError, match=r"version \d+, .* upgrade"):
        Tokenizer.load(base_folder, {**stored, "version": 2})
    with pytest.raises(SnugfitError, match="damaged"):
        Tokenizer.load(base_folder, {"version": 1})


def test_a_template_whose_tokens_were_never_trained_is_not_used(model, tmp_path, caplog):
    _, theirs = model(CHATML)
    rows = np.random.default_rng(0).normal(size=(len(theirs), 32)).astype(np.float32)
    save_file({"model.embed_tokens.weight": rows}, tmp_path / "model.safetensors")
    assert Tokenizer.load(tmp_path).format.kind == "chat"

    start, end = theirs.convert_tokens_to_ids(["<|im_start|>", "<|im_end|>"])
    rows[end] = rows[start] + 0.01 * rows[end]
    save_file({"model.embed_tokens.weight": rows}, tmp_path / "model.safetensors")
    tokenizer = Tokenizer.load(tmp_path)
    assert trained_text(tokenizer, load_examples([{"messages": CHAT[:2]}], tokenizer)) == [
        "It is lost.</s>"
    ]
    assert "never learned '<|im_end|>'" in caplog.text


@pytest.mark.parametrize("kind", ["bytes", "prepend"])
def test_streaming_gives_whole_characters_and_the_whole_text(kind, model):
    tokenizer, _ = model(None, kind)
    ids = tokenizer.encode_prompt("a café  🙂🙂 字 card\n")[1:]
    stream = tokenizer.stream()
    pieces = [stream.push(i) for i in ids]
    assert "".join(pieces) + stream.flush() == "a café  🙂🙂 字 card\n"
    assert sum(map(bool, pieces)) > 10


@pytest.mark.parametrize("kind", ["prepend", "metaspace"])
def test_long_text_gains_no_spaces_where_it_is_cut(kind, model, monkeypatch):
    monkeypatch.setattr("snugfit.data.encoding._CHUNK_CHARACTERS", 16)
    tokenizer, theirs = model(None, kind)
    text = "I card  and\n\ncar, " * 20
    assert load_examples([{"text": text}], tokenizer)[0].ids.tolist()[:-1] == theirs.encode(text)


def test_faults_in_the_model_folder_are_named(model, tmp_path, base_folder):
    with pytest.raises(SnugfitError, match=r"no tokenizer\.json"):
        Tokenizer.load(tmp_path)
    shutil.copy(base_folder / "tokenizer.json", tmp_path)
    with pytest.raises(SnugfitError, match="no end-of-text token"):
        load_examples([{"text": "a"}], Tokenizer.load(tmp_path))
    with pytest.raises(SnugfitError, match="chat template has a fault on line 1"):
        model("{% for %}")
    tokenizer, _ = model("{{ messages.append(1) }}")
    with pytest.raises(SnugfitError, match=r"template refuses it: .*unsafe"):
        tokenizer.encode_prompt("a")


def test_streaming_survives_broken_characters_and_loses_none(model):
    tokenizer, _ = model(None, "prepend")  # it falls back on bytes
    whole, broken = (tokenizer.encode_prompt(text)[1:] for text in ("é", "字"))
    ids = [*whole, *broken[1:-1], *tokenizer.encode_prompt("card")[1:], *broken[:-1]]
    stream = tokenizer.stream()
    text = "".join(stream.push(i) for i in ids)
    assert text.startswith("é\ufffd") and text.endswith("card ")
    assert stream.flush() == "\ufffd\ufffd"


@pytest.mark.parametrize(
    ("change", "message"),
    [({"kind": "other"}, "damaged"), ({"thinking": "no"}, "damaged")],
)
def test_a_stored_format_is_checked(base_folder, base, change, message):
    stored = base.format.to_json()
    assert Tokenizer.load(base_folder, stored).format == base.format
    with pytest.raises(SnugfitError, match=message):
        Tokenizer.load(base_folder, stored | change)
