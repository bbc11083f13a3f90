"""The time and memory of one block on one device, from its arithmetic and its memory traffic."""

from dataclasses import dataclass

from snugfit.planning.job import Job, Work
from snugfit.planning.shape import Attention, Matrix, Mlp, Part, keys_seen

_FP32 = 4
_UPDATE_TRAFFIC = 48  # bytes a parameter: AdamW, the gradient's norm and zeroing, the weight's copy


@dataclass
class Cost:
    """Seconds and bytes, for one micro-batch."""

    forward: float = 0.0
    backward: float = 0.0
    again: float = 0.0  # what running the forward a second time adds
    saved: float = 0.0  # kept from the forward for the backward
    transient: float = 0.0  # held besides that, while the block runs
    trained: float = 0.0  # parameters
    frozen: float = 0.0  # bytes
    routed_share: float = 0.0  # of the weights: the part that is in routed experts
    core_forward: float = 0.0  # attention between its projections: what `selective` recomputes
    core_saved: float = 0.0
    spread: float = 0.0  # of its time from one run to the next, as a share of it
    update: float = 0.0  # the optimizer's seconds, once a step


def block_cost(job: Job, part: Part, work: Work) -> Cost:
    tally = _Tally(job, work)
    if isinstance(part, Attention):
        tally.attention(part)
    elif isinstance(part, Mlp):
        tally.mlp(part)
    elif part == "embedding":
        tally.embedding()
    else:
        tally.head()
    tally.cost.again = tally.cost.forward
    tally.cost.update = tally.cost.trained * _UPDATE_TRAFFIC / tally.bandwidth
    return tally.cost


