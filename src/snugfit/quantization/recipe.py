"""Which schemes each layer may take, from what the user asked for. None stands for 16 bits."""

import dataclasses
import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import cast

from snugfit.errors import SnugfitError
from snugfit.options.quantize import ExportFormat
from snugfit.options.scheme import GGUF_TYPES, GROUP_STEP, Granularity, QuantType, Scheme
from snugfit.progress import log
from snugfit.quantization import vllm

Shape = tuple[int, int]
Choices = dict[str, list[Scheme | None]]

_MIXED_GROUPS = (32, 64, 128)
_EXPORTED_TYPES = {  # the first of each is its default
    "gguf": ("iq4_nl", "int4", "int5", "int8"),
    "compressed-tensors": ("int4", "int8"),
    "bitsandbytes": ("nf4",),
}
_EXPORTED_SCHEMES = {"gguf": [*GGUF_TYPES.values()], "bitsandbytes": [Scheme("nf4", 64)]}


@dataclass(frozen=True)
class Recipe:
    quant_type: QuantType | None = None
    group_size: int | str | None = None
    asymmetric: bool = False
    overrides: Sequence[tuple[str, str]] = ()  # patterns and schemes; a later one wins
    dynamic: bool = False
    mixed: bool = False
    for_export: ExportFormat | None = None

    def choices(
        self,
        linears: Mapping[str, Shape],
        tables: Mapping[str, Shape],
        table_scheme: str = "16",
        unmixed: Collection[str] = (),
    ) -> Choices:
        """A layer's last choice is its most exact."""
        base = self.base()
        named = dict.fromkeys(tables, table_scheme) | self._overridden([*linears, *tables])
        choices: Choices = {}
        for name, shape in {**linears, **tables}.items():
            if name in named:
                choices[name] = [self._parse(named[name], name, shape)]
            else:
                own = self._fitted(base, name, shape, stated=self.group_size is not None)
                choices[name] = (
                    self._mixed_choices(own, shape) if self.mixed and name not in unmixed else [own]
                )
        if self.for_export == "compressed-tensors" and (
            fault := vllm.fusion_fault({name: tuple(choices[name]) for name in linears})
        ):
            raise SnugfitError(f"{fault}; name all of them in --override, or none.")
        narrow = [name for name in linears if name not in named and not base.fits(linears[name])]
        if narrow:
            instead = self._fitted(base, narrow[0], linears[narrow[0]], stated=False)
            log.warning(
                f"Groups of {base.group} do not divide the width of {len(narrow)} layers, such as "
                f"{narrow[0]}, which has {instead or '16 bits'} in place of {base}."
            )
        return choices

    def bundle_of(self, name: str) -> str:
        """vLLM joins some layers into one matrix, and cannot if their schemes differ."""
        return vllm.fused_name(name) if self.for_export == "compressed-tensors" else name

    def base(self) -> Scheme:
        default = _EXPORTED_TYPES[self.for_export][0] if self.for_export else "iq4_nl"
        if self.dynamic:
            if self.mixed or self.asymmetric or self.quant_type not in (None, "int8"):
                raise SnugfitError(
                    "--method dynamic takes symmetric int8 weights, and no mixed sizes."
                )
            default = "int8"
        elif self.asymmetric:
            default = "int4"
        scheme = self._scheme(self.quant_type or default, self.asymmetric)
        if self.mixed and scheme.bits != 4:
            raise SnugfitError("With a size to meet, --type names the 4-bit type of the mixture.")
        return scheme

    def _scheme(self, quant_type: str, asymmetric: bool) -> Scheme:
        group: Granularity = "channel" if self.dynamic else 64 if quant_type == "nf4" else 32
        if self.group_size is not None:
            text = str(self.group_size).replace("-1", "channel")  # as GPTQ's tools write it
            group = int(text) if text.isdecimal() and len(text) < 10 else cast(Granularity, text)
        try:
            scheme = Scheme(cast(QuantType, quant_type), group)
            if asymmetric:
                gguf = self.for_export == "gguf"
                scheme = dataclasses.replace(scheme, offset="minimum" if gguf else "zero_point")
        except ValueError as error:
            raise SnugfitError(f"Cannot quantize to {quant_type}/{group!s:.20}: {error}.") from None
        return self._exportable(scheme)

    def _parse(self, text: str, name: str, shape: Shape) -> Scheme | None:
        if text == "16":
            return None
        if "/" not in text:
            scheme = self._scheme(text, asymmetric=False)
            return self._fitted(scheme, name, shape, stated=self.group_size is not None)
        try:
            return self._fitted(self._exportable(Scheme.parse(text)), name, shape, stated=True)
        except ValueError as error:
            raise SnugfitError(f"Cannot quantize to {text}: {error}.") from None

    def _fitted(self, scheme: Scheme, name: str, shape: Shape, stated: bool) -> Scheme | None:
        if scheme.fits(shape):
            return scheme

        def usable(*groups: Granularity) -> list[Scheme]:
            schemes = (dataclasses.replace(scheme, group=group) for group in groups)
            return [each for each in schemes if each.fits(shape) and self._can_export(each)]

        if stated:
            sizes = [str(each.group) for each in usable(*range(GROUP_STEP, 257, GROUP_STEP))]
            raise SnugfitError(
                f"Groups of {scheme.group} do not divide the {shape[1]} inputs of {name}; "
                f"use a group size of {' or '.join([*sizes, 'channel'])}."
            )
        return next(iter(usable(32, "channel")), None)

    def _mixed_choices(self, own: Scheme | None, shape: Shape) -> list[Scheme | None]:
        if own is None:
            return [None]
        free = self.group_size is None and self.for_export != "gguf" and own.group != "channel"
        menu = [
            Scheme(quant_type, group, "none" if quant_type == "int8" else own.offset)
            for quant_type in ("int2", "int3", own.quant_type, "int5", "int6", "int8")
            for group in (_MIXED_GROUPS if free else [own.group])
        ]
        return [*(each for each in menu if each.fits(shape) and self._can_export(each)), None]

    def _can_export(self, scheme: Scheme) -> bool:
        """Whether the format to export to can hold the scheme."""
        if self.for_export is None:
            return True
        if self.for_export == "compressed-tensors":
            return vllm.has_kernel(scheme, self.dynamic)
        return not self.dynamic and scheme in _EXPORTED_SCHEMES[self.for_export]

    def _exportable(self, scheme: Scheme) -> Scheme:
        if self.for_export and not self._can_export(scheme):
            if self.dynamic:
                raise SnugfitError(
                    "--method dynamic can be exported only to compressed-tensors, and only as "
                    "int8/channel or int8/tensor."
                )
            if self.for_export == "compressed-tensors":
                raise SnugfitError(f"vLLM has no kernel for {scheme}; it takes {vllm.SCHEMES}.")
            group = _EXPORTED_SCHEMES[self.for_export][0].group
            raise SnugfitError(
                f"{self.for_export} cannot hold {scheme}; it takes "
                f"{', '.join(_EXPORTED_TYPES[self.for_export])} in groups of {group}."
            )
        return scheme

    def _overridden(self, names: Sequence[str]) -> dict[str, str]:
        named: dict[str, str] = {}
        for pattern, scheme in self.overrides:
            found = [name for name in names if _matches(name.removesuffix(".weight"), pattern)]
            if not found:
                raise SnugfitError(
                    f"The override {pattern!r} matches no layer; names are like "
                    f"{names[0].removesuffix('.weight')}, and a pattern matches their end."
                )
            named |= dict.fromkeys(found, scheme)
        return named


def parse_overrides(texts: Iterable[str]) -> list[tuple[str, str]]:
    overrides = []
    for each in texts:
        pattern, _, scheme = each.partition("=")
        if not (pattern and scheme):
            raise SnugfitError(f"--override takes LAYERS=SCHEME, as in v_proj=int8, not {each!r}.")
        overrides.append((pattern, scheme))
    return overrides


def _matches(name: str, pattern: str) -> bool:
    return fnmatchcase(name, pattern) or fnmatchcase(name, f"*.{pattern}")


def size_of(scheme: Scheme | None, shape: Shape) -> int:
    return scheme.nbytes(shape) if scheme else 2 * math.prod(shape)
