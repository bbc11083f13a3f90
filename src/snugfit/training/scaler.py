"""Dynamic loss scaling, which keeps fp16 gradients between underflow and overflow."""

from dataclasses import dataclass

GROWTH_INTERVAL = 200


@dataclass
class LossScaler:
    # The trainer scales a sum of losses. For 256 tokens this is the usual 65,536 on their mean.
    scale: float = 256.0
    good_steps: int = 0

    def update(self, overflowed: bool) -> None:
        self.good_steps += 1
        if overflowed or self.good_steps == GROWTH_INTERVAL:
            self.scale *= 0.5 if overflowed else 2.0
            self.good_steps = 0