class _Tally:
    """Adds up the kernels of a block as Megatron-LM runs it with Transformer Engine."""

    def __init__(self, job: Job, work: Work) -> None:
        self.job, self.work, self.cost = job, work, Cost()
        self.value, self.width, self.full = job.value_bytes, job.shape.width, job.method == "full"
        # Adapters are mostly trained in plain PyTorch, which keeps what fused kernels do not.
        self.plain = not self.full and not job.tight
        self.device, self.efficiency = job.cluster.device, job.cluster.efficiency
        self.bandwidth = self.device.bandwidth * self.efficiency.memory
        self.rate = self.device.sustained * self.efficiency.throttling**self.device.is_power_limited
        self.attention_rate = self.rate * self.efficiency.attention
        self.rate *= self.device.speed(job.precision)
        if not self.device.is_cpu:  # where attention is in fp32 whatever the precision
            self.attention_rate *= self.device.speed(job.precision)

    def embedding(self) -> None:
        shape = self.job.shape
        size = (shape.vocabulary / self.work.tp + shape.positions) * self.width
        self._move(2 * self.work.tokens * self.width * self.value)
        if self.full:  # its gradient is made whole and then added
            self.cost.backward += size * (2 * self.value + 2 * _FP32) / self.bandwidth
        self._hold(size, quantized=False)

    def head(self) -> None:
        tokens, outputs = self.work.tokens, self.job.shape.vocabulary / self.work.tp
        self._norm()
        self._product(tokens, self.width, outputs)
        self._hold(self.width * outputs, quantized=False)
        logits = tokens * outputs
        self._move(logits * (self.value + 3 * _FP32))
        self.cost.saved += logits * _FP32
        self.cost.transient += logits * (self.value + self.plain * _FP32)

    def attention(self, part: Attention) -> None:
        work, cost = self.work, self.cost
        self._branch(part.matrices)
        heads, channels = part.heads / work.tp, part.key_size + part.value_size
        turned = (heads + max(part.key_value_heads / work.tp, 1)) * part.key_size
        self._move(2 * work.tokens * turned * self.value)
        before = cost.forward
        if self.job.flash_attention:
            operations = 2 * work.tokens * heads * channels * keys_seen(work.length, part.window)
            seconds = operations / self.attention_rate
            cost.forward += seconds
            cost.backward += 2.5 * seconds  # it makes the scores again
        else:
            scores = work.tokens * heads * work.length
            cost.forward += 2 * scores * channels / self.rate
            cost.backward += 4 * scores * channels / self.rate
            # Probabilities; with dropout also a mask and a masked copy.
            cost.core_saved = scores * (self.value + self.job.shape.dropout * (1 + self.value))
            self._move(2 * (scores * self.value + cost.core_saved))
            cost.saved += cost.core_saved
            cost.transient += 2 * scores * self.value
        cost.core_forward = cost.forward - before
        if not self._learns(part.matrices[-1]):  # attention needs its own output all the same
            cost.saved += work.tokens * heads * part.value_size * self.value

    def mlp(self, part: Mlp) -> None:
        work, cost = self.work, self.cost
        self._branch(part.matrices)
        self._activation(part.matrices, work.tokens)
        if not part.experts:
            return
        tokens, local = work.tokens * part.active, part.experts / work.ep
        before = cost.trained if self.full else cost.frozen
        for matrix in part.routed:
            inputs, outputs = self._shard(matrix)
            self._product(tokens, inputs, outputs, copies=local, quantized=True)
            self._hold(local * inputs * outputs, quantized=True)
            cost.saved += tokens * (inputs + outputs) * self.value
        cost.routed_share = 1 - before / (cost.trained if self.full else cost.frozen)
        self._activation(part.routed, tokens)
        # Tokens are sorted by device and then by expert, and sorted back.
        self._move(8 * tokens * self.width * self.value)
        cost.transient += 2 * tokens * self.width * self.value
        self._hold(part.experts * self.width, quantized=False)

    def _branch(self, matrices: tuple[Matrix, ...]) -> None:
        """A norm, these products, and the sum with the residual stream."""
        work, cost = self.work, self.cost
        stream = work.stream_tokens * self.width
        self._norm()
        self._move(3 * stream * self.value)
        cost.saved += stream * self.job.shape.dropout
        for matrix in matrices:
            inputs, outputs = self._shard(matrix)
            self._product(work.tokens, inputs, outputs, quantized=True)
            self._hold(inputs * outputs, quantized=True)
            self._adapt(matrix)
            if matrix.cut != "inputs":
                cost.saved += work.tokens * outputs * self.value
            elif self._learns(matrix):
                cost.saved += work.tokens * inputs * self.value
            cost.transient = max(cost.transient, work.tokens * (inputs + outputs) * self.value)

    def _norm(self) -> None:
        stream = self.work.stream_tokens * self.width * self.value
        self._move(2 * stream)
        self.cost.saved += stream * (2 + self.plain * 2 * _FP32 / self.value)
        self._hold(self.width, quantized=False)

    def _activation(self, matrices: tuple[Matrix, ...], tokens: float) -> None:
        if matrices:
            up, down = matrices
            self._move(tokens * (up.outputs + down.inputs) / self.work.tp * self.value)
            self.cost.saved += self.plain * tokens * down.inputs / self.work.tp * self.value

    def _adapt(self, matrix: Matrix) -> None:
        """An adapter's products are thin, so what counts is their traffic."""
        inputs, outputs = self._shard(matrix)
        for size in self._adapted(matrix):
            own = outputs * size / matrix.outputs
            self.cost.trained += self.job.rank * (inputs + own)
            self._move(self.work.tokens * (inputs + 3 * own) * self.value)
            seconds = 2 * self.work.tokens * self.job.rank * (inputs + own) / self.rate
            self.cost.forward += seconds
            self.cost.backward += 2 * seconds

    def _adapted(self, matrix: Matrix) -> list[int]:
        targets = self.job.targets
        chosen = [size for name, size in matrix.layers if not targets or name in targets]
        return [] if self.full else chosen

    def _learns(self, matrix: Matrix) -> bool:
        return self.full or bool(self._adapted(matrix))

    def _shard(self, matrix: Matrix) -> tuple[float, float]:
        tp = self.work.tp
        return (
            matrix.inputs / (tp if matrix.cut == "inputs" else 1),
            matrix.outputs / (tp if matrix.cut == "outputs" else 1),
        )

    def _product(
        self, rows: float, inputs: float, outputs: float, copies: float = 1, quantized: bool = False
    ) -> None:
        """`rows` are shared among `copies` matrices, which one kernel multiplies."""
        weights, idle = copies * inputs * outputs, self.efficiency.idle_outputs
        traffic = (rows * (inputs + outputs) + weights) * self.value
        if quantized and self.job.packed_bytes:
            traffic += weights * (self.job.packed_bytes + self.value)
        moving = traffic / self.bandwidth
        self.cost.forward += 2 * (rows * outputs + idle) * inputs / self.rate + moving
        self.cost.backward += 2 * (rows * inputs + idle) * outputs / self.rate + moving
        if self.full:  # the weight's gradient is added to an fp32 sum
            self.cost.backward += 2 * (weights + idle * copies) * rows / copies / self.rate
            self.cost.backward += moving + weights * (2 * _FP32 - self.value) / self.bandwidth

    def _move(self, traffic: float) -> None:
        """An elementwise kernel. Its backward reads one more operand."""
        self.cost.forward += traffic / self.bandwidth
        self.cost.backward += 1.5 * traffic / self.bandwidth

    def _hold(self, weights: float, quantized: bool) -> None:
        if self.full:
            self.cost.trained += weights
        elif quantized and self.job.packed_bytes:
            self.cost.frozen += weights * self.job.packed_bytes
        else:
            stored = self.job.shape.stored_bytes if self.device.is_cpu else self.value
            self.cost.frozen += weights * stored
