"""What quantizing costs, for Snugfit and its peers, all scored by `snugfit eval`.

    python benchmarks/quantize.py DATA_FOLDER WORK_FOLDER --peer-python PYTHON [--only WORD...]

DATA_FOLDER has wikitext2/{valid,test}.txt and gsm8k/test.jsonl. All calibrate on 64 random
windows of 512 tokens. PYTHON has llmcompressor and torchao; llama.cpp's programs are on the PATH.
Models and scores are kept in WORK_FOLDER and used again. Only `qat` has a limit of time, so make
it on a quiet machine.
"""

import json
import math
import sys
from pathlib import Path
from typing import Any

import harness
import numpy as np
from contestants import folder_of
from harness import SMALL, output_of, row, snugfit, table

from snugfit.data import Tokenizer, load_examples

WINDOWS, LENGTH = 64, 512
TESTS = {"wikitext2/test.txt": 16, "gsm8k/test.jsonl": 48}
PEERS = {
    "bitsandbytes NF4": "bitsandbytes",
    "torchao int4, HQQ": "torchao",
    "llm-compressor GPTQ, groups of 32": "llm_compressor 32 symmetric",
    "llm-compressor GPTQ, asymmetric, groups of 64": "llm_compressor 64 asymmetric",
    "llama.cpp Q4_0": "llama_cpp Q4_0",
    "llama.cpp IQ4_NL": "llama_cpp IQ4_NL",
}
OURS = {
    "rtn int4": "--type int4",
    "rtn iq4_nl": "",
    "gptq iq4_nl, own text": "--method gptq",
    "gptq int4": "--type int4 --data VALID",
    "gptq uniform iq4_nl": "--data VALID",
    "gptq mixed": "--bits-per-weight 4.5 --data VALID",
    "qat int4": "--method qat --type int4 --steps STEPS --data VALID",
    "qat int4, rank 32": "--method qat --type int4 --steps STEPS --rank 32 --data VALID",
    "rtn int8": "--type int8",
    "dynamic int8": "--method dynamic",
}


def prepare(model: str, data: Path, work: Path) -> None:
    """A seeded draw of windows, as ids and as text."""
    work.mkdir(parents=True, exist_ok=True)
    if (work / "calibration.txt").exists():
        return
    tokenizer = Tokenizer.load(folder_of(model))
    examples = load_examples(data / "wikitext2/valid.txt", tokenizer, max_length=LENGTH)
    drawn = np.random.RandomState(0).permutation(len(examples) - 1)[:WINDOWS]
    windows = [examples[index].ids.tolist() for index in drawn]
    (work / "calibration.json").write_text(json.dumps(windows))
    (work / "calibration.txt").write_text("".join(map(tokenizer.decode, windows)), newline="")


def run_peer(python: str, words: str, model: str, work: Path, output: Path) -> dict[str, Any]:
    name, *settings = words.split()
    if name == "llama_cpp" and not (work / "original.gguf").exists():
        snugfit("export", model, "-o", work / "original.gguf", "--format", "gguf", "--no-verify")
    python = python if name in ("torchao", "llm_compressor") else sys.executable
    script = Path(__file__).with_name("quantizers.py")
    return output_of([python, script, name, folder_of(model), work, output, *settings])


def run_ours(words: str, model: str, data: Path, output: Path) -> dict[str, Any]:
    options = [data / "wikitext2/valid.txt" if word == "VALID" else word for word in words.split()]
    return snugfit("quantize", model, "-o", output, "--overwrite", *options)


def compare(model: str, arguments: Any) -> None:
    data, work = arguments.data, arguments.work / harness.short(model)
    prepare(model, data, work)
    folders = {name: work / "-".join(name.replace(",", "").split()) for name in PEERS | OURS}
    notes = {name: folder.with_name(f"{folder.name}.json") for name, folder in folders.items()}
    wanted = [name for name in folders if any(f"{name}$".count(word) for word in arguments.only)]
    for name in wanted:
        if not notes[name].exists():
            made = (
                run_peer(arguments.peer_python, PEERS[name], model, work, folders[name])
                if name in PEERS
                else run_ours(
                    OURS[name].replace("STEPS", arguments.steps), model, data, folders[name]
                )
            )
            notes[name].write_text(json.dumps(made))
    notes["original"] = work / "original.json"
    known = {name: json.loads(note.read_text()) for name, note in notes.items() if note.exists()}
    known = {"original": {"bits_per_weight": 16}} | known
    for test, limit in TESTS.items():
        # `dynamic` is about its activations, so it alone runs in int8.
        for precision in (arguments.precision, "int8"):
            new = [
                name
                for name in wanted
                if test not in known[name] and ("dynamic" in name) == (precision == "int8")
            ]
            if new and not arguments.no_scores:
                options = "--max-length", LENGTH, "--limit", limit
                options += () if precision == "int8" else ("--precision", precision)
                models = (folders[name] for name in new)
                scores = snugfit("eval", model, *models, "--data", data / test, *options)["models"]
                for name, score in zip(["original", *new], scores, strict=True):
                    known[name].setdefault(test, score)
                    notes[name].write_text(json.dumps(known[name]))

    table([harness.short(model), "bits", "perplexity", "KL", "GSM8K perplexity", "GSM8K KL"])
    for name, result in known.items():
        if TESTS.keys() <= result.keys():
            cells = [(f"{result[t]['perplexity']:.3f}", f"{result[t]['kl']:.4f}") for t in TESTS]
            row(name, f"{result['bits_per_weight']:.2f}", *cells[0], *cells[1])
    print()
    test = next(iter(TESTS))
    lost = {name: each[test]["loss_change"] for name, each in known.items() if test in each}
    for name in lost:
        if "int4" in name and name.startswith(("qat", "gptq")):
            share = 1 - lost[name] / lost.get("rtn int4", math.nan)
            minutes = known[name]["seconds"] / 60
            print(f"{name} wins back {share:.0%} of the loss that rtn adds, in {minutes:.0f} min")


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("work", type=Path)
    parser.add_argument("--peer-python", default=sys.executable)
    parser.add_argument("--models", nargs="+", default=[SMALL, "HuggingFaceTB/SmolLM2-360M"])
    parser.add_argument("--only", nargs="+", default=[""], help="parts of names; $ is the end")
    parser.add_argument("--precision", default="fp32", choices=["fp32", "bf16"])
    parser.add_argument("--steps", default="60", help="of qat")
    parser.add_argument("--no-scores", action="store_true", help="only make the models")
    arguments = parser.parse_args()
    harness.start(arguments, "transformers", "bitsandbytes")
    for model in arguments.models:
        compare(model, arguments)


if __name__ == "__main__":
    main()
