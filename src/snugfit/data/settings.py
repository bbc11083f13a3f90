"""What a model's folder says about its special tokens and chat template."""

from pathlib import Path
from typing import NamedTuple

from snugfit.checkpoints.documents import read_json_if_any
from snugfit.checkpoints.hub import NAMED_TEMPLATES
from snugfit.data.backend_tokenizer import BackendTokenizer
from snugfit.data.readers import read_errors


class Settings(NamedTuple):
    tokens: dict[str, str]
    """`bos_token`, `eos_token` and so on."""
    stops: list[str]
    """Every token that some file calls an end of sequence, EOS first."""
    template: str | None


def read_settings(folder: Path, backend: BackendTokenizer) -> Settings:
    """`folder` is the model's. An adapter may have brought the tokenizer from another."""
    own = backend.folder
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
        numbered = [backend.token_of(i) for i in ids if isinstance(i, int) and 0 <= i < 2**31]
        spellings = dict.fromkeys([tokens.get(name), *numbered])
        return [s for s in spellings if s and backend.id_of(s) is not None]

    for name in ("bos_token", "eos_token"):
        if spellings := declared(name):
            tokens[name] = spellings[0]
    return Settings(tokens, declared("eos_token"), read_template(own) or read_template(folder))


def read_template(folder: Path) -> str | None:
    """One that serves for the default and for `tool_use`, where a model has both."""
    named = _named_templates(folder)
    default, with_tools = named.get("default"), named.get("tool_use")
    if default is None or with_tools is None:
        return default or with_tools
    # Jinja drops a template's last line break, the first after a tag, and indentation before one.
    first, second = (text.removesuffix("\n") + "{{ '' }}" for text in (with_tools, default))
    return f"{{% if tools %}}\n{first}{{% else %}}\n{second}{{% endif %}}"


def _named_templates(folder: Path) -> dict[str, str]:
    """As in Transformers, files of their own overrule the configs."""
    files = {
        "default": folder / "chat_template.jinja",
        "tool_use": folder / NAMED_TEMPLATES / "tool_use.jinja",
    }
    named = {}
    for name, path in files.items():
        if path.is_file():
            with read_errors(path):
                named[name] = path.read_text("utf-8-sig")
    if "default" in named:
        return named
    configs = (folder / name for name in ("tokenizer_config.json", "chat_template.json"))
    stored = next(filter(None, (read_json_if_any(c).get("chat_template") for c in configs)), None)
    if isinstance(stored, list):
        stored = {t.get("name"): t.get("template") for t in stored if isinstance(t, dict)}
    listed = stored if isinstance(stored, dict) else {"default": stored}
    return {name: text for name, text in listed.items() if isinstance(text, str)} | named
