"""Our 4-bit GGUF against llama-quantize's with an importance matrix, by llama-perplexity.

    python benchmarks/export_gguf.py CALIBRATION_TEXT TEST_TEXT [--chunks 20] [--keep FOLDER]

Both sides calibrate on the same file, which is cut to `--tokens`. llama.cpp's programs must be on
PATH. For some types its default mix widens a few tensors; ours is then held to that file's size.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import gguf
import harness
from harness import SMALL, row, snugfit, table

from snugfit.model.opening import open_model

THREADS = os.environ.get("OMP_NUM_THREADS", str(os.cpu_count()))
LABELS = r"Mean PPL\(Q\)", r"Mean PPL\(base\)", r"Mean\s+KLD"
OURS = {"IQ4_NL": ["iq4_nl"], "Q4_0": ["int4"], "Q4_1": ["int4", "--asymmetric"]}


def llama(name: str, *words: object) -> str:
    command = [f"llama-{name}", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode:
        sys.exit(f"llama-{name} failed:\n{done.stderr[-3000:]}")
    return done.stdout + done.stderr


def figure(label: str, text: str) -> str:
    value, error = re.search(rf"{label}\s*[:=]\s*([\d.]+)\s*(?:±|\+/-)\s*([\d.]+)", text).groups()
    digits = 2 if float(value) > 1 else 4
    return f"{float(value):.{digits}f} ± {float(error):.{digits}f}"


def block_bits(file: Path) -> float:
    tensors = [t for t in gguf.GGUFReader(file).tensors if "blk" in t.name and len(t.shape) == 2]
    return 8 * sum(t.n_bytes for t in tensors) / sum(t.n_elements for t in tensors)


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("calibration", type=Path)
    parser.add_argument("test")
    parser.add_argument("--model", default=SMALL)
    parser.add_argument("--tokens", type=int, default=32_768)
    parser.add_argument("--chunks", type=int, default=20)
    parser.add_argument("--types", nargs="+", default=list(OURS), choices=OURS)
    parser.add_argument("--keep", help="a folder for the files, which a later call uses again")
    arguments = parser.parse_args()
    harness.start(arguments, "gguf")
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(arguments.keep or temporary)
        text, f16, matrix, logits = (
            folder / x for x in ("text.txt", "f16.gguf", "i.gguf", "logits")
        )
        common = "-c", 512, "-t", THREADS
        scoring = *common, "-f", arguments.test, "--chunks", arguments.chunks
        scoring += "--kl-divergence-base", logits
        if not logits.exists():
            snugfit("export", arguments.model, "-o", f16, "--overwrite")
            tokenizer = open_model(arguments.model).tokenizer()
            whole = arguments.calibration.read_text(encoding="utf-8")[: 10 * arguments.tokens]
            ids = tokenizer.backend.encode([("", whole)])[0][: arguments.tokens]
            text.write_text(tokenizer.decode(ids), encoding="utf-8")
            llama("imatrix", "-m", f16, "-f", text, "-o", matrix, "--no-ppl", *common)
            llama("perplexity", "-m", f16, *scoring)

        def score(name: str, file: Path) -> None:
            output = llama("perplexity", "-m", file, *scoring, "--kl-divergence")
            figures = (figure(label, output) for label in LABELS)
            row(name, f"{file.stat().st_size:,}", f"{block_bits(file):.3f}", *figures)

        table(["file", "bytes", "bits in the blocks", "perplexity", "of F16", "KL from F16"])
        for kind in arguments.types:
            theirs, ours, model = (folder / f"{kind}{end}" for end in ("-llama.gguf", ".gguf", ""))
            llama("quantize", "--imatrix", matrix, f16, theirs, kind, THREADS)
            score(f"{kind}, llama-quantize", theirs)
            options = ["--for-export", "gguf", "--embeddings", "int8", "--type", *OURS[kind]]
            if (bits := block_bits(theirs)) % 0.5:
                options += ["--bits-per-weight", bits]
            options += ["--data", text, "--calibration-tokens", arguments.tokens]
            snugfit("quantize", arguments.model, "-o", model, "--overwrite", *options)
            snugfit("export", model, "-o", ours, "--overwrite")
            score(f"{kind}, Snugfit", ours)


if __name__ == "__main__":
    main()
