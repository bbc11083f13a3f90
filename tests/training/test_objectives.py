"""A new objective brings rows and a loss, and gets batching, metrics and resuming from the loop."""

import json
import signal

import pytest
import torch

import snugfit
from snugfit.training.objectives import Objective

pytestmark = pytest.mark.slow

ROWS = [
    {"prompt": f"item {n}", "response": answer * (1 + n)} for n in range(6) for answer in ("y", "n")
]


class Pairs:
    def __init__(self, examples):
        self.examples = examples
        self.lengths = examples.lengths.reshape(-1, 2).sum(1)
        self.trained_lengths = examples.trained_lengths.reshape(-1, 2).sum(1)

    def __len__(self):
        return len(self.lengths)

    def subset(self, indices):
        return self.examples.subset([2 * i + side for i in indices for side in (0, 1)])


class Preference(Objective):
    """The first answer of each pair should be the likelier."""

    def rows(self, examples):
        return Pairs(examples)

    def losses(self, model, batch):
        lengths = torch.tensor([span.length for span in batch.spans])
        owners = torch.repeat_interleave(lengths)[batch.loss_rows]
        sums = torch.zeros(len(lengths)).index_add(0, owners, model.token_losses(batch))
        margins = sums[1::2] - sums[::2]
        return torch.nn.functional.softplus(-margins), {"wins": (margins > 0).float()}


def test_pairs_train_alike_in_any_micro_batches_and_across_a_stop(
    tiny_model, tmp_path, monkeypatch
):
    monkeypatch.setattr("snugfit.training.job.Supervised", Preference)
    step = snugfit.Trainer.step

    def train(name, **options):
        options |= {"epochs": 2, "batch_size": 3, "lr": 0.003, "precision": "fp32", "samples": 0}
        snugfit.finetune(tiny_model, ROWS, tmp_path / name, eval_data=ROWS, **options)
        lines = (tmp_path / name / "metrics.jsonl").read_text().splitlines()
        return [json.loads(line) for line in lines]

    whole = train("whole")
    assert (len(whole), whole[-1]["eval_wins"]) == (4, 1)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt, match="after step 1"):
        patch.setattr(
            snugfit.Trainer, "step", lambda *a: signal.raise_signal(signal.SIGTERM) or step(*a)
        )
        train("split", micro_batch=2)
    for ours, expected in zip(train("split", micro_batch=2, resume=True), whole, strict=True):
        for key in ("loss", "wins", "tokens"):
            assert ours[key] == pytest.approx(expected[key], abs=1e-3)
