"""Every option of every command, declared once.

Flags, `--config` keys and keyword arguments all derive from these classes (see `declared.py`).
Making an instance checks each value and turns text into the declared type.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from os import PathLike
from typing import Annotated, Any, Literal

from snugfit.declared import Option, Options, parse_size
from snugfit.errors import SnugfitError

File = str | PathLike[str]  # always a `str` once checked
# Once checked: a tuple of paths as `str`, or the caller's iterable of rows, untouched.
Data = File | Sequence[File] | Iterable[Mapping[str, Any]]
Method = Literal["qlora", "lora", "full"]
Schedule = Literal["cosine", "linear", "constant"]

DEFAULT_MAX_LENGTH = 1024

_MODEL = "a hub name, a Hugging Face folder or a run"
_DATA = "files or folders of CSV, TSV, JSON, JSON Lines, Parquet, xlsx or text"

Model = Annotated[File, Option(_MODEL, positional=True)]
Precision = Annotated[
    Literal["auto", "fp32", "bf16", "fp16", "int8"],
    Option("number format of the products; auto is the fastest safe one for the device"),
]
Device = Annotated[str, Option("auto, cpu, cuda, cuda:1, mps, ...")]
Seed = Annotated[int, Option("seed of every random choice", at_least=0, below=2**63)]
PromptColumn = Annotated[str | None, Option("column of prompts: a name, number or dotted path")]
ResponseColumn = Annotated[str | None, Option("column of answers")]
TextColumn = Annotated[str | None, Option("column of raw text, all of which carries loss")]
Header = Annotated[bool | None, Option("whether tables have a header row (default: detected)")]
Limit = Annotated[int | None, Option("keep only the first N examples", at_least=1)]
SkipBadRows = Annotated[bool, Option("skip and count broken rows instead of stopping")]
MaxNewTokens = Annotated[int, Option("longest answer, in tokens", at_least=1)]


@dataclass(frozen=True)
class FinetuneOptions(Options):
    """Fine-tune a model on your data."""

    model: Model
    data: Annotated[Data, Option(_DATA, positional=True, kind="data")]
    output: Annotated[File | None, Option("the run folder to write", short="-o")] = None
    _: KW_ONLY

    method: Annotated[
        Method,
        Option("adapters on a 4-bit base, on a 16-bit base, or every weight", section="method"),
    ] = "qlora"
    rank: Annotated[int, Option("rank of each adapter", at_least=1, at_most=1024)] = 16
    alpha: Annotated[float, Option("adapters are scaled by alpha / rank", above=0)] = 32.0
    dropout: Annotated[float, Option("dropout on the adapters' input", at_least=0, below=1)] = 0.0
    targets: Annotated[
        Sequence[str] | None,
        Option("layers to adapt, as in q_proj,v_proj (default: every linear layer)", kind="names"),
    ] = None

    prompt_column: Annotated[PromptColumn, Option(section="data")] = None
    response_column: ResponseColumn = None
    text_column: TextColumn = None
    header: Header = None
    max_length: Annotated[
        int | None,
        Option(
            f"most tokens in an example (default: {DEFAULT_MAX_LENGTH}, or the model's limit)",
            at_least=2,
        ),
    ] = None
    limit: Limit = None
    skip_bad_rows: SkipBadRows = False

    steps: Annotated[
        int | None, Option("optimizer steps to take", at_least=1, section="training")
    ] = None
    epochs: Annotated[
        float | None,
        Option("passes over the data (default: 3 up to 1,000 examples, else 1)", above=0),
    ] = None
    batch_size: Annotated[int, Option("examples in one optimizer step", at_least=1)] = 8
    lr: Annotated[
        float | None,
        Option("peak learning rate (default: 5e-4, or 5e-5 with --method full)", above=0),
    ] = None
    schedule: Annotated[Schedule, Option("how the learning rate falls after warm-up")] = "cosine"
    warmup: Annotated[
        float, Option("warm-up: a number of steps, or below 1 a share of the run", at_least=0)
    ] = 0.05
    weight_decay: Annotated[float, Option("AdamW's decay of matrices", at_least=0)] = 0.01
    clip: Annotated[float, Option("largest gradient norm; 0 is no limit", at_least=0)] = 1.0
    seed: Seed = 0

    precision: Annotated[Precision, Option(section="speed and memory")] = "auto"
    device: Device = "auto"
    memory: Annotated[
        int | str | None,
        Option("memory to stay within, as in 6GiB (default: what is free)", kind="size"),
    ] = None
    micro_batch: Annotated[
        int | None,
        Option("examples in one pass; it changes memory, not the update", at_least=1),
    ] = None
    recompute: Annotated[
        bool | None, Option("recompute activations to save memory (default: only if needed)")
    ] = None

    eval_data: Annotated[
        Data | None, Option("held-out examples", kind="data", section="held-out data")
    ] = None
    eval_fraction: Annotated[
        float | None,
        Option("share of the data to hold out (default: 0.05, capped)", at_least=0, below=1),
    ] = None
    eval_every: Annotated[
        int | None, Option("also measure held-out loss every N steps", at_least=1)
    ] = None
    keep_best: Annotated[bool, Option("finish with the weights of lowest held-out loss")] = False
    patience: Annotated[
        int | None,
        Option("stop after N evaluations with no gain, and keep the best", at_least=1),
    ] = None
    samples: Annotated[int, Option("answers to show before and after", at_least=0)] = 2

    save_every: Annotated[
        int | None, Option("take a checkpoint every N steps", at_least=1, section="the run")
    ] = None
    save_minutes: Annotated[float, Option("take a checkpoint this often", above=0)] = 5.0
    log: Annotated[Literal["tensorboard"] | None, Option("also write event files")] = None
    resume: Annotated[bool, Option("continue the run in the output folder")] = False
    overwrite: Annotated[bool, Option("replace the run in the output folder")] = False
    dry_run: Annotated[bool, Option("show what would be trained on; load no weights")] = False

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("steps", "epochs")
        self.refuse_together("eval_data", "eval_fraction")
        self.refuse_together("resume", "overwrite")
        self.refuse_together("text_column", "prompt_column")
        self.refuse_together("text_column", "response_column")
        if self.output is None and not self.dry_run:
            raise SnugfitError("Name the run folder with -o (--output).")

    @property
    def files(self) -> list[str]:
        """The paths among `data` and `eval_data`."""
        listed = (data for data in (self.data, self.eval_data) if isinstance(data, tuple))
        return [item for data in listed for item in data if isinstance(item, str)]

    @property
    def memory_bytes(self) -> int | None:
        return None if self.memory is None else parse_size(self.memory)


@dataclass(frozen=True)
class EvalOptions(Options):
    """Score models on the same data."""

    models: Annotated[File | Sequence[File], Option(_MODEL, positional=True, kind="paths")]
    data: Annotated[Data, Option(_DATA, kind="data")]
    _: KW_ONLY

    generate: Annotated[bool, Option("also answer each prompt and count exact matches")] = False
    max_new_tokens: Annotated[
        int | None, Option("longest answer (default: enough for the expected ones)", at_least=1)
    ] = None
    prompt_column: PromptColumn = None
    response_column: ResponseColumn = None
    text_column: TextColumn = None
    header: Header = None
    max_length: Annotated[
        int | None,
        Option(
            f"most tokens in an example (default: the run's, or {DEFAULT_MAX_LENGTH})", at_least=2
        ),
    ] = None
    limit: Limit = None
    skip_bad_rows: SkipBadRows = False
    batch_size: Annotated[int, Option("prompts answered at once", at_least=1)] = 16
    precision: Precision = "auto"
    device: Device = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        self.refuse_together("text_column", "prompt_column")
        self.refuse_together("text_column", "response_column")


@dataclass(frozen=True)
class GenerateOptions(Options):
    """Answer a prompt or a file of prompts, or chat."""

    model: Model
    prompt: Annotated[str | None, Option("the text to answer", positional=True)] = None
    _: KW_ONLY

    prompts: Annotated[
        Data | None, Option("a data file, or a text file with a prompt on each line", kind="data")
    ] = None
    prompt_column: PromptColumn = None
    header: Header = None
    limit: Limit = None
    system: Annotated[str | None, Option("a system message to put before the prompt")] = None
    max_new_tokens: MaxNewTokens = 256
    temperature: Annotated[float, Option("0 always takes the likeliest token", at_least=0)] = 0.0
    top_k: Annotated[int, Option("sample from the K likeliest tokens; 0 is all", at_least=0)] = 0
    top_p: Annotated[
        float, Option("sample from the likeliest tokens that add up to P", above=0, at_most=1)
    ] = 1.0
    seed: Annotated[
        int | None, Option("seed for sampling (default: a new one)", at_least=0, below=2**63)
    ] = None
    batch_size: Annotated[int, Option("prompts answered at once", at_least=1)] = 16
    precision: Precision = "auto"
    device: Device = "auto"

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.prompt is not None and self.prompts is not None:
            raise SnugfitError("Give a prompt or --prompts, not both.")


@dataclass(frozen=True)
class InfoOptions(Options):
    """Describe this machine, and a model or run."""

    model: Annotated[File | None, Option(_MODEL, positional=True)] = None
