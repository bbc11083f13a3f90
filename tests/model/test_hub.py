"""Finding models, against a stand-in for the hub's client, or a closed port on this machine."""

import hashlib
import os
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors
from safetensors.torch import load_file, save_file
from tiny_models import edit_json, save_peft_adapter, save_tiny_model, save_tokenizer

import snugfit
from snugfit.errors import SnugfitError
from snugfit.files import hub as hub_module
from snugfit.files.hub import find_model, model_identity
from snugfit.files.run import read_record
from snugfit.model.opening import open_model

NAME, COMMIT = "maker/tiny", "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    remote = save_tiny_model(tmp_path / "remote", shard=True)
    for extra in ("pytorch_model.bin", "consolidated.safetensors", "model.py"):
        (remote / extra).touch()
    state = SimpleNamespace(remote=remote, fetched=[], error=None)
    repository = tmp_path / "cache" / "models--maker--tiny"

    def model_info(self, name, **options):
        if state.error:
            raise state.error
        return SimpleNamespace(
            siblings=[SimpleNamespace(rfilename=p.name) for p in remote.iterdir()]
        )

    def download(name, file, revision):
        for part in ("refs", f"snapshots/{COMMIT}"):
            (repository / part).mkdir(parents=True, exist_ok=True)
        (repository / "refs" / "main").write_text(COMMIT)
        state.fetched.append(file)
        return shutil.copy(remote / file, repository / "snapshots" / COMMIT)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr(huggingface_hub.HfApi, "model_info", model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return state


def test_only_needed_files_are_fetched_and_then_no_network_is_needed(hub):
    source = find_model(NAME, weights=False)
    assert (source.name, source.revision) == (NAME, COMMIT)
    assert "tokenizer.json" in hub.fetched and not any("model" in file for file in hub.fetched)
    assert find_model(NAME) == source
    unneeded = {path.name for path in hub.remote.iterdir()} - set(hub.fetched)
    assert unneeded == {"pytorch_model.bin", "consolidated.safetensors", "model.py"}
    hub.error = ConnectionError()
    assert find_model(NAME) == find_model(NAME, COMMIT) == source


def test_each_download_says_what_it_brings(hub, caplog):
    caplog.set_level("INFO", "snugfit")
    find_model(NAME, weights=False)
    find_model(NAME)
    assert caplog.messages == [
        f"Downloading the config and tokenizer of {NAME}.",
        f"Downloading {NAME}.",
    ]


def test_an_interrupted_download_is_completed(hub):
    shard = max(find_model(NAME).folder.glob("*.safetensors"))
    shard.unlink()
    find_model(NAME)
    assert shard.exists()


def test_the_run_that_downloads_a_base_model_sees_that_its_chat_tokens_are_untrained(hub, tmp_path):
    template = "{% for m in messages %}<|im_start|>{{ m.content }}<|im_end|>{% endfor %}"
    edit_json(hub.remote / "tokenizer_config.json", chat_template=template)
    for shard in hub.remote.glob("model-*.safetensors"):
        tensors = {name: each.clone() for name, each in load_file(shard).items()}
        if "lm_head.weight" in tensors:
            tensors["lm_head.weight"][2] = tensors["lm_head.weight"][1]
            save_file(tensors, shard)
    rows = [{"prompt": "sky", "response": "blue"}]
    assert snugfit.finetune(NAME, rows, dry_run=True).prompt_format == "chat"
    assert not any("model" in file for file in hub.fetched)
    snugfit.finetune(NAME, rows, tmp_path / "run", steps=1, samples=0)
    assert read_record(tmp_path / "run").prompt_format["kind"] == "plain"


def test_the_real_client_with_no_network_gives_one_line(tmp_path):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        endpoint = f"http://127.0.0.1:{closed.getsockname()[1]}"
        done = subprocess.run(
            [sys.executable, "-m", "snugfit", "info", NAME],
            env=os.environ | {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path)},
            capture_output=True,
            text=True,
            check=False,
        )
    [line] = done.stderr.splitlines()
    assert done.returncode == 1 and "cannot be reached" in line


