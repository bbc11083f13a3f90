"""Checking that rounding the base of a fine-tuned model does not undo the fine-tune."""

import dataclasses

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.inference.fidelity import (
    SAMPLE_TOKENS,
    divergence,
    log_probabilities,
    logits_of,
    sample_of,
)
from snugfit.options.method import asked_bits
from snugfit.progress import log
from snugfit.training.batches import shuffled_batches
from snugfit.training.job import FinetuneJob

_MOST_NATS = 0.05


def with_harmless_base(job: FinetuneJob) -> FinetuneJob:
    """Where the default 8 bits would change the model, the base is left as it is stored."""
    start, bits, options = job.start, job.base_bits, job.options
    if not (harm := job.group.broadcast(_harm(job))):
        return job
    if start.rounds_base:
        raise SnugfitError(
            f"{start.name} was trained on a 4-bit base, and on another {harm}; leave out "
            "--method and --base-bits, or merge it with `snugfit export` and train that."
        )
    if bits == 8 and not asked_bits(options.method, options.base_bits):
        precision = ops.choose_precision(options.precision, job.device, quantized=False)
        why = f"as in 8 bits {harm}"
        job = dataclasses.replace(job, why_these_bits=why, checks_precision=False)
        return job.refitted(16, precision)
    raise SnugfitError(
        f"The base would be held in {bits} bits, {job.why_these_bits}, which changes "
        f"{start.name}: {harm}. Use --base-bits {2 * bits}, or calibrate the {bits} bits with "
        "`snugfit quantize --method gptq` and train its output."
    )


def _harm(job: FinetuneJob) -> str | None:
    start, bits = job.start, job.base_bits
    is_foreign = start.adapter and start.precision == "auto"  # its base may well have been NF4
    is_as_it_was = bits == start.base_bits or (bits >= 16 and not start.rounds_base)
    if not start.is_fine_tuned or start.prequantized or is_foreign or is_as_it_was:
        return None
    log.info("Checking %s on a base of %d bits.", start.name, bits)
    order = next(shuffled_batches(len(job.data.train), SAMPLE_TOKENS, job.options.seed))
    batch = sample_of(job.data.train.subset(order), SAMPLE_TOKENS, job.device)
    logits = logits_of(start, batch), logits_of(start, batch, bits)
    own, new = (-float(log_probabilities(each, batch).mean()) for each in logits)
    if new > own + _MOST_NATS:
        return f"its loss would rise from {own:.2f} to {new:.2f}"
    # On data of another kind the loss need not rise, though the fine-tune is gone.
    kl = divergence(*logits)
    return f"it would be at KL {kl:.2f} from itself" if kl > _MOST_NATS else None
