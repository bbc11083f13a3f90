"""What makes a folder a quantized model: the `quantization_config` in its `config.json`."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from snugfit.checkpoints.documents import check_version, read_json
from snugfit.checkpoints.hub import CONFIG
from snugfit.errors import SnugfitError
from snugfit.options.scheme import Scheme

KEY = "quantization_config"
VERSION = 2
_OURS = "snugfit"
_COLUMNS = {"prompt", "response", "text", "header", "encoding", "special_tokens"}


@dataclass(frozen=True)
class PackedTensor:
    scheme: Scheme
    shape: tuple[int, ...]  # of the original tensor
    transposed: bool = False  # the original is [inputs, outputs], as in GPT-2

    @property
    def matrix(self) -> tuple[int, int]:
        """The shape that is packed: a row for each output, expert after expert."""
        *outputs, inputs = self.shape[::-1] if self.transposed else self.shape
        return math.prod(outputs), inputs


@dataclass(frozen=True)
class QuantizationConfig:
    method: str
    tensors: dict[str, PackedTensor]
    dynamic: bool = False  # activations are to be rounded to int8 too
    errors: dict[str, float] = field(default_factory=dict)  # ‖Ŵ - W‖ / ‖W‖ of each tensor
    # What a run's record would say of how to read data and prompt the model.
    prompt_format: dict[str, Any] | None = None
    columns: dict[str, Any] | None = None
    max_length: int | None = None
    fine_tuned: bool = False
    float_activations: bool = False  # int8 ones were found to spoil this model
    licences: list[str] = field(default_factory=list)  # the files that were copied

    def to_json(self) -> dict[str, Any]:
        tensors = {
            name: {"scheme": str(each.scheme), "shape": each.shape, "transposed": each.transposed}
            for name, each in self.tensors.items()
        }
        return {"quant_method": _OURS, "version": VERSION, **asdict(self), "tensors": tensors}


def read_quantization(folder: Path) -> QuantizationConfig | None:
    """None for a model that `quantize` did not write."""
    path = folder / CONFIG
    stored = read_json(path).get(KEY)
    if not isinstance(stored, dict) or stored.get("quant_method") != _OURS:
        return None
    check_version(stored, VERSION, path)
    if stored["version"] == 1:  # it does not say whether it is fine-tuned, and calibrating is safe
        stored |= {"fine_tuned": True, "float_activations": False, "licences": []}
    try:
        quantization = QuantizationConfig(
            str(stored["method"]),
            {name: _tensor(each) for name, each in stored["tensors"].items()},
            bool(stored["dynamic"]),
            {name: float(error) for name, error in stored["errors"].items()},
            stored["prompt_format"],
            None if stored["columns"] is None else dict(stored["columns"]),
            None if stored["max_length"] is None else int(stored["max_length"]),
            bool(stored["fine_tuned"]),
            bool(stored["float_activations"]),
            list(map(str, stored["licences"])),
        )
        if not all(0 <= error < math.inf for error in quantization.errors.values()):
            raise ValueError("errors")
        if (quantization.columns or {}).keys() - _COLUMNS:
            raise ValueError("columns")
        if quantization.max_length is not None and quantization.max_length < 2:
            raise ValueError("max_length")
        return quantization
    except (KeyError, TypeError, ValueError, AttributeError, OverflowError) as error:
        raise SnugfitError(f"{path} is damaged: its {KEY} is not valid ({error}).") from None


def _tensor(stored: Mapping[str, Any]) -> PackedTensor:
    shape = tuple(map(int, stored["shape"]))
    tensor = PackedTensor(Scheme.parse(stored["scheme"]), shape, bool(stored["transposed"]))
    if len(shape) < 2 or min(shape) < 1 or not tensor.scheme.fits(tensor.matrix):
        raise ValueError(f"{tensor.scheme} does not fit the shape {list(shape)}")
    return tensor
