"""What `finetune` returns. The fields are those of `--json`."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sample:
    prompt: str
    expected: str
    before: str
    after: str


@dataclass(frozen=True)
class FinetuneResult:
    output: str
    steps: int
    skipped_steps: int
    best_step: int | None  # the step whose weights were kept, with `keep_best` or `patience`
    tokens: int
    trained_tokens: int
    seconds: float  # in optimizer steps
    tokens_per_second: float
    peak_memory_bytes: int
    train_loss: float | None  # over the last tenth of the steps
    eval_loss_before: float | None
    eval_loss_after: float | None
    kernels: str
    base_bits: int
    precision: str
    samples: list[Sample]
    processes: int = 1
    base_bytes: int | None = None  # the most that one process holds of the model, at rest


@dataclass(frozen=True)
class PreviewSpan:
    text: str
    trained: bool
    quoted: list[tuple[int, int]]  # ranges of `text` that only spell a special token


@dataclass(frozen=True)
class DryRun:
    """The counts and the fingerprint cover all of the data, any part drawn to be held out too."""

    shape: str
    columns: list[str]
    unused_columns: list[str]
    prompt_format: str
    examples: int
    tokens: int
    trained_tokens: int
    skipped: int
    truncated: int
    duplicates: int
    lengths: dict[str, int]  # min, median, p95 and max, in tokens
    fingerprint: str
    held_out_examples: int
    overlap: int  # held-out examples whose prompt is also trained on
    steps: int
    base_bits: int
    precision: str
    recompute: bool
    recompute_layers: int
    predicted_peak_bytes: int
    fits: bool
    predicted_step_seconds: float | None
    predicted_seconds: float | None  # in optimizer steps
    special_tokens: dict[str, int]  # how often the data writes each
    quoted_tokens: dict[str, int]  # how often it spells one that stays text
    previews: list[list[PreviewSpan]]
