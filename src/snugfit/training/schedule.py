"""The learning rate at each step."""

import math

from snugfit.options import Schedule


def rate_factor(schedule: Schedule, done: int, warmup: int, steps: int | None) -> float:
    """The share of the peak rate for the step after `done` others. No step of a run gets zero."""
    if done < warmup:
        return (done + 1) / warmup
    if schedule == "constant" or steps is None:
        return 1.0
    progress = min(1.0, (done - warmup) / max(1, steps - warmup))
    return 1 - progress if schedule == "linear" else (1 + math.cos(math.pi * progress)) / 2
