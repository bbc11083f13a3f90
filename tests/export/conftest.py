import pytest
from exporting import ROWS
from tiny_models import save_tiny_model

import snugfit


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """Tied, and of widths that every block size divides."""
    folder = tmp_path_factory.mktemp("base")
    return save_tiny_model(folder, intermediate_size=192, tie_word_embeddings=True)


@pytest.fixture(scope="session")
def train(tmp_path_factory):
    def train(model, **options):
        folder = tmp_path_factory.mktemp("run")
        settings = {"steps": 3, "lr": 5e-3, "precision": "fp32", "eval_fraction": 0} | options
        snugfit.finetune(model, ROWS, folder, **settings)
        return folder

    return train


@pytest.fixture(scope="session")
def qlora(base, train):
    return train(base, method="qlora")
