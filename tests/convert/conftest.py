import functools

import pytest
from convertible_models import save_model

import snugfit


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    """A tiny model of a family, made once. Read-only."""

    @functools.cache
    def make(family="llama", **settings):
        return save_model(tmp_path_factory.mktemp(family), family, **settings)

    return make


@pytest.fixture
def converted(tmp_path):
    """Converts a source into a fresh folder, which it returns."""
    made = []

    def convert(source, to="megatron", **options):
        made.append(tmp_path / f"{to}-{len(made)}")
        snugfit.convert(source, made[-1], to=to, **options)
        return made[-1]

    return convert
