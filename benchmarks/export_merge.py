"""Which base should a QLoRA adapter be merged into: the NF4 one that it saw, or the original?

    python benchmarks/export_merge.py RUN TEST_FILE [--examples 1000] [--text FILE]

Each model is scored on the same random examples of a file that the run never saw. `--text` also
scores raw text, which shows what the model keeps of its base's general ability.
"""

import tempfile
from pathlib import Path

import harness
import numpy as np
import torch
from harness import row, snugfit, table

from snugfit.data import DataColumns, Example, load_examples
from snugfit.model import Batch, LanguageModel
from snugfit.model.opening import open_model


@torch.no_grad()
def score(model: LanguageModel, examples: list[Example]) -> tuple[np.ndarray, np.ndarray]:
    """Each example's summed loss, and whether greedy decoding would give its answer exactly."""
    losses, exact = [], []
    for start in range(0, len(examples), 8):
        some = examples[start : start + 8]
        batch = Batch.pack(some)
        hidden = model.hidden(batch)[batch.loss_rows]
        counts = [int(each.trained[1:].sum()) for each in some]
        for rows, targets in zip(hidden.split(counts), batch.targets.split(counts), strict=True):
            logits = model.head_logits(rows)
            losses.append(
                float(torch.nn.functional.cross_entropy(logits, targets, reduction="sum"))
            )
            exact.append(bool((logits.argmax(1) == targets).all()))
    return np.array(losses), np.array(exact)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--examples", type=int, default=1000)
    parser.add_argument("--text")
    arguments = parser.parse_args()
    harness.start(arguments)
    run = open_model(arguments.run)
    pool = load_examples(arguments.test, run.tokenizer(), DataColumns(), 512)
    examples = [pool[int(i)] for i in np.random.default_rng(0).permutation(len(pool))]
    examples = examples[: arguments.examples]
    tokens = sum(int(each.trained[1:].sum()) for each in examples)
    text = arguments.text and load_examples(
        arguments.text, run.tokenizer(), DataColumns(), 512, False, 8
    )

    table(["model", "test loss", "against the run", "exact answers", "perplexity of the text"])
    first = None
    with tempfile.TemporaryDirectory() as folder:
        for into in (None, "quantized", "original"):
            path = Path(folder, into) if into else arguments.run
            if into:
                snugfit("export", arguments.run, "-o", path, "--merge-into", into, "--no-verify")
            model = open_model(path).load("fp32")
            losses, exact = score(model, examples)
            first = losses if first is None else first
            gap, error = (losses - first).sum(), (losses - first).std() * len(losses) ** 0.5
            windows = [text[i] for i in range(len(text))] if text else []
            predicted = sum(len(each.ids) - 1 for each in windows)
            row(
                f"merged into the {into} base" if into else "the run",
                f"{losses.sum() / tokens:.4f}",
                f"{gap / tokens:+.4f} ± {error / tokens:.4f}",
                f"{exact.mean():.1%}",
                f"{np.exp(score(model, windows)[0].sum() / predicted):.2f}" if windows else "",
            )


if __name__ == "__main__":
    main()
