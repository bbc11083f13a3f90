"""The loss of a model that is to imitate another."""

import torch
from torch import Tensor

from snugfit.model.base import LanguageModel
from snugfit.model.batch import Batch

_LOGITS_AT_ONCE = 1 << 23


def divergences(student: LanguageModel, teacher: LanguageModel, batch: Batch) -> Tensor:
    """KL(teacher ‖ student) at each trained token. No more than a few rows of logits ever exist."""
    student.check_ids(batch.ids)
    with torch.no_grad():
        wanted = teacher.hidden(batch)[batch.loss_rows]
    hidden = student.hidden(batch).index_select(0, batch.loss_rows)
    step, losses = max(1, _LOGITS_AT_ONCE // student.info.vocab_size), []
    for rows, targets in zip(hidden.split(step), wanted.split(step), strict=True):
        free = rows.detach().requires_grad_()
        with torch.enable_grad():
            logits = student.head_logits(free)
        with torch.no_grad():
            theirs, ours = teacher.head_logits(targets).log_softmax(1), logits.log_softmax(1)
            chances = theirs.exp()
            loss = theirs.sub_(ours).mul_(chances).sum(1)
        [slope] = torch.autograd.grad(logits, free, ours.exp_().sub_(chances))
        losses.append(loss + ((rows - free.detach()) * slope).sum(1))  # zero, with that gradient
    return torch.cat(losses)
