"""The options of `convert`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

from snugfit.errors import SnugfitError
from snugfit.options import File, Overwrite
from snugfit.options.declared import Option, Options, flag

CHECKPOINT_HELP = "a hub name, a Hugging Face folder, a run or a Megatron checkpoint"
HfConfig = Annotated[
    File | None, Option("the Hugging Face model that a Megatron checkpoint belongs to")
]
Counts = str | Sequence[int] | None  # a tuple of `int` once checked

_MOST_RANKS = 1024
_COUNTS = ("layers", "vision_layers", "audio_layers")
_PLANNED = ("tp", "pp", "vpp", "ep", "etp", "layers")
_MEGATRON = (*_PLANNED, *_COUNTS, "plan", "layout", "names", "vocab_multiple")


def _ranks(text: str, section: str | None = None) -> Option:
    return Option(text, at_least=1, at_most=_MOST_RANKS, section=section)


@dataclass(frozen=True)
class ConvertOptions(Options):
    """Convert a checkpoint between Hugging Face and Megatron layouts."""

    source: Annotated[File, Option(CHECKPOINT_HELP, positional=True)]
    output: Annotated[File | None, Option("the folder to write", short="-o")] = None
    _: KW_ONLY

    to: Annotated[Literal["megatron", "hf"], Option("the kind of checkpoint to write")]
    hf_config: HfConfig = None
    dry_run: Annotated[bool, Option("check everything and list the mapping; write nothing")] = False
    overwrite: Overwrite = False

    tp: Annotated[int | None, _ranks("tensor-parallel size (default: 1)", "Megatron's layout")] = (
        None
    )
    pp: Annotated[int | None, _ranks("pipeline stages (default: 1)")] = None
    vpp: Annotated[int | None, _ranks("virtual stages in each stage (default: 1)")] = None
    ep: Annotated[int | None, _ranks("expert-parallel size (default: 1)")] = None
    etp: Annotated[int | None, _ranks("tensor-parallel size of experts (default: --tp)")] = None
    layers: Annotated[
        Counts, Option("uneven stages: layers in each of pp * vpp chunks, as in 9,7", kind="text")
    ] = None
    vision_layers: Annotated[
        Counts, Option("the same for a vision tower (default: all in the first)", kind="text")
    ] = None
    audio_layers: Annotated[Counts, Option("the same for an audio tower", kind="text")] = None
    plan: Annotated[File | None, Option("take the layout from a file of `snugfit plan -o`")] = None
    layout: Annotated[
        Literal["legacy", "torch_dist"] | None,
        Option("the format on disk (default: the source's, or torch_dist)"),
    ] = None
    names: Annotated[
        Literal["local", "te"] | None,
        Option("key names: te for Transformer Engine (default: the source's, or local)"),
    ] = None
    vocab_multiple: Annotated[
        int | None,
        Option(
            "pad each rank's vocabulary to this multiple (default: 128)", at_least=1, below=2**16
        ),
    ] = None

    def __post_init__(self) -> None:
        for name in _COUNTS:
            if isinstance(counts := getattr(self, name), list | tuple):
                object.__setattr__(self, name, ",".join(map(str, counts)))
        super().__post_init__()
        for name in _COUNTS:
            object.__setattr__(self, name, _counts(name, getattr(self, name)))
        if self.output is None and not self.dry_run:
            raise SnugfitError("Missing -o; name the folder to write, or add --dry-run.")
        for name in _PLANNED:
            self.refuse_together("plan", name)
        for name in _MEGATRON:
            if self.to == "hf" and getattr(self, name) is not None:
                raise SnugfitError(
                    f"{flag(name)} applies only to --to megatron; a source's layout is detected."
                )


def _counts(name: str, text: Any) -> tuple[int, ...] | None:
    if text is None:
        return None
    words = text.replace(",", " ").split()
    if not words or not all(word.isdecimal() and len(word) < 6 for word in words):
        raise SnugfitError(f"{flag(name)} must be whole numbers, as in 9,7, not {text!r:.60}.")
    return tuple(map(int, words))
