"""GGML's blocks of 32 weights, filled with our codes as they are."""

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from snugfit.ops.formats.grouped import Unpacked
from snugfit.options.scheme import Scheme

BLOCK = 32
SCHEMES = {
    Type.Q4_0: Scheme("int4"),
    Type.Q4_1: Scheme("int4", offset="minimum"),
    Type.IQ4_NL: Scheme("iq4_nl"),
    Type.Q5_0: Scheme("int5"),
    Type.Q5_1: Scheme("int5", offset="minimum"),
    Type.Q8_0: Scheme("int8"),
}


def exact_type(scheme: Scheme) -> Type | None:
    """The smallest type that holds every value of a scheme. A larger group repeats its scale."""
    if not scheme.is_uniform:
        return Type.IQ4_NL if scheme.grid == "iq4_nl" else None
    # A zero point, taken from each code, leaves a signed number of one more bit.
    bits = scheme.bits + (scheme.offset == "zero_point")
    offset = "minimum" if scheme.offset == "minimum" else "none"
    for kind, own in SCHEMES.items():
        if own.is_uniform and own.offset == offset and own.bits >= bits:
            return kind
    return None


def in_blocks(weight: Unpacked, kind: Type) -> Tensor:
    """`[rows, bytes]`. `kind` must be the scheme's `exact_type`."""
    codes, scales, offsets, scheme = weight
    rows, bits = len(codes), SCHEMES[kind].bits
    codes = codes.unflatten(1, (-1, BLOCK))

    def each_block(values: Tensor) -> Tensor:
        repeats = codes.shape[1] // values.shape[1]
        return values.expand(rows, -1).repeat_interleave(repeats, dim=1)[..., None]

    parts = [each_block(scales).half().view(torch.uint8)]
    if offsets is not None and scheme.offset == "minimum":
        parts.append(each_block(offsets).half().view(torch.uint8))
    elif scheme.is_uniform:
        zero = 1 << (scheme.bits - 1) if offsets is None else each_block(offsets).short()
        codes = (codes.short() - zero + (1 << (bits - 1))).to(torch.uint8)
    if bits == 8:
        return torch.cat([*parts, codes ^ 128], dim=2).flatten(1)  # as signed bytes
    if bits == 5:  # the top bits come first, as a little-endian word
        top = (codes >> 4).unflatten(2, (4, 8)) << torch.arange(8, dtype=torch.uint8)
        parts.append(top.sum(3, dtype=torch.uint8))
    # A byte holds weight i in its low half, and weight i + 16 in its high half.
    return torch.cat([*parts, codes[..., :16] & 15 | codes[..., 16:] << 4], dim=2).flatten(1)
