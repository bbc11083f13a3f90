"""The one way to open a MODEL: a hub name, a Hugging Face folder, a run or a PEFT adapter."""

import dataclasses
import os
from dataclasses import dataclass
from pathlib import Path

from snugfit import ops
from snugfit.checkpoints.adapter import Adapter, LoraSettings, read_adapter
from snugfit.checkpoints.base_model import find_base
from snugfit.checkpoints.bitsandbytes import is_bitsandbytes
from snugfit.checkpoints.documents import read_json
from snugfit.checkpoints.export_note import AdapterBase, read_export_note
from snugfit.checkpoints.hub import (
    ADAPTER_CONFIG,
    CONFIG,
    CONVERT_RECORD,
    ModelSource,
    find_model,
    has_weights,
    licence_files,
    model_identity,
)
from snugfit.checkpoints.quantization_config import QuantizationConfig, read_quantization
from snugfit.checkpoints.run import RunRecord, is_run, read_finished_record
from snugfit.data import Tokenizer
from snugfit.errors import SnugfitError
from snugfit.model.adapter_tokens import refuse_unused_tokens
from snugfit.model.base import LanguageModel, ModelInfo
from snugfit.model.device import choose_device
from snugfit.model.loading import load_model, read_model_info
from snugfit.model.lora import apply_adapter
from snugfit.model.saved_modules import EMBEDDING, HEAD


@dataclass(frozen=True)
class StoredModel:
    """A model that has been found and checked. Its base's weights are not loaded yet."""

    name: str  # as the user gave it
    base: ModelSource
    info: ModelInfo
    adapter: Adapter | None
    record: RunRecord | None
    quantization: QuantizationConfig | None = None  # of a base that `quantize` wrote
    bitsandbytes: bool = False  # the base is stored in its NF4
    base_bits: int = 16  # what the base's linear layers become as they load; 16 is as stored
    precision: str = "auto"  # that it was trained in
    is_fine_tuned: bool = False  # as far as its files say
    folder: Path | None = None  # its own, which for an adapter is not its base's

    @property
    def prequantized(self) -> bool:
        return bool(self.quantization or self.bitsandbytes)

    @property
    def rounds_base(self) -> bool:
        """Whether the adapter belongs to the NF4 form of its base. 8 bits are so near the stored
        weights that an adapter trained on them belongs to those.
        """
        return self.base_bits == 4

    @property
    def quantized(self) -> bool:
        return self.prequantized or self.rounds_base

    @property
    def folders(self) -> list[Path]:
        """All that it needs."""
        return [self.base.folder, *([self.folder] if self.folder else [])]

    @property
    def licences(self) -> dict[str, Path]:
        """Its base's and its own, by the names that they take in an output."""
        found: dict[str, Path] = {}
        for path in (each for folder in self.folders for each in licence_files(folder)):
            if found.setdefault(path.name, path).read_bytes() != path.read_bytes():
                found[f"ADAPTER_{path.name.upper()}"] = path
        return found

    @property
    def usage(self) -> RunRecord | QuantizationConfig | None:
        """What says how this model was prompted and how its data was read, if anything does."""
        stated = self.quantization and self.quantization.prompt_format
        return self.record or (self.quantization if stated else None)

    def on_base(self, bits: int) -> "StoredModel":
        return dataclasses.replace(self, base_bits=16 if self.prequantized else bits)

    def tokenizer(self, *, download: bool = True) -> Tokenizer:
        """The format can depend on the weights. Without `download`, only those at hand count."""
        base, stored = self.base, self.usage.prompt_format if self.usage else None
        settings = self.adapter.settings if self.adapter else LoraSettings()
        tokenizer = Tokenizer.load(
            base.folder,
            stored,
            lambda: find_model(base.name, base.revision, weights=download),
            settings.tokenizer,
            has_new_head=HEAD in settings.replaced,
        )
        tokenizer.context_length = self.info.context_length
        tokenizer.is_trained = bool(self.usage and self.usage.columns is not None)
        return tokenizer

    def load(self, precision: str = "auto", device: str = "auto") -> LanguageModel:
        """A run comes back as it was trained: the same base weights, in the same precision."""
        place = choose_device(device)
        if precision == "auto":
            precision = self.precision
        chosen = ops.choose_precision(precision, place, self.suits_int8)
        model = load_model(self.base.folder, "lora", chosen, place, base_bits=self.base_bits)
        if self.adapter:
            try:
                apply_adapter(model, self.adapter)
            except SnugfitError as error:
                raise SnugfitError(f"{self.name}: {error}") from error
        return model.requires_grad_(False)

    @property
    def suits_int8(self) -> bool:
        """Rounding activations costs more than 8-bit weights do, so only `dynamic` asks for it."""
        if self.quantization is None:
            return self.bitsandbytes or self.base_bits < 16
        if self.quantization.float_activations:
            return False
        bits = [each.scheme.bits for each in self.quantization.tensors.values()]
        return self.quantization.dynamic or min(bits, default=8) < 8


def open_model(name: str | os.PathLike[str], *, weights: bool = True) -> StoredModel:
    """Without `weights`, the base's weights are neither downloaded nor checked."""
    name = os.fspath(name)
    folder = Path(name).expanduser()
    if is_run(folder):
        read_finished_record(folder)  # an unfinished run is better named than its missing files
    source = find_model(name, weights=weights)
    record = read_finished_record(source.folder) if is_run(source.folder) else None
    note = read_export_note(source.folder)
    base, adapter, trained_on = source, None, None
    if record.method != "full" if record else (source.folder / ADAPTER_CONFIG).is_file():
        adapter = read_adapter(source.folder)
        named, revision, trained_on = adapter.base, adapter.revision, note and note.base
        if record:
            named, revision = record.base.name, record.base.revision
            trained_on = AdapterBase(record.base.identity, record.base_bits, record.precision)
        identity = trained_on.identity if trained_on else None
        # A bitsandbytes checkpoint may hold its adapter.
        if record or not (has_weights(source) and _is_bitsandbytes(source.folder)):
            base = find_base(source, named, revision, identity, weights)
        if identity and weights and model_identity(base.folder) != identity:
            raise SnugfitError(
                f"The base model {base.name} has changed since {name} was trained on it; "
                "restore the original, or train again."
            )
    if adapter and not record:
        refuse_unused_tokens(source.folder, base.folder)
    info, quantization = read_model_info(base.folder), read_quantization(base.folder)
    if adapter and (table := adapter.tensors.get(EMBEDDING)) is not None and table.ndim == 2:
        info = dataclasses.replace(info, vocab_size=len(table))  # it may have added tokens
    marks = (each.fine_tuned for each in (note, quantization) if each)
    is_converted = (source.folder / CONVERT_RECORD).is_file()  # Megatron is for training
    stored = StoredModel(
        name,
        base,
        info,
        adapter,
        record,
        quantization,
        _is_bitsandbytes(base.folder),
        precision=trained.precision if (trained := record or trained_on) else "auto",
        is_fine_tuned=any((record, adapter, is_converted, *marks)),
        folder=source.folder,
    )
    return stored.on_base(trained_on.bits) if trained_on else stored


def _is_bitsandbytes(folder: Path) -> bool:
    path = folder / CONFIG
    return path.is_file() and is_bitsandbytes(read_json(path), path)
