"""A run in every format, loaded by the tool that serves it, against Snugfit's own logits.

    python benchmarks/export.py RUN TEST_FILE [--prompts 20]

The run must have an adapter, and llama.cpp's programs must be on PATH.
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

import harness
import numpy as np
import torch
from harness import row, snugfit, table
from peft import PeftModel
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from exporting import free_port, llama_ids, llama_logits, our_logits, serving
from tiny_models import peer_logits

from snugfit.data import DataColumns, load_examples
from snugfit.inference.engine import Sampling, complete
from snugfit.model.opening import open_model

TEXTS = {  # model-written
    "English": "It's 12:45, and the naïve café owner won't pay $1,234.50.\n\n  Why   not?",
    "Chinese": "今天天气很好。我们去公园散步吧!",
    "code": "def f(x):\n\tif x >= 10:\r\n        return {'a': [x, 0x1F]}  # done\n",
    "emoji": "🙂 👩‍👩‍👧 🇫🇷❤️",
}


def load(folder: Path | str, **options: Any) -> Any:
    peer = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, device_map="cpu", **options
    )
    for module in peer.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False  # or it computes in bf16
    return peer


def report(name: str, ours: torch.Tensor, theirs: torch.Tensor) -> None:
    first, second = ours.double().log_softmax(1), theirs.double().log_softmax(1)
    kl = float((first.exp() * (first - second)).sum(1).mean())
    same = float((ours.argmax(1) == theirs.argmax(1)).float().mean())
    row(name, f"{float((ours - theirs).abs().max()):.1e}", f"{kl:.1e}", f"{same:.1%}")


@torch.no_grad()
def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("run")
    parser.add_argument("test")
    parser.add_argument("--prompts", type=int, default=20)
    arguments = parser.parse_args()
    harness.start(arguments, "transformers", "peft", "bitsandbytes", "compressed-tensors")
    run = open_model(arguments.run)
    tokenizer = run.tokenizer()
    pool = load_examples(arguments.test, tokenizer, DataColumns(), 512)
    chosen = np.random.default_rng(0).permutation(len(pool))[: arguments.prompts]
    examples = [pool[int(i)] for i in chosen]
    few = examples[:4]
    scratch = tempfile.TemporaryDirectory()
    folder = Path(scratch.name)

    def export(source: Path | str, kind: str, *options: str, name: str = "out") -> Path:
        snugfit("export", source, "-o", folder / name, "--format", kind, "--overwrite", *options)
        return folder / name

    table(["export", "largest difference of logits", "KL", "same next token"])
    ours = our_logits(arguments.run, few)
    for kind, dtype in (
        ("hf", "fp32"),
        ("hf", "auto"),
        ("pytorch", "fp32"),
        ("bitsandbytes", "fp32"),
        ("bitsandbytes", "auto"),
    ):
        peer = load(export(arguments.run, kind, "--dtype", dtype))
        report(f"{kind}, {dtype}", ours, peer_logits(peer, few))
    nf4 = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_use_double_quant=True
    )
    base = load(run.base.folder, **({"quantization_config": nf4} if run.rounds_base else {}))
    report(
        "peft",
        ours,
        peer_logits(PeftModel.from_pretrained(base, export(arguments.run, "peft")), few),
    )
    for scheme in (("--type", "int4"), ("--type", "int8"), ("--method", "dynamic")):
        small, kind = folder / "quantized", "compressed-tensors"
        snugfit(
            "quantize", arguments.run, "-o", small, "--overwrite", "--for-export", kind, *scheme
        )
        theirs = peer_logits(load(export(small, kind)), few)
        report(f"{kind}, {scheme[1]}", our_logits(small, few), theirs)
    file = export(arguments.run, "gguf", name="model.gguf")
    prompts = [tokenizer.prompt_and_answer(each)[0] for each in examples]
    theirs = [llama_logits(file, tokenizer.decode(each.ids[:-1]))[1] for each in few[:4]]
    ends = np.cumsum([len(each.ids) for each in few]) - 2
    report("gguf, F16 (last tokens)", ours[ends], torch.stack(theirs))

    print()
    for name, text in TEXTS.items():
        same = llama_ids(file, text) == tokenizer.backend.with_bos(
            tokenizer.backend.encode([("", text)])[0]
        )
        print(f"{name}: llama.cpp's ids are {'the same' if same else 'DIFFERENT'}")
    answers = complete(run.load("fp32"), prompts, tokenizer.stop_ids, Sampling(max_new_tokens=64))
    opening, _, closing = tokenizer.decode(tokenizer.encode_prompt("MARK")).partition("MARK")
    port, same, stopped = free_port(), 0, 0
    command = ["llama-server", "-m", file, "-t", "1", "-c", "1024", "--port", str(port), "--jinja"]
    with serving([*command, "--host", "127.0.0.1"], port, "/health") as post:
        for prompt, answer in zip(prompts, answers, strict=True):
            question = tokenizer.decode(prompt).removeprefix(opening).removesuffix(closing)
            messages = [{"role": "user", "content": question}]
            reply = post("/v1/chat/completions", messages=messages, temperature=0, max_tokens=64)
            same += reply["choices"][0]["message"]["content"] == tokenizer.decode(answer.ids)
            stopped += reply["choices"][0]["finish_reason"] == "stop"
    print(
        f"Of {len(prompts)} chats, llama-server gave our greedy answer in {same}, and stopped by "
        f"itself in {stopped} (Snugfit in {sum(each.stopped for each in answers)})."
    )
    scratch.cleanup()


if __name__ == "__main__":
    main()
