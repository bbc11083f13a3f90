"""The options of `profile`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated

from snugfit.errors import SnugfitError
from snugfit.options import DEFAULT_MAX_LENGTH, Device, File, Model, Overwrite
from snugfit.options.declared import Option, Options, flag
from snugfit.options.method import Method

MOST_TOKENS = 1 << 24
PRECISIONS = ("auto", "fp32", "bf16", "fp16", "int8")

Counts = Sequence[int] | int | str | None  # a tuple of ints once checked
Rank = Annotated[int | None, Option("rank of each adapter (default: 16)", at_least=1, at_most=1024)]
Targets = Annotated[
    Sequence[str] | None,
    Option("layers to adapt, as in q_proj,v_proj (default: every linear layer)", kind="names"),
]


@dataclass(frozen=True)
class ProfileOptions(Options):
    """Measure the time and memory of each block of a model."""

    model: Model
    output: Annotated[File | None, Option("the JSON file to write", short="-o")] = None
    _: KW_ONLY

    micro_batch: Annotated[
        Counts,
        Option(
            "examples in a micro-batch (default: 1)", kind="names", section="lists, as in 1,2,4"
        ),
    ] = None
    max_length: Annotated[
        Counts, Option(f"tokens in an example (default: {DEFAULT_MAX_LENGTH})", kind="names")
    ] = None
    tp: Annotated[Counts, Option("tensor-parallel sizes (default: 1)", kind="names")] = None
    precision: Annotated[
        Sequence[str] | None, Option(f"{', '.join(PRECISIONS)} (default: auto)", kind="names")
    ] = None

    method: Annotated[
        Method | None, Option("default: lora, or full with an --adapter", section="the model")
    ] = None
    base_bits: Annotated[
        int | None, Option("bits of the frozen base: 4, 8 or 16 (default: 8, or the method's)")
    ] = None
    rank: Rank = None
    targets: Targets = None
    adapter: Annotated[
        File, Option("how to cut it into blocks: auto, megatron, or a Python file")
    ] = "auto"

    repeats: Annotated[
        int, Option("timings of each block, after a warm-up", 2, 1000, section="measuring")
    ] = 5
    memory: Annotated[
        int | str | None, Option("memory to stay within (default: what is free)", kind="size")
    ] = None
    device: Device = "auto"
    overwrite: Overwrite = False

    def __post_init__(self) -> None:
        read_counts(self, "micro_batch", "max_length", "tp", check=super().__post_init__)
        given = self.micro_batch, self.max_length
        if math.prod(max(each) for each in given if isinstance(each, tuple)) > MOST_TOKENS:
            raise SnugfitError(f"There can be at most {MOST_TOKENS:,} tokens in a micro-batch.")
        for name in self.precision or ():
            if name not in PRECISIONS:
                raise SnugfitError(
                    f"--precision must be among {', '.join(PRECISIONS)}, not {name!r:.60}."
                )


def read_counts(options: Options, *names: str, check: Callable[[], None]) -> None:
    """Lists of whole numbers go through `check` as names, and then become tuples of ints."""
    for name in names:
        value = getattr(options, name)
        if isinstance(value, int | list | tuple):
            listed = [value] if isinstance(value, int) else value
            object.__setattr__(options, name, [str(each) for each in listed])
    check()
    for name in names:
        if words := getattr(options, name):
            if not all(w.isdecimal() and len(w) < 10 and 0 < int(w) <= MOST_TOKENS for w in words):
                raise SnugfitError(
                    f"{flag(name)} must be whole numbers from 1 to {MOST_TOKENS:,}, "
                    f"not {','.join(words):.60}."
                )
            object.__setattr__(options, name, tuple(map(int, words)))
