"""How an output compared with its source."""

from collections.abc import Iterator

from snugfit.inference.fidelity import Check


def describe_check(check: Check) -> Iterator[str]:
    yield (
        f"Read back, over {check.tokens} tokens: KL {check.kl:.2g} from the source, the same next "
        f"token in {check.top1_agreement:.1%}, logits within {check.max_logit_difference:.2g}."
    )
    if check.base_kl is not None:
        yield f"The base without the adapter is at KL {check.base_kl:.2g}."
    if check.fine_tune_kept is not None:
        yield f"It keeps about {min(check.fine_tune_kept, 1):.0%} of the fine-tune."
