import json

import pytest

import snugfit


@pytest.fixture
def rows():
    """Sorted by answer, and of very uneven lengths."""
    return [{"prompt": f"item {n}", "response": "ab"[n // 12] * (1 + n % 4 * 9)} for n in range(24)]


@pytest.fixture
def data(tmp_path, rows):
    path = tmp_path / "data.jsonl"
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


@pytest.fixture
def tune(tiny_model, data, tmp_path):
    """Runs `finetune` with quick settings, into a folder of this name."""

    def run(name="run", **options):
        quick = {"model": tiny_model, "data": data, "steps": 4, "rank": 4, "lr": 0.01, "samples": 0}
        return snugfit.finetune(output=tmp_path / name, **quick | options)

    return run


@pytest.fixture
def outcome(tmp_path):
    """A run's weights, and those of its metrics that do not depend on the clock."""

    def read(name):
        folder = tmp_path / name
        metrics = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
        for row in metrics:
            del row["seconds"], row["memory_bytes"]
        return b"".join(path.read_bytes() for path in sorted(folder.glob("*.safetensors"))), metrics

    return read


@pytest.fixture
def before_step(monkeypatch):
    """Arranges for `action()` to be called once, as the given step begins."""

    def arrange(number, action):
        step, pending = snugfit.Trainer.step, [action]

        def watched(trainer, micro_batches):
            if trainer.steps_done + 1 == number and pending:
                pending.pop()()
            return step(trainer, micro_batches)

        monkeypatch.setattr(snugfit.Trainer, "step", watched)

    return arrange
