"""Where a model's files are: a folder, or a hub repository in Hugging Face's cache."""

import errno
import hashlib
import json
import logging
import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from snugfit.errors import SnugfitError, unreadable
from snugfit.files.documents import read_json
from snugfit.files.run import RECORD
from snugfit.progress import log

CONFIG = "config.json"
WEIGHTS = "model.safetensors"
WEIGHTS_INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
TOKENIZER_FILES = (
    "tokenizer.model",
    "vocab.json",
    "merges.txt",
    "added_tokens.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
)
# Downloaded in this order, so a cache that has the last two has all that the repository offers.
SMALL_FILES = (
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
    "chat_template.json",
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "tokenizer.json",
    CONFIG,
)

_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_HUB_TIMEOUT_SECONDS = 10.0
_REMEMBER_DIGESTS_FROM_BYTES = 64 << 20
_COSMETIC_CONFIG_KEYS = {"_name_or_path", "transformers_version", "use_cache"}


@dataclass(frozen=True)
class ModelSource:
    name: str  # the hub name, or the folder's absolute path
    folder: Path
    revision: str | None = None  # the hub commit; a folder has none


def find_model(
    name: str | os.PathLike[str], revision: str | None = None, *, weights: bool = True
) -> ModelSource:
    """Find a model or an adapter, downloading what is missing. A cached one needs no network."""
    name = os.fspath(name)
    path = Path(name).expanduser()
    if name and path.is_dir():
        if not (path / CONFIG).is_file() and not (path / ADAPTER_CONFIG).is_file():
            raise SnugfitError(f"{name} is not a model: it has no {CONFIG} or {ADAPTER_CONFIG}.")
        return ModelSource(str(path.resolve()), path.resolve())
    if path.is_file():
        raise SnugfitError(f"{name} is a file; a model is a hub name or a folder with {CONFIG}.")
    if not _HUB_NAME.fullmatch(name):
        raise SnugfitError(f"Model {name!r} not found: no such folder, and not a hub name.")
    folder = _cached(name, revision, weights) or _download(name, revision, weights)
    if _may_lack_tokenizer(folder):  # PEFT downloads an adapter without it
        try:
            _download(name, folder.name, weights)
        except SnugfitError:
            log.warning("Cannot ask the hub whether %s has a tokenizer: using its base's.", name)
    return ModelSource(name, folder, folder.name)


def has_weights(source: ModelSource) -> bool:
    """Those of a whole model, downloaded or not. Some trainers save a config beside an adapter."""
    return any(
        (source.folder / file).is_file()
        or (source.revision and not _mark_of_absence(source.folder, file).exists())
        for file in (WEIGHTS, WEIGHTS_INDEX)
    )


def weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS).is_file():
        return [folder / WEIGHTS]
    if not (folder / WEIGHTS_INDEX).is_file():
        raise _no_safetensors(str(folder), {path.name for path in folder.iterdir()})
    shards = [folder / name for name in _shard_names(folder / WEIGHTS_INDEX)]
    for shard in shards:
        if not shard.is_file():
            raise SnugfitError(f"{shard} is missing, though {WEIGHTS_INDEX} lists it.")
    return shards


def model_identity(folder: Path) -> str:
    """A digest of the config, the tokenizer and every byte of the weights, wherever they lie."""
    config = read_json(folder / CONFIG)
    settings = {key: config[key] for key in config.keys() - _COSMETIC_CONFIG_KEYS}
    files = [*weight_files(folder), *folder.glob("tokenizer.json")]
    with ThreadPoolExecutor(4) as pool:
        digests = list(pool.map(_file_digest, files))
    return hashlib.sha256(json.dumps([settings, digests], sort_keys=True).encode()).hexdigest()


def _file_digest(path: Path) -> str:
    path = path.resolve()
    if path.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", path.name):
        return path.name  # the hub's cache names a large file by its SHA-256
    status = path.stat()
    stamp = f"{path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(stamp)).hexdigest()
    with suppress(OSError):
        if len(digest := note.read_text()) == 64:
            return digest
    try:
        with path.open("rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
    except OSError as error:
        raise unreadable(path, error) from error
    if status.st_size >= _REMEMBER_DIGESTS_FROM_BYTES:
        with suppress(OSError):  # without a writable cache, the file is read again next time
            note.parent.mkdir(parents=True, exist_ok=True)
            note.write_text(digest)
    return digest


def cache_folder() -> Path:
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.environ.get("LOCALAPPDATA") or usual)
    return Path(os.environ.get("SNUGFIT_CACHE") or home / "snugfit").expanduser()


def _shard_names(index: Path) -> list[str]:
    places = read_json(index).get("weight_map")
    names = list(places.values()) if isinstance(places, dict) else []
    if not names or not all(isinstance(name, str) and Path(name).name == name for name in names):
        raise SnugfitError(f"{index}: weight_map should map tensors to files in the same folder.")
    return sorted(set(names))


def _no_safetensors(model: str, files: set[str]) -> SnugfitError:
    if pickles := sorted(name for name in files if name.endswith((".bin", ".pt", ".pth"))):
        return SnugfitError(
            f"{model} has only pickled weights ({pickles[0]}), which can run code when loaded; "
            "convert them to safetensors."
        )
    return SnugfitError(f"{model} has no weights: expected {WEIGHTS} or {WEIGHTS_INDEX}.")


