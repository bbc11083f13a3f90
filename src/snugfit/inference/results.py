"""What `eval` returns."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Score:
    model: str
    loss: float  # mean cross-entropy of the scored tokens, in nats
    perplexity: float
    tokens: int  # that were scored
    examples: int
    bytes: int  # of the weights as loaded, adapter included
    bits_per_weight: float | None  # of the blocks' linear layers, scales counted
    tokens_per_second: float  # all tokens read, scored or not
    precision: str
    kernels: str
    # Against the first model; None where the two do not share their tokens.
    kl: float | None
    top1_agreement: float | None
    # With `generate`: the share of answers that match exactly, and of those that ended themselves.
    accuracy: float | None = None
    stopped: float | None = None
    loss_error: float | None = None  # a standard error, as are the other errors
    bits_per_byte: float | None = None
    generated_tokens_per_second: float | None = None
    peak_memory_bytes: int = 0
    # Against the first model again.
    kl_error: float | None = None
    loss_change: float | None = None
    loss_change_error: float | None = None
    perplexity_change: float | None = None  # as a share of the first model's
    block_errors: list[float] = field(default_factory=list)  # how far each block's output is off
    # What of the data was not scored: examples left out, examples cut, and why, in words.
    skipped: int = 0
    truncated: int = 0
    left_out: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class EvalResult:
    models: list[Score]
