import random
from itertools import chain, islice

from snugfit.training.batches import shuffled_batches, split_by_count, split_by_tokens


def test_each_epoch_is_a_new_shuffle_of_everything_with_its_short_batch():
    batches = list(islice(shuffled_batches(50, 8, seed=0), 14))
    first, second = (list(chain(*batches[start : start + 7])) for start in (0, 7))
    assert [len(batch) for batch in batches[:7]] == [8] * 6 + [2]
    assert sorted(first) == sorted(second) == list(range(50))
    assert sorted(first) != first != second
    assert next(shuffled_batches(50, 8, seed=1)) != batches[0]


def test_the_order_can_be_entered_at_any_step():
    unbroken = list(islice(shuffled_batches(10, 4, seed=3), 12))
    for done in range(12):
        assert list(islice(shuffled_batches(10, 4, 3, done), 12 - done)) == unbroken[done:]


def test_micro_batches_hold_every_example_once_within_the_limit():
    draw = random.Random(0)
    for _ in range(500):
        lengths = [draw.randint(1, draw.choice([9, 150])) for _ in range(draw.randint(1, 30))]
        parts = split_by_tokens(lengths, 100)
        assert sorted(chain(*parts)) == list(range(len(lengths)))
        assert all(len(p) == 1 or 0 < sum(lengths[i] for i in p) <= 100 for p in parts)


def test_micro_batches_are_few_and_evenly_filled():
    assert [len(p) for p in split_by_tokens([130] * 8, 1024)] == [4, 4]
    assert split_by_tokens([512, 512], 1024) == [[0, 1]]
    assert split_by_count(5, 2) == [[0, 1], [2, 3], [4]]