def http_error(kind, status):
    response = SimpleNamespace(status_code=status, headers={}, request=None)
    return kind("several\nlines", response=response)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (http_error(errors.RepositoryNotFoundError, 401), "not found"),
        (http_error(errors.GatedRepoError, 403), "gated"),
        (ConnectionError("no route\nto host"), "cannot be reached"),
        (errors.OfflineModeIsEnabled(), "HF_HUB_OFFLINE"),
    ],
)
def test_each_failure_is_one_line(hub, error, message):
    hub.error = error
    with pytest.raises(SnugfitError, match=message) as raised:
        find_model(NAME)
    assert NAME in str(raised.value) and "\n" not in str(raised.value)


def test_a_repository_of_pickles_is_refused_before_any_download(hub):
    (hub.remote / "model.safetensors.index.json").unlink()
    with pytest.raises(SnugfitError, match="pickled"):
        find_model(NAME)
    assert not hub.fetched


def test_paths_that_are_not_models_never_reach_the_hub(hub, tmp_path):
    hub.error = AssertionError()
    for name, message in [
        (tmp_path / "absent", "no such folder"),
        ("./absent", "no such folder"),
        (tmp_path, "no config.json"),
        (hub.remote / "config.json", "is a file"),
    ]:
        with pytest.raises(SnugfitError, match=message):
            find_model(name)


def test_identity_follows_content_not_place(tiny_model, tmp_path, monkeypatch):
    monkeypatch.setattr(hub_module, "_REMEMBER_DIGESTS_FROM_BYTES", 0)
    copy, identity = shutil.copytree(tiny_model, tmp_path / "copy"), model_identity(tiny_model)
    edit_json(copy / "config.json", transformers_version="0")
    assert model_identity(copy) == model_identity(copy) == identity

    weights = copy / "model.safetensors"
    content = bytearray(weights.read_bytes())
    blob = tmp_path / "blobs" / hashlib.sha256(content).hexdigest()
    content[len(content) // 3] ^= 1
    weights.write_bytes(content)
    assert model_identity(copy) != identity

    blob.parent.mkdir()
    weights.unlink()
    weights.symlink_to(shutil.copy(tiny_model / "model.safetensors", blob))
    assert model_identity(copy) == identity
    edit_json(copy / "config.json", rms_norm_eps=0.1)
    assert model_identity(copy) != identity


def test_an_adapter_beside_a_quantized_base_is_fetched_with_it(hub):
    edit_json(hub.remote / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    for name in ("adapter_config.json", "adapter_model.safetensors"):
        (hub.remote / name).touch()
    assert (find_model(NAME, weights=False).folder / "adapter_model.safetensors").exists()
    assert list(find_model(NAME).folder.glob("model-*.safetensors"))


@pytest.fixture
def hub_adapter(hub, tiny_model):
    shutil.rmtree(hub.remote)
    save_peft_adapter(tiny_model, hub.remote)
    return hub


@pytest.mark.parametrize("where", ["folder", "hub", "cache"])
@pytest.mark.parametrize("kind", ["load_in_4bit", "load_in_8bit"])
def test_an_adapter_saved_with_its_quantized_bases_config_is_not_that_base(
    hub_adapter, tiny_model, kind, where
):
    hub, settings = hub_adapter, {"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}
    config = shutil.copy(tiny_model / "config.json", hub.remote)
    edit_json(config, quantization_config=settings | {kind: True})
    for path in hub.remote.iterdir() if where == "cache" else ():
        huggingface_hub.hf_hub_download(NAME, path.name, None)
    for weights in (False, True):
        stored = open_model(hub.remote if where == "folder" else NAME, weights=weights)
        assert stored.adapter and stored.base.folder == tiny_model.resolve()
        hub.error = ConnectionError()


@pytest.mark.parametrize("has_tokenizer", [True, False])
def test_an_adapter_that_peft_downloaded_gets_its_tokenizer(hub_adapter, caplog, has_tokenizer):
    hub = hub_adapter
    if has_tokenizer:
        save_tokenizer(hub.remote)
    for file in ("adapter_config.json", "adapter_model.safetensors"):
        huggingface_hub.hf_hub_download(NAME, file, None)
    for error, warns in ((ConnectionError(), True), (None, False), (ConnectionError(), False)):
        hub.error = error
        caplog.clear()
        folder = find_model(NAME).folder
        assert ("using its base's" in caplog.text) == warns
    assert (folder / "tokenizer.json").exists() == has_tokenizer
