"""Everything about a quantization that can be decided, and can fail, before the work starts."""

import json
import math
from dataclasses import dataclass
from pathlib import Path

import torch

from snugfit.checkpoints.output import Output
from snugfit.data import Tokenizer
from snugfit.errors import SnugfitError
from snugfit.model import choose_device
from snugfit.model.opening import StoredModel, open_model
from snugfit.options.declared import parse_size
from snugfit.options.quantize import QuantizeMethod, QuantizeOptions
from snugfit.progress import log
from snugfit.quantization.allocation import budget_for_bits, least_bytes, settled
from snugfit.quantization.recipe import Choices, Recipe, Shape, parse_overrides
from snugfit.quantization.sources import Source, open_source
from snugfit.quantization.text import CalibrationText
from snugfit.quantization.writing import companions, is_quantized_model

_DESCRIPTION_BYTES = 800  # at most, for each tensor, in the config and the weights' header


@dataclass(frozen=True)
class Job:
    options: QuantizeOptions
    method: QuantizeMethod
    stored: StoredModel
    tokenizer: Tokenizer
    text: CalibrationText
    copied: dict[str, Path]  # the tokenizer and other small files
    source: Source
    output: Output
    device: torch.device
    recipe: Recipe
    choices: Choices
    budget: float  # bytes, for all that has choices

    @property
    def shapes(self) -> dict[str, Shape]:
        return self.source.linears | self.source.tables

    @property
    def mixes(self) -> bool:
        return _is_open(self.choices)

    @property
    def calibrates(self) -> bool:
        has_data = self.options.data is not None
        return self.method in ("gptq", "qat") or (self.method == "dynamic" and has_data)


def make_job(options: QuantizeOptions) -> Job:
    recipe, device = _recipe(options), choose_device(options.device)
    recipe.base()
    output = Output(Path(options.output), options.overwrite, is_quantized_model)
    output.check(options.inputs)
    options.warn_of_unused_reading()
    if options.method != "qat":
        options.warn_of_unused(["save_minutes"], "without --method qat")
    stored = open_model(options.model)
    if stored.prequantized and not stored.adapter:
        raise SnugfitError(
            f"{options.model} is quantized already, and rounding twice adds up the errors; "
            "quantize the model that it was made from."
        )
    if options.for_export and not stored.info.native:
        raise SnugfitError(
            f"{stored.info.architecture} cannot be exported to {options.for_export}, which "
            "takes only the architectures of Snugfit's own decoder; leave out --for-export."
        )
    source = open_source(stored, device)
    if not source.linears:
        raise SnugfitError(f"{options.model} has no linear layers to quantize.")
    choices = _choices(options, recipe, source)
    rest = sum(each.nbytes for name, each in source.layout.items() if name not in choices)
    tokenizer = stored.tokenizer()
    copied = companions(stored, tokenizer.backend.folder)
    rest += sum(path.stat().st_size for path in copied.values())
    rest += _DESCRIPTION_BYTES * (len(source.layout) + 4) + len(
        json.dumps(tokenizer.format.to_json())
    )
    budget = _budget(options, source, choices, rest)
    choices = settled(choices, source.linears | source.tables, budget)
    _check_some_are_packed(options, source, choices)
    least = least_bytes(choices, source.linears | source.tables)
    method = options.method or _default_method(options, stored, source, choices)
    if source.linears.keys() - source.layers.keys() and (recipe.mixed or method == "gptq"):
        log.warning("The experts are neither calibrated nor mixed: they are rounded to nearest.")
    text = CalibrationText(stored, tokenizer, options, device)
    output.check(stored.folders, rest + (int(budget) if _is_open(choices) else least))
    return Job(
        options,
        method,
        stored,
        tokenizer,
        text,
        copied,
        source,
        output,
        device,
        recipe,
        choices,
        budget,
    )


def _default_method(
    options: QuantizeOptions, stored: StoredModel, source: Source, choices: Choices
) -> QuantizeMethod:
    """A fine-tune moves a weight by less than a 4-bit step, so plain rounding can take it back."""
    is_coarse = any(each and each.bits < 8 for name in source.linears for each in choices[name])
    return "gptq" if options.data is not None or (stored.is_fine_tuned and is_coarse) else "rtn"


def _recipe(options: QuantizeOptions) -> Recipe:
    return Recipe(
        options.type,
        options.group_size,
        options.asymmetric,
        parse_overrides(options.override or ()),
        dynamic=options.method == "dynamic",
        mixed=options.bits_per_weight is not None or options.size is not None,
        for_export=options.for_export,
    )


def _choices(options: QuantizeOptions, recipe: Recipe, source: Source) -> Choices:
    # Of the formats to export to, only GGUF can hold a packed embedding.
    packable = options.for_export in (None, "gguf")
    if options.embeddings not in (None, "16") and not (source.tables and packable):
        where = f"in {options.for_export}" if source.tables else "of this architecture"
        raise SnugfitError(f"The embedding {where} cannot be quantized; leave out --embeddings.")
    tables = options.embeddings or ("int8" if options.size and packable else "16")
    stacks = source.linears.keys() - source.layers.keys()
    if stacks and options.method == "qat":
        raise SnugfitError("--method qat cannot train stacked experts; use gptq.")
    return recipe.choices(source.linears, source.tables, tables, unmixed=stacks)


def _is_open(choices: Choices) -> bool:
    return any(len(each) > 1 for each in choices.values())


def _check_some_are_packed(options: QuantizeOptions, source: Source, choices: Choices) -> None:
    packed = {name for name, each in choices.items() if any(each)}
    if packed & source.linears.keys():
        return
    fault = "With these options every linear layer stays in 16 bits"
    if not packed or options.method == "qat":
        raise SnugfitError(f"{fault}; ask for a smaller size, or other schemes.")
    log.warning(f"{fault}, and only the embedding or head is quantized.")


def _budget(options: QuantizeOptions, source: Source, choices: Choices, rest: int) -> float:
    tables = least_bytes(choices, source.tables)
    if options.bits_per_weight:
        return tables + budget_for_bits(options.bits_per_weight, choices, source.linears)
    if options.size is None:
        return math.inf
    if (least := rest + tables + least_bytes(choices, source.linears)) > parse_size(options.size):
        raise SnugfitError(
            f"--size {parse_size(options.size) / 1e6:,g}MB cannot be reached; with these options "
            f"the least is {math.ceil(least / 1e4) / 100:,g}MB."
        )
    return parse_size(options.size) - rest
