"""NF4 checkpoints as Transformers saves them with bitsandbytes: a weight and its `quant_state`."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from snugfit.checkpoints.quantization_config import KEY
from snugfit.checkpoints.weights import Weights, check_finite
from snugfit.errors import SnugfitError
from snugfit.ops.formats import nf4
from snugfit.ops.formats.grouped import Grouped
from snugfit.ops.formats.nf4 import NF4
from snugfit.ops.formats.packed import Packed
from snugfit.options.scheme import Scheme

_STATE = ".quant_state.bitsandbytes__nf4"
_MAX_STATE_BYTES = 4096


def is_bitsandbytes(config: Mapping[str, Any], where: Path) -> bool:
    """Refuses the kinds that Snugfit cannot run."""
    stored = config.get(KEY)
    if not isinstance(stored, dict) or stored.get("quant_method") != "bitsandbytes":
        return False
    four_bits = stored.get("load_in_4bit") or stored.get("_load_in_4bit")
    kind = stored.get("bnb_4bit_quant_type", "fp4") if four_bits else "8-bit LLM.int8()"
    if kind != "nf4":
        raise SnugfitError(
            f"{where}: bitsandbytes' {kind} is not supported; use an NF4 checkpoint, or the "
            "16-bit model."
        )
    return True


@dataclass(frozen=True)
class StoredNF4:
    """One matrix of such a checkpoint."""

    name: str
    shape: tuple[int, int]
    block: int
    mean: float | None  # of the scales, if these are quantized too

    @property
    def parts(self) -> list[str]:
        nested = () if self.mean is None else (".nested_absmax", ".nested_quant_map")
        return [self.name + end for end in ("", ".absmax", ".quant_map", _STATE, *nested)]

    def read(self, weights: Weights) -> Packed:
        """Scales that are not quantized become fp16, which holds those of 16-bit weights."""
        name, (rows, width) = self.name, self.shape
        blocks = -(-rows * width // self.block)
        # The codes may be stored as floats, so that they can be sharded.
        codes = weights.map(name).flatten().view(torch.uint8)
        scales = weights.read(f"{name}.absmax").flatten()
        tables = {".quant_map": nf4.VALUES}
        if self.mean is not None:
            tables[".nested_quant_map"] = nf4.SCALE_VALUES
        for end, table in tables.items():
            found = weights.read(name + end).float()
            if found.shape != table.shape or not torch.allclose(found, table, atol=1e-6):
                raise SnugfitError(f"Tensor {name + end!r} is not NF4's table of values.")
        if (len(codes), len(scales)) != (-(-rows * width // 2), blocks):
            raise self._damaged()
        if self.mean is None:
            halves = scales.half().view(rows, -1)
            check_finite(halves, name)
            scheme = Scheme("nf4", self.block)
            return Grouped(
                codes.clone().view(rows, -1), halves.view(torch.uint8), None, self.shape, scheme
            )
        spreads = weights.read(f"{name}.nested_absmax").flatten().float()
        if scales.dtype != torch.uint8 or len(spreads) != -(-blocks // nf4.GROUP):
            raise self._damaged()
        groups = torch.stack([spreads, torch.full_like(spreads, self.mean)], dim=1)
        check_finite(groups, name)
        codes = nf4.in_rows(codes, nf4.BLOCK // 2).clone()
        return NF4(codes, scales, groups.view(torch.uint8), self.shape)

    def _damaged(self) -> SnugfitError:
        return SnugfitError(f"Tensor {self.name!r} is damaged: its parts do not fit its shape.")


def find_matrices(weights: Weights, folder: Path) -> dict[str, StoredNF4]:
    """`weights` must have been opened to allow integer tensors."""
    names = [name.removesuffix(_STATE) for name in weights.entries if name.endswith(_STATE)]
    if not names:
        raise SnugfitError(f"{folder} is damaged: its config says NF4, but it has no such tensor.")
    return {name: _describe(weights, name, folder) for name in names}


def _describe(weights: Weights, name: str, folder: Path) -> StoredNF4:
    try:
        state = json.loads(weights.map(name + _STATE)[:_MAX_STATE_BYTES].numpy().tobytes())
        (rows, width), block = map(int, state["shape"]), int(state["blocksize"])
        nested = state.get("nested_blocksize")
        matrix = StoredNF4(name, (rows, width), block, nested and float(state["nested_offset"]))
    except (ValueError, KeyError, TypeError, IndexError, OverflowError, RecursionError):
        raise SnugfitError(f"{folder} is damaged: {name + _STATE!r} is not valid.") from None
    if missing := [part for part in matrix.parts if part not in weights.entries]:
        raise SnugfitError(f"{folder} is damaged: it lacks {missing[0]!r}.")
    if nested is None:
        supported = block > 0 and block % nf4.BLOCK == 0 and width % block == 0
    else:
        supported = (block, nested) == (nf4.BLOCK, nf4.GROUP)
    if not supported:
        raise SnugfitError(
            f"{folder}: a blocksize of {block} {'with' if nested else 'without'} double "
            f"quantization is not supported at width {width}; use the 16-bit model."
        )
    return matrix


def stored_parts(name: str, weight: Packed, dtype: torch.dtype) -> dict[str, Tensor]:
    """The tensors to save. The weight's type must be nf4, in groups of a multiple of 64."""
    rows, width = weight.shape
    state: dict[str, Any] = {
        "quant_type": "nf4",
        "blocksize": nf4.BLOCK,
        "dtype": str(dtype).removeprefix("torch."),
        "shape": weight.shape,
    }
    parts = {"": weight.codes.flatten()[: -(-rows * width // 2), None], ".quant_map": nf4.VALUES}
    if isinstance(weight, NF4):
        spreads, means = weight.scale_groups.view(torch.float32).unbind(1)
        parts[".absmax"] = weight.scales
        parts[".nested_absmax"] = spreads.clone(memory_format=torch.contiguous_format)
        parts[".nested_quant_map"] = nf4.SCALE_VALUES
        state |= {"nested_blocksize": nf4.GROUP, "nested_dtype": "float32"}
        state["nested_offset"] = float(means[0])
    else:
        scales = weight.parts["scales"].view(torch.float16).float().expand(rows, -1)
        repeats = width // nf4.BLOCK // scales.shape[1]
        parts[".absmax"] = scales.repeat_interleave(repeats, dim=1).flatten()
    parts[_STATE] = torch.tensor(list(json.dumps(state).encode().ljust(256)), dtype=torch.uint8)
    return {name + end: part for end, part in parts.items()}


def quantization_config(nested: bool, dtype: torch.dtype, dense: list[str]) -> dict[str, Any]:
    return {
        "quant_method": "bitsandbytes",
        "load_in_4bit": True,
        "load_in_8bit": False,
        "bnb_4bit_quant_type": "nf4",
        "bnb_4bit_use_double_quant": nested,
        "bnb_4bit_compute_dtype": str(dtype).removeprefix("torch."),
        "bnb_4bit_quant_storage": "uint8",
        "llm_int8_skip_modules": dense,
    }
