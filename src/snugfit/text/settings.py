"""What a model's folder says about its special tokens and chat template."""

from pathlib import Path
from typing import NamedTuple

from snugfit.files.documents import read_json_if_any
from snugfit.text.readers import read_errors
from snugfit.text.tokenizer import Tokenizer


class Settings(NamedTuple):
    tokens: dict[str, str]
    """`bos_token`, `eos_token` and so on."""
    stops: list[str]
    """Every token that some file calls an end of sequence, EOS first."""
    template: str | None


def read_settings(folder: Path, tokenizer: Tokenizer) -> Settings:
    """`folder` is the model's. An adapter may have brought the tokenizer from another."""
    own = tokenizer.folder
    described = read_json_if_any(own / "tokenizer_config.json")
    tokens = {}
    for file in (read_json_if_any(own / "special_tokens_map.json"), described):
        for name, value in file.items():
            spelling = value.get("content") if isinstance(value, dict) else value
            if name.endswith("_token") and isinstance(spelling, str):
                tokens[name] = spelling

    config = read_json_if_any(folder / "config.json")
    generation = [
        read_json_if_any(each / "generation_config.json") for each in dict.fromkeys([folder, own])
    ]
    configs = [config, config.get("text_config") or {}, *generation]

    def declared(name: str) -> list[str]:
        values = [file.get(f"{name}_id") for file in configs]
        ids = [i for value in values for i in (value if isinstance(value, list) else [value])]
        numbered = [tokenizer.token_of(i) for i in ids if isinstance(i, int) and 0 <= i < 2**31]
        spellings = dict.fromkeys([tokens.get(name), *numbered])
        return [s for s in spellings if s and tokenizer.id_of(s) is not None]

    for name in ("bos_token", "eos_token"):
        if spellings := declared(name):
            tokens[name] = spellings[0]
    return Settings(tokens, declared("eos_token"), read_template(own) or read_template(folder))


def read_template(folder: Path) -> str | None:
    described = read_json_if_any(folder / "tokenizer_config.json")
    if (path := folder / "chat_template.jinja").is_file():
        with read_errors(path):
            return path.read_text("utf-8-sig")
    key = "chat_template"
    template = described.get(key) or read_json_if_any(folder / "chat_template.json").get(key)
    if isinstance(template, list):  # Several, by name.
        named = {t.get("name"): t.get("template") for t in template if isinstance(t, dict)}
        template = named.get("default")
    return template if isinstance(template, str) else None
