"""Mixed-precision training of any module, one optimizer step at a time."""

import dataclasses
import math
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Generic, Literal, TypeVar

import torch
from torch import Tensor, nn

from snugfit import ops
from snugfit.errors import SnugfitError
from snugfit.options import Schedule
from snugfit.training import trainer_checkpoint as checkpoint
from snugfit.training.adamw import AdamW
from snugfit.training.distributed.process_group import ProcessGroup, is_sharded, local_shard
from snugfit.training.scaler import LossScaler
from snugfit.training.schedule import rate_factor

Batch = TypeVar("Batch")

MOST_SKIPS_IN_A_ROW = 20
_AUTOCAST = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16, "int8": None}


@dataclass(frozen=True)
class Step:
    """What one optimizer step saw. A value that was not finite is None."""

    loss: float | None
    grad_norm: float | None  # before clipping
    lr: float
    skipped: bool


class Trainer(Generic[Batch]):
    """AdamW on the parameters of `model` that require a gradient.

    `loss(batch)` returns one loss for each token or item, unreduced. A step minimises their mean
    over all of its micro-batches, so gradient accumulation does not change the update.

    The rate rises to `lr` over `warmup` steps; a cosine or linear schedule then takes it to zero
    at `steps`. `clip` is the largest gradient norm, and 0 is no limit.
    """

    def __init__(
        self,
        model: nn.Module,
        loss: Callable[[Batch], Tensor],
        *,
        lr: float,
        steps: int | None = None,
        schedule: Schedule = "constant",
        warmup: int = 0,
        weight_decay: float = 0.01,
        clip: float = 1.0,
        precision: Literal["auto", "fp32", "bf16", "fp16", "int8"] = "fp32",
    ) -> None:
        self._parameters = {name: p for name, p in model.named_parameters() if p.requires_grad}
        if not self._parameters:
            raise SnugfitError("The model has no parameter that requires a gradient.")
        if schedule not in typing.get_args(Schedule):
            raise SnugfitError(f"schedule must be cosine, linear or constant, not {schedule!r}.")
        if schedule != "constant" and not steps:
            raise SnugfitError(f"A {schedule} schedule needs `steps`, the length of the run.")
        if precision not in ("auto", *_AUTOCAST):
            raise SnugfitError(
                f"precision must be auto, {', '.join(_AUTOCAST)}, not {precision!r}."
            )
        if not all(0 <= value < math.inf for value in (lr, warmup, weight_decay, clip)):
            raise SnugfitError("lr, warmup, weight_decay and clip must be finite and at least 0.")

        self._model, self._loss, self._clip = model, loss, clip
        # In a larger group each process gives its own part of a step, which may be none. If FSDP
        # has sharded the model, each updates its own slices, and all need as many micro-batches.
        self.group = ProcessGroup()
        self.is_sharded = any(map(is_sharded, self._parameters.values()))
        self._rate = lambda done: lr * rate_factor(schedule, done, warmup, steps)
        self._device = next(iter(self._parameters.values())).device
        if precision == "auto":
            precision = ops.choose_precision("auto", self._device, False, trains_base=True)
        self._autocast_type = _AUTOCAST[precision]
        self._scaler = LossScaler() if precision == "fp16" else None

        # A 16-bit weight would round small updates away, so it is trained through an fp32 copy.
        self._copies = {
            name: p.detach().to(torch.promote_types(p.dtype, torch.float32)).contiguous()
            for name, p in self._parameters.items()
            if p.element_size() < 4 or not p.is_contiguous()
        }
        self._masters = self._local_weights() | self._copies
        self._optimizer = AdamW(self._masters, weight_decay)
        self.steps_done = 0
        self.steps_skipped = 0
        self._skips_in_a_row = 0

    def step(self, micro_batches: Iterable[Batch]) -> Step:
        """Take one optimizer step. If the loss or a gradient is not finite, skip and count it."""
        scale = self._scaler.scale if self._scaler else 1.0
        total, count, gradients = self._all_reduce(*self._accumulate(micro_batches, scale))
        if not count or not gradients:
            raise SnugfitError("This step has no loss that depends on a trained parameter.")
        unscale, lr = 1 / (scale * count), self._rate(self.steps_done)
        norm = self._norm(list(gradients.values())) * unscale
        shrink = (self._clip / (norm + 1e-6)).clamp(max=1) if self._clip else torch.ones_like(norm)
        self._optimizer.step(gradients, unscale * shrink, ~(total + norm).isfinite(), lr)
        self._copy_back()
        # The step's one wait for the device, once all of its work is queued.
        loss, size = torch.stack([total / count, norm]).tolist()
        skipped = not math.isfinite(loss + size)
        self._count(skipped)
        return Step(_finite(loss), _finite(size), lr, skipped)

    def evaluate(self, batches: Iterable[Batch]) -> float:
        """The mean loss over `batches`. Training goes on as if this had not been called."""
        modes = [(module, module.training) for module in self._model.modules()]
        random_state = self._random_state()
        total, count = 0.0, 0
        self._model.eval()
        try:
            with torch.no_grad():
                for batch in batches:
                    losses = self._losses(batch)
                    total, count = total + losses.sum().item(), count + losses.numel()
        finally:
            for module, training in modes:
                module.training = training
            self._set_random_state(random_state)
        if self.is_sharded:
            typing.cast(Any, self._model).reshard()  # FSDP kept the root whole for a backward pass
        if not (everywhere := self._sum(count)):
            raise SnugfitError("There is nothing to evaluate: the batches gave no loss.")
        return self._sum(total) / everywhere

    def save(self, folder: str | PathLike[str], extra: Mapping[str, Any] | None = None) -> None:
        """Write a new checkpoint folder. `extra` is any JSON, such as your place in the data."""
        if self._sum(not all(weight.isfinite().all() for weight in self._masters.values())):
            raise SnugfitError("The weights are no longer finite and were not saved; lower --lr.")
        state = {
            "steps_done": self.steps_done,
            "steps_skipped": self.steps_skipped,
            "skips_in_a_row": self._skips_in_a_row,
            "scaler": dataclasses.asdict(self._scaler) if self._scaler else None,
            "extra": dict(extra or {}),
        }
        tensors = self._tensors() | self._random_state()
        self.group.gathering(tensors, partial(checkpoint.write, Path(folder), tensors, state))

    def load(self, folder: str | PathLike[str]) -> dict[str, Any]:
        """Continue from a checkpoint of a trainer with the same arguments; return its `extra`."""
        state = self.group.on_rank_0(partial(checkpoint.read_state, Path(folder)))
        # Several processes are seeded afresh for each step, so they need no stored random state.
        random_state = self._random_state() if self.group.size == 1 else {}
        checkpoint.restore(Path(folder), self._tensors() | random_state, self.group)
        if random_state:
            self._set_random_state(random_state)
        self._copy_back()
        self.steps_done, self.steps_skipped = state["steps_done"], state["steps_skipped"]
        self._skips_in_a_row = state["skips_in_a_row"]
        if self._scaler and state["scaler"]:
            self._scaler = LossScaler(**state["scaler"])
        return state["extra"]

    def _local_weights(self) -> dict[str, Tensor]:
        return {name: local_shard(p.detach()) for name, p in self._parameters.items()}

    def _all_reduce(
        self, total: Tensor, count: int, gradients: dict[str, Tensor]
    ) -> tuple[Tensor, int, dict[str, Tensor]]:
        """What `_accumulate` gave, summed over all processes."""
        if self.is_sharded:
            # FSDP has summed the gradients. It may also have moved the slices, to pad them.
            self._masters |= self._local_weights()
            self.group.all_reduce([total])
        elif self.group.size > 1:
            used = set().union(*self.group.all_gather(set(gradients)))  # no other gets an update
            gradients = {
                name: gradients[name] if name in gradients else torch.zeros_like(weight)
                for name, weight in self._masters.items()
                if name in used
            }
            self.group.all_reduce([total, *gradients.values()])
        return total, int(self._sum(count)), gradients

    def _sum(self, value: float) -> float:
        return sum(self.group.all_gather(value))

    def _norm(self, gradients: list[Tensor]) -> Tensor:
        norms = [each.to(self._device) for each in torch._foreach_norm(gradients)]
        norm = torch.stack(norms).norm()
        if self.is_sharded:
            self.group.all_reduce([norm.square_()])
            norm.sqrt_()
        return norm

    def _losses(self, batch: Batch) -> Tensor:
        if self._autocast_type is None:
            return self._loss(batch)
        with torch.autocast(self._device.type, self._autocast_type):
            return self._loss(batch).float()

    def _accumulate(
        self, micro_batches: Iterable[Batch], scale: float
    ) -> tuple[Tensor, int, dict[str, Tensor]]:
        """The sum of the losses, their number, and the gradients of `scale` times that sum."""
        if not self._model.training:
            self._model.train()
        for parameter in self._parameters.values():
            parameter.grad = None
        total, count = torch.zeros((), dtype=torch.float32, device=self._device), 0
        gradients: dict[str, Tensor] = {}
        for batch in micro_batches:
            losses = self._losses(batch)
            summed = losses.sum()
            (summed * scale).backward()
            total, count = total + summed.detach().to(self._device), count + losses.numel()
            self._take_gradients(self._copies, gradients)  # so that they add up in fp32
        self._take_gradients(self._parameters, gradients)
        return total, count, gradients

    def _take_gradients(self, names: Iterable[str], sums: dict[str, Tensor]) -> None:
        for name in names:
            parameter = self._parameters[name]
            if parameter.grad is not None:
                gradient = local_shard(parameter.grad).to_dense()
                gradient = gradient.to(self._masters[name].dtype).contiguous()
                sums[name] = sums[name].add_(gradient) if name in sums else gradient
                parameter.grad = None

    @torch.no_grad()
    def _copy_back(self) -> None:
        for name, master in self._copies.items():
            self._parameters[name].copy_(master)

    def _count(self, skipped: bool) -> None:
        self.steps_done += 1
        self.steps_skipped += skipped
        self._skips_in_a_row = self._skips_in_a_row + 1 if skipped else 0
        if self._scaler:
            self._scaler.update(overflowed=skipped)
        if self._skips_in_a_row >= MOST_SKIPS_IN_A_ROW:
            raise SnugfitError(
                f"The loss or gradient was not finite for {self._skips_in_a_row} steps in a row; "
                "lower --lr, or try --precision fp32."
            )

    def _tensors(self) -> dict[str, Tensor]:
        """The live tensors that training changes, buffers such as running means among them."""
        stored = self._model.state_dict(keep_vars=True)
        buffers = {name: b for name, b in self._model.named_buffers() if name in stored}
        weights = {f"weight/{name}": t for name, t in (self._masters | buffers).items()}
        tensors = weights | self._optimizer.state()
        if self.is_sharded:
            from snugfit.training.distributed.sharding import as_shards

            tensors |= as_shards(tensors, self._parameters)
        return tensors

    def _random_state(self) -> dict[str, Tensor]:
        state = {"random/cpu": torch.get_rng_state()}
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            state[checkpoint.DEVICE_RANDOM_STATE] = module.get_rng_state(self._device)
        return state

    def _set_random_state(self, state: Mapping[str, Tensor]) -> None:
        torch.set_rng_state(state["random/cpu"])
        if self._device.type != "cpu":
            module = torch.get_device_module(self._device)
            module.set_rng_state(state[checkpoint.DEVICE_RANDOM_STATE], self._device)


def _finite(value: float) -> float | None:
    return value if math.isfinite(value) else None
