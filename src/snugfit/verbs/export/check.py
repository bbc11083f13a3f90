"""Reading an export back, and measuring how far it is from its source."""

import dataclasses
import math
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from snugfit.errors import SnugfitError
from snugfit.model import Batch, read_outline
from snugfit.ops.specs import Span
from snugfit.progress import log
from snugfit.verbs.export.target import Source, Target, logits_of

# Model-written. A run's own samples come first, as that is where its adapter matters.
_PAIRS = (
    ("What is the capital of France?", "The capital of France is Paris, on the Seine."),
    ("Write a Python function that adds two numbers.", "def add(a, b):\n    return a + b"),
    ("A box holds 12 pens. How many are in 3 boxes?", "3 boxes hold 3 * 12 = 36 pens."),
    ("Say sorry for a late parcel.", "We are sorry that your parcel is late. It arrives today."),
)
_MOST_PAIRS, _MOST_TOKENS = 4, 64
_FAULT_KL = 0.1  # rounding to 16 bits costs a hundredth of this
_NEGLIGIBLE_KL = 1e-8


@dataclass(frozen=True)
class Check:
    tokens: int
    kl: float  # KL(source ‖ export), in nats a token
    top1_agreement: float
    max_logit_difference: float
    base_kl: float | None  # KL(source ‖ the base without its adapter)


def check_export(target: Target, path: Path, device: torch.device) -> Check:
    stored, batch = target.source.stored, _prompts(target.source, device)
    log.info("Reading the export back.")
    wanted, found = logits_of(stored, batch), target.logits(path, batch)
    kl = _divergence(wanted, found)
    if not math.isfinite(kl) or (target.is_faithful and kl > _FAULT_KL):
        raise SnugfitError(
            f"The export does not behave like {stored.name} (KL {kl:.3g}), so it was not kept; "
            "try --dtype fp32, or --no-verify to keep it all the same."
        )
    check = Check(
        tokens=batch.tokens,
        kl=kl,
        top1_agreement=float((wanted.argmax(1) == found.argmax(1)).float().mean()),
        max_logit_difference=float((wanted - found).abs().max()),
        base_kl=None,
    )
    del found
    if not stored.adapter or stored.outline != read_outline(stored.base.folder):  # it added tokens
        return check
    base_kl = _divergence(wanted, logits_of(dataclasses.replace(stored, adapter=None), batch))
    if kl > max(base_kl / 2, _NEGLIGIBLE_KL):
        target.note(
            f"The export's error (KL {kl:.2g}) is of the size of the fine-tune itself (KL "
            f"{base_kl:.2g}), which may be lost in it; use a wider --dtype, or keep the "
            "adapter apart."
        )
        log.warning("%s", target.notes[-1])
    return dataclasses.replace(check, base_kl=base_kl)


def _prompts(source: Source, device: torch.device) -> Batch:
    codec, record = source.codec, source.stored.record
    samples = (record.results or {}).get("samples", []) if record else []
    pairs = [*((each["prompt"], each["expected"]) for each in samples), *_PAIRS][:_MOST_PAIRS]
    most = min(_MOST_TOKENS, source.stored.outline.context_length or _MOST_TOKENS)
    sequences = []
    for prompt, answer in pairs:
        ids = codec.encode_prompt(prompt)[-(3 * most // 4) :]
        sequences.append((ids + codec.tokenizer.encode([(prompt, answer)])[0])[:most])
    flat = torch.tensor([token for ids in sequences for token in ids])
    none = flat[:0].to(device)
    return Batch(flat, tuple(Span(len(ids)) for ids in sequences), none, none)


def _divergence(wanted: Tensor, found: Tensor) -> float:
    total = 0.0
    for pair in zip(wanted.split(16), found.split(16), strict=True):
        first, second = (rows.cpu().double().log_softmax(1) for rows in pair)
        total += float((first.exp() * (first - second)).sum())
    return abs(total) / len(wanted)
