"""Supervised fine-tuning: the cross-entropy of each trained token."""

from snugfit.model import Batch, LanguageModel
from snugfit.training.objectives import Losses, Objective


class Supervised(Objective):
    def losses(self, model: LanguageModel, batch: Batch) -> Losses:
        return model.token_losses(batch), {}
