import random

import pytest

WORDS = [
    "the",
    "a",
    "cat",
    "dog",
    "sat",
    "ran",
    "on",
    "under",
    "mat",
    "tree",
    "and",
    "then",
    "quickly",
    "slept",
    "ate",
    "fish",
    "12",
    "407",
]


@pytest.fixture(scope="session")
def prose():
    """Rows of seeded nonsense, in which some bytes follow others."""
    draw = random.Random(0)
    return [{"text": " ".join(draw.choices(WORDS, k=40))} for _ in range(24)]
