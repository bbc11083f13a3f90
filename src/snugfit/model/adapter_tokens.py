"""An adapter without a `tokenizer.json` runs with its base's, which must then be the right one."""

from pathlib import Path

from snugfit.checkpoints.documents import read_json_if_any
from snugfit.data.backend_tokenizer import BackendTokenizer
from snugfit.data.settings import read_template
from snugfit.errors import SnugfitError


def refuse_unused_tokens(adapter: Path, base: Path) -> None:
    if (adapter / "tokenizer.json").is_file():
        return
    added = read_json_if_any(adapter / "added_tokens.json")
    has_tokens = added and list(map(BackendTokenizer(base).id_of, added)) != list(added.values())
    if has_tokens or read_template(adapter) not in (None, read_template(base)):
        raise SnugfitError(
            f"{adapter} has {'tokens' if has_tokens else 'a chat template'} of its own but no "
            "tokenizer.json; load its tokenizer with AutoTokenizer, and save_pretrained it there."
        )
