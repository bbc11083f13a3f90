"""Training a fine-tuned model further must start from that model, and not from less."""

from snugfit.errors import SnugfitError
from snugfit.model.fidelity import (
    SAMPLE_TOKENS,
    divergence,
    log_probabilities,
    logits_of,
    sample_of,
)
from snugfit.progress import log
from snugfit.training.batches import shuffled_batches
from snugfit.verbs.finetune.plan import Plan

_MOST_NATS = 0.05


def refuse_harmful_rounding(plan: Plan) -> None:
    """Only 4 bits are tried: a base in 8 is as good as the stored one."""
    start, rounded = plan.start, plan.start.on_base(plan.base_bits)
    is_foreign = start.adapter and start.precision == "auto"  # its base may well have been NF4
    if not start.is_fine_tuned or is_foreign or rounded.rounds_base == start.rounds_base:
        return
    log.info("Checking %s on a base of %d bits.", start.name, plan.base_bits)
    order = next(shuffled_batches(len(plan.train), SAMPLE_TOKENS, plan.options.seed))
    batch = sample_of(plan.train.subset(order), SAMPLE_TOKENS, plan.device)
    logits = logits_of(start, batch), logits_of(rounded, batch)
    own, new = (-float(log_probabilities(each, batch).mean()) for each in logits)
    # On data of another kind the loss may happen to stay, though the fine-tune is gone.
    if abs(new - own) <= _MOST_NATS and (kl := divergence(*logits)) <= _MOST_NATS:
        return
    change = f"its loss would go from {own:.2f} to {new:.2f}"
    if abs(new - own) <= _MOST_NATS:
        change = f"it would be at KL {kl:.2f} from itself"
    if start.rounds_base:
        raise SnugfitError(
            f"{start.name} was trained on a 4-bit base, and on another {change}; leave out "
            "--method and --base-bits, or merge it with `snugfit export` and train that."
        )
    raise SnugfitError(
        f"The base would be held in 4 bits, {plan.why_these_bits}, which harms the fine-tune of "
        f"{start.name}: {change}. Use --base-bits 8, or calibrate the 4 bits with `snugfit "
        "quantize` and train its output."
    )
