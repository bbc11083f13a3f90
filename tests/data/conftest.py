import json
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download
from tiny_templates import make_tokenizer
from transformers import PreTrainedTokenizerFast

from snugfit.data import Tokenizer, load_examples


@pytest.fixture(scope="session")
def from_hub():
    """Downloads a tokenizer. Every test that depends on this is marked `network`."""
    files = ["*config.json", "tokenizer.json"]
    return lambda name: Path(snapshot_download(name, allow_patterns=files))


@pytest.fixture(scope="session")
def base_folder(from_hub):
    return from_hub("HuggingFaceTB/SmolLM2-135M")


@pytest.fixture(scope="session")
def instruct_folder(from_hub):
    return from_hub("HuggingFaceTB/SmolLM2-135M-Instruct")


@pytest.fixture(scope="session")
def base(base_folder):
    return Tokenizer.load(base_folder)


@pytest.fixture(scope="session")
def instruct(instruct_folder):
    return Tokenizer.load(instruct_folder)


@pytest.fixture(scope="session")
def gpt2(from_hub):
    return Tokenizer.load(from_hub("openai-community/gpt2"))


@pytest.fixture
def save(tmp_path):
    """Writes text, bytes or (as JSON Lines) a list of records."""

    def save(name, content):
        if isinstance(content, list):
            content = "".join(json.dumps(record) + "\n" for record in content)
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def pairs(base):
    """Loads data, and gives each example's prompt and answer without the plain format's frame."""

    def pairs(source, *arguments, **options):
        examples = load_examples(source, base, *arguments, **options)
        return [
            (base.decode(ids).removeprefix("User:\n").removesuffix("\n\nAssistant:\n"), answer)
            for ids, answer in map(base.prompt_and_answer, examples)
        ]

    return pairs


@pytest.fixture
def model(tmp_path):
    """Saves a tokenizer through Transformers, and gives our tokenizer for it beside theirs."""

    def model(template, kind="bytes without BOS", *_):
        theirs = PreTrainedTokenizerFast(
            tokenizer_object=make_tokenizer(kind),
            bos_token="<s>",
            eos_token="</s>",
            pad_token="</s>",
        )
        theirs.chat_template = template
        theirs.save_pretrained(tmp_path)
        return Tokenizer.load(tmp_path), theirs

    return model
