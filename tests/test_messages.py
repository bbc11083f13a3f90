"""Errors and notes read alike, whichever command gives them."""

import ast
import re
from pathlib import Path

import pytest

import snugfit

pytestmark = pytest.mark.slow

SPEAKERS = {"SnugfitError", "info", "warning", "note", "_warn"}
# What is copied, or worded elsewhere, may end a message without a full stop.
BORROWED = re.compile(
    r"(\{(error\b|cause|reason|suggestion|install_line|path).*\}|(^|\. )%s|: \S+\))$"
)
LOWER_CASE_NAMES = {"bitsandbytes", "fill", "gptq", "int8", "lr", "method", "precision", "rank"}
LOWER_CASE_NAMES |= {"ranks", "schedule"}


def messages():
    for path in Path(snugfit.__file__).parent.rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            match node:
                case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [text, *_]):
                    if name in SPEAKERS and isinstance(text, ast.Constant | ast.JoinedStr):
                        yield "".join(map(spelled, getattr(text, "values", [text])))


def spelled(part):
    return part.value if isinstance(part, ast.Constant) else f"{{{ast.unparse(part.value)}}}"


def is_sentence(text):
    word = re.match(r"([a-z][a-z0-9]*),? ", text)
    opens = not word or word[1] in LOWER_CASE_NAMES
    return opens and (text.endswith((".", "?")) or BORROWED.search(text))


def test_every_message_is_a_sentence():
    found = list(messages())
    assert found and [text for text in found if not is_sentence(text)] == []