def _cached(name: str, revision: str | None, weights: bool) -> Path | None:
    """Read the cache's layout directly: importing the hub's HTTP client slows every start."""
    from huggingface_hub import constants

    repository = Path(constants.HF_HUB_CACHE) / f"models--{name.replace('/', '--')}"
    reference = repository / "refs" / (revision or "main")
    commit = reference.read_text().strip() if reference.is_file() else revision
    if not commit:
        return None
    folder = repository / "snapshots" / commit
    has_adapter = (folder / ADAPTER_CONFIG).is_file() and (folder / ADAPTER_WEIGHTS).is_file()
    if has_adapter and not (
        _is_quantized(folder) and has_weights(ModelSource(name, folder, commit))
    ):
        return folder
    if not all((folder / file).is_file() for file in SMALL_FILES[-2:]):
        return None
    if weights:
        try:
            weight_files(folder)
        except SnugfitError:
            return None
    return folder


def _is_quantized(folder: Path) -> bool:
    """Nothing can be merged into such a model, so an adapter beside it is part of it."""
    return (folder / CONFIG).is_file() and "quantization_config" in read_json(folder / CONFIG)


def _may_lack_tokenizer(folder: Path) -> bool:
    known = folder / RECORD, folder / "tokenizer.json", _mark_of_absence(folder, "tokenizer.json")
    return (folder / ADAPTER_WEIGHTS).is_file() and not any(path.exists() for path in known)


def _mark_of_absence(folder: Path, file: str) -> Path:
    """The empty file by which the hub's cache remembers that a commit has no such file."""
    return folder.parents[1] / ".no_exist" / folder.name / file


def _download(name: str, revision: str | None, weights: bool) -> Path:
    from huggingface_hub import HfApi, hf_hub_download
    from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars

    def fetch(file: str) -> Path:
        return Path(hf_hub_download(name, file, revision=revision))

    if not log.isEnabledFor(logging.INFO) and not are_progress_bars_disabled():
        disable_progress_bars()
    try:
        listing = HfApi().model_info(name, revision=revision, timeout=_HUB_TIMEOUT_SECONDS)
        files = {sibling.rfilename for sibling in listing.siblings or ()}
        if RECORD in files:
            fetch(RECORD)
        is_whole = CONFIG in files and files & {WEIGHTS, WEIGHTS_INDEX}
        if ADAPTER_WEIGHTS in files and not is_whole:
            for file in (*SMALL_FILES, ADAPTER_WEIGHTS):
                if file in files and file != CONFIG:
                    fetch(file)
            folder = fetch(ADAPTER_CONFIG).parent
            for file in {WEIGHTS, WEIGHTS_INDEX, "tokenizer.json"} - files:
                with suppress(OSError):  # without a writable cache, the hub is asked again
                    _mark_of_absence(folder, file).parent.mkdir(parents=True, exist_ok=True)
                    _mark_of_absence(folder, file).touch()
            return folder
        if CONFIG not in files:
            raise SnugfitError(f"{name} is not a Hugging Face model: it has no {CONFIG}.")
        if weights and not files & {WEIGHTS, WEIGHTS_INDEX}:
            raise _no_safetensors(name, files)
        log.info("Downloading %s%s.", "" if weights else "the config and tokenizer of ", name)
        folder = [fetch(file) for file in SMALL_FILES if file in files][-1].parent
        if ADAPTER_WEIGHTS in files and _is_quantized(folder):
            fetch(ADAPTER_WEIGHTS)
            fetch(ADAPTER_CONFIG)
        if weights:
            shards = [WEIGHTS] if WEIGHTS in files else _shard_names(fetch(WEIGHTS_INDEX))
            for shard in shards:
                fetch(shard)
        return folder
    except SnugfitError:
        raise
    except Exception as error:  # the client's HTTP library, and so its errors, vary by release
        raise SnugfitError(_explain(name, revision, error)) from error


def _explain(name: str, revision: str | None, error: Exception) -> str:
    from huggingface_hub import errors

    status = getattr(getattr(error, "response", None), "status_code", None)
    if isinstance(error, errors.GatedRepoError):
        return f"{name} is gated: accept its terms on its hub page, then run `hf auth login`."
    if isinstance(error, errors.RevisionNotFoundError):
        return f"{name} has no revision {revision} on the hub."
    if status in (401, 403, 404) or isinstance(error, errors.HFValidationError):
        return (
            f"Model {name!r} not found: no such folder, and the hub does not offer it; "
            "check the name, or run `hf auth login` if it is private."
        )
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EACCES, errno.EROFS):
        return f"Cannot store {name}: {error.strerror}; set HF_HOME to another folder."
    cause = str(error).partition("\n")[0] or type(error).__name__
    if isinstance(error, errors.OfflineModeIsEnabled):
        cause = "HF_HUB_OFFLINE is set"
    return (
        f"{name} is neither a folder nor downloaded, and the hub cannot be reached ({cause}); "
        "check the network, or give a local folder."
    )
