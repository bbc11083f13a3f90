"""Tokenizer files and templates with which other tools prompt and stop a model as we do."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import read_json_if_any, without_paths, write_config
from snugfit.checkpoints.hub import CONFIG, TOKENIZER_FILES
from snugfit.data.sandbox import with_fixed_date
from snugfit.data.tokenizer import Tokenizer

_PROBE = [{"role": "user", "content": "probe"}]
# With these, Transformers would build a tokenizer of its own rather than follow tokenizer.json.
_OVERRIDES = {"add_bos_token", "add_eos_token", "add_prefix_space", "auto_map", "legacy"}


def portable_template(tokenizer: Tokenizer, *, for_llama_cpp: bool = False) -> str | None:
    """The template, for a tool that tokenizes its output as it is; None for the raw format.

    llama.cpp differs: it adds BOS itself, and asks for thinking unless that is ruled out.
    """
    template, thinking = tokenizer.format.template, tokenizer.format.thinking
    if tokenizer.format.kind == "raw":
        return None
    if tokenizer.is_trained:
        template = with_fixed_date(template)
        if for_llama_cpp:  # It puts today's date in a variable that Llama 3's templates read.
            template = re.sub(r"\bdate_string\b", "trained_date", template)
    if thinking is not None:
        value = str(thinking).lower()
        value = value if for_llama_cpp else f"enable_thinking | default({value})"
        template = f"{{% set enable_thinking = {value} %}}\n{template}"  # Jinja drops the break
    opening = space_for_llama_cpp(tokenizer) if for_llama_cpp else _opening(tokenizer)
    if not opening:
        return template
    return f"{{{{ {json.dumps(opening, ensure_ascii=False)} }}}}{template}"


def space_for_llama_cpp(tokenizer: Tokenizer) -> str:
    """The space that a tokenizer puts before only the first text, if a chat opens with text."""
    return " " if tokenizer.format.kind == "chat" and _opening(tokenizer).endswith(" ") else ""


def _opening(tokenizer: Tokenizer) -> str:
    """What Snugfit's prompts have before the template's text."""
    text = tokenizer.template.render(_PROBE, open_turn=True, thinking=tokenizer.format.thinking)
    wanted, bos = tokenizer.encode_prompt(_PROBE), tokenizer.decode(tokenizer.backend.bos)
    # SentencePiece puts a space before a text, and may not do so after a control token.
    for opening in ("", bos, f"{bos} ") if bos else ():
        if tokenizer.backend.encode([("", opening + text)])[0] == wanted:
            return opening
    return ""


def save_tokenizer(tokenizer: Tokenizer, base: Path, folder: Path) -> None:
    """Write the tokenizer, the chat template and the stop tokens. `base` is the model's folder."""
    source = tokenizer.backend.folder
    for name in TOKENIZER_FILES:
        if (source / name).is_file() and name != "chat_template.jinja":
            shutil.copyfile(source / name, folder / name)
    described = without_paths(read_json_if_any(source / "tokenizer_config.json"))
    described = {key: described[key] for key in described if key not in _OVERRIDES}
    described.pop("chat_template", None)
    described |= tokenizer.tokens
    described["tokenizer_class"] = "PreTrainedTokenizerFast"
    described["model_input_names"] = ["input_ids", "attention_mask"]
    if (template := portable_template(tokenizer)) is not None:
        described["chat_template"] = template  # where older readers look
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8", newline="")
    write_config(folder / "tokenizer_config.json", described)

    config = read_json_if_any(base / CONFIG)
    generation: dict[str, Any] = {
        key: config[key] for key in ("bos_token_id", "pad_token_id") if key in config
    }
    generation |= read_json_if_any(base / "generation_config.json")
    generation.pop("_from_model_config", None)
    if stops := tokenizer.ordered_stop_ids:
        generation["eos_token_id"] = stops
    write_config(folder / "generation_config.json", generation)
