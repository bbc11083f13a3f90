"""A real model's way through Snugfit, checked against Transformers and llama.cpp.

    python benchmarks/real_weights.py MODEL...

Each model is planned, trained for six steps on the example tickets, quantized with GPTQ and
exported. llama.cpp's programs must be on PATH.
"""

import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import harness
import numpy as np
import torch
from harness import row, snugfit, table

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exporting import llama_logits, our_logits
from tiny_models import load_peer, peer_logits

from snugfit.model.opening import open_model

TICKETS = Path(__file__).parents[1] / "examples/tickets.csv"
TEXT = "The capital of France is Paris, and in 1889 its best-known tower was"


def example(ids: np.ndarray) -> list[SimpleNamespace]:
    return [SimpleNamespace(ids=ids, trained=ids < 0)]


@torch.no_grad()
def measure(model: str, folder: Path) -> list[str]:
    stored = open_model(model)
    assert stored.info.native
    text = example(np.array(stored.tokenizer().backend.encode([("", TEXT)])[0]))
    peer = load_peer(stored.base.folder)
    theirs, parameters = peer_logits(peer, text), peer.num_parameters()
    del peer
    gap = (our_logits(model, text) - theirs).abs().max()
    assert snugfit("plan", model)["parameters"] == parameters

    run, small, file = folder / "run", folder / "small", folder / "small.gguf"
    tuning = "--steps 6 --batch-size 4 --lr 1e-3 --limit 32 --eval-fraction 0.125 --samples 0"
    tuned = snugfit("finetune", model, TICKETS, "-o", run, *tuning.split())
    snugfit("quantize", run, "-o", small, "--for-export", "gguf", "--calibration-tokens", 512)
    snugfit("export", small, "-o", file, "--no-verify")
    ids, theirs = llama_logits(file, TEXT)
    assert np.array_equal(ids, text[0].ids)
    ours, theirs = our_logits(small, text)[-1].log_softmax(0), theirs.log_softmax(0)
    return [
        f"{gap:.1e}",
        f"{tuned['eval_loss_before']:.2f} to {tuned['eval_loss_after']:.2f}",
        f"{(ours.exp() * (ours - theirs)).sum():.1e}",
    ]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("models", nargs="+")
    arguments = parser.parse_args()
    harness.start(arguments, "transformers")
    table(["model", "logits from Transformers'", "held-out loss", "KL of llama.cpp from Snugfit"])
    for model in arguments.models:
        with tempfile.TemporaryDirectory() as folder:
            row(harness.short(model), *measure(model, Path(folder)))


if __name__ == "__main__":
    main()
