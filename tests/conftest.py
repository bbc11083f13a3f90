import pytest
from tiny_models import save_tiny_model


@pytest.hookimpl(tryfirst=True)  # before `-m` selects
def pytest_collection_modifyitems(items):
    for item in items:
        if "from_hub" in item.fixturenames:
            item.add_marker(pytest.mark.network)
    # The longest go first, so that no worker is left to finish one alone.
    items.sort(key=lambda item: item.path.name not in ("test_builds.py", "test_simulated_gpu.py"))


@pytest.fixture(scope="session", autouse=True)
def _session_cache(tmp_path_factory):
    """Keeps fixtures wider than one test out of the user's cache too."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _fresh_cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("SNUGFIT_CACHE", str(tmp_path_factory.mktemp("cache")))


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """A random two-layer Llama with a byte-level tokenizer and no chat template. Read-only."""
    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(params=["native", "reference"])
def each_backend(request, monkeypatch):
    """Runs a test on the best kernels that the machine has, and on plain PyTorch."""
    if request.param == "reference":
        monkeypatch.setenv("SNUGFIT_ISA", "reference")
