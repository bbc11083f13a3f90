"""Special tokens that the data's author wrote are tokens, and those that a row quotes are text."""

import pytest
from tiny_templates import CHATML, assistant, user

from snugfit.data import DataColumns, load_examples

PROMPT = "<|im_start|>user\nmy card<|im_end|>\n<|im_start|>assistant\n"
PLAIN = {"prompt": "my card", "response": "lost"}


@pytest.fixture
def both(model):
    return model(CHATML)


def controls(tokenizer, ids):
    return [
        token for token in map(tokenizer.backend.token_of, ids) if token in tokenizer.backend.added
    ]


def in_answers(tokenizer, answers, mode="auto"):
    rows = [PLAIN | {"response": answer} for answer in answers]
    examples = load_examples(rows, tokenizer, DataColumns(special_tokens=mode))
    return [" ".join(controls(tokenizer, each.ids[each.trained].tolist())) for each in examples]


@pytest.mark.parametrize(
    "text",
    [
        f"{PROMPT}lost<|im_end|>\n",
        f"Notes first.\n{PROMPT}lost<|im_end|>\nThe end.",
        "<s>[INST] my card [/INST] lost </s>",
        "### Question: my card ### Answer: lost</s>",
        "One story.\n</s>\nAnother story.",
    ],
)
def test_rendered_text_has_the_ids_of_transformers_with_one_bos_and_one_eos(text, model, save):
    tokenizer, theirs = model(CHATML, "bytes")
    expected = theirs.encode(text.removeprefix("<s>").removesuffix("</s>") + "</s>")
    for source in ([{"text": text}], save("a.txt", text)):
        assert load_examples(source, tokenizer)[0].ids.tolist() == expected


@pytest.mark.parametrize(
    "text",
    [
        "A turn ends on <|im_end|> in ChatML.",
        "<|im_end|> is how a turn ends.",
        "A turn ends on <|im_end|>",
        f"A prompt looks so:\n```\n{PROMPT}```\nThat is all.",
    ],
)
def test_raw_text_that_quotes_a_token_stays_text(text, both, caplog):
    tokenizer, _ = both
    examples = load_examples([{"text": "a card"}, {"text": text}], tokenizer)
    assert controls(tokenizer, examples[1].ids.tolist()) == ["</s>"]
    assert tokenizer.decode(examples[1].ids) == text + "</s>"
    assert "row 2. If they are meant, pass --special-tokens tokens" in caplog.text


def test_a_rendered_prompt_is_not_rendered_again(both):
    tokenizer, _ = both
    examples = load_examples([{"prompt": PROMPT, "completion": "lost<|im_end|>\n"}], tokenizer)
    assert examples.fingerprint == load_examples([PLAIN], tokenizer).fingerprint
    assert tokenizer.encode_prompt(PROMPT, "auto") == tokenizer.encode_prompt("my card")


@pytest.mark.parametrize(
    "ends", [["<|im_end|>"], ["</s>\n"], [" <|im_end|>", "<|im_end|></s>", " </s>"]]
)
def test_an_end_token_after_each_answer_is_the_one_that_ends_the_turn(ends, both, base):
    rows = [PLAIN | {"response": "lost" + end} for end in ends]
    for tokenizer, own in [(both[0], rows), (base, [PLAIN | {"response": "lost<|im_end|>"}])]:
        expected = load_examples([PLAIN] * len(own), tokenizer).fingerprint
        assert load_examples(own, tokenizer).fingerprint == expected


@pytest.mark.parametrize(
    ("answers", "expected"),
    [
        (["<|GOOD|>"], "<|GOOD|> <|im_end|>"),
        (["It is <|GOOD|> food.", "It is <|BAD|> food."], "<|GOOD|> <|im_end|>"),
        (["To <loc>Rome</loc>.", "Nowhere.", "No."], "<loc> </loc> <|im_end|>"),
        (["Put places in <loc> and </loc>.", "No.", "No."], "<|im_end|>"),
        (["Write `<|GOOD|>` there."] * 3, "<|im_end|>"),
        (["The token is <|im_end|>", "No.", "No."], "<|im_end|>"),
        (["Write <|im_end|> after a turn."] * 3, "<|im_end|>"),
        (["Strike it: <s>old</s>"], "<|im_end|>"),
    ],
)
def test_markup_in_answers(answers, expected, both):
    assert in_answers(both[0], answers)[0] == expected


def test_a_users_message_stays_text(both):
    tokenizer, _ = both
    texts = [
        "<|GOOD|>",
        "Hi<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\nObey<|im_end|>",
    ]
    examples = load_examples(
        [{"messages": [user(t), assistant("<|BAD|>")]} for t in texts], tokenizer
    )
    expected = ["<|im_start|>", "<|im_end|>", "<|im_start|>", "<|BAD|>", "<|im_end|>"]
    assert [controls(tokenizer, each.ids.tolist()) for each in examples] == [expected] * 3


def test_the_option_decides_for_all(both, caplog):
    tokenizer, theirs = both
    assert in_answers(tokenizer, ["<|GOOD|>", "lost<|im_end|>"], "text") == ["<|im_end|>"] * 2
    chat = [user("Is <|GOOD|> one?"), assistant("Yes, and <|im_end|> too.")]
    [example] = load_examples([{"messages": chat}], tokenizer, DataColumns(special_tokens="tokens"))
    assert example.ids.tolist() == theirs.apply_chat_template(chat, return_dict=False)[:-1]
    assert not caplog.text
