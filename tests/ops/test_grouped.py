"""Every type, group and offset on every instruction set, against plain arithmetic."""

import itertools
from typing import get_args

import pytest
import torch

from snugfit import ops
from snugfit.ops.backends import reference
from snugfit.ops.formats.grouped import Unpacked, code_values, pack, split_rows, unpack
from snugfit.ops.specs import LinearWeights
from snugfit.options.scheme import Offset, QuantType, Scheme

SCHEMES = [
    Scheme(quant_type, group, offset)
    for quant_type, group, offset in itertools.product(
        get_args(QuantType), [32, 64, 96, 128, "channel", "tensor"], get_args(Offset)
    )
    if quant_type.startswith("int") or offset == "none"
]


def random_unpacked(scheme, seed):
    torch.manual_seed(seed)
    rows = [1, 7, 70][seed % 3]
    width = (
        scheme.group * (1 + seed % 4) if isinstance(scheme.group, int) else [9, 64, 200][seed % 3]
    )
    codes = torch.randint(1 << scheme.bits, (rows, width), dtype=torch.uint8)
    shape = scheme.scales_shape((rows, width))
    scales = ((torch.rand(shape) + 0.5) * torch.randn(shape).sign() / 100).half().float()
    offsets = {
        "none": None,
        "zero_point": torch.randint(1 << scheme.bits, shape).float(),
        "minimum": (torch.randn(shape) / 10).half().float(),
    }
    return Unpacked(codes, scales, offsets[scheme.offset], scheme)


def cases():
    for index, scheme in enumerate(SCHEMES):
        plain = random_unpacked(scheme, index + index // 7)
        yield pack(plain), plain.values()


@pytest.mark.slow
def test_packing_loses_nothing_and_takes_the_bytes_that_the_scheme_says():
    for weight, values in cases():
        assert torch.equal(unpack(weight).values(), values)
        assert weight.nbytes == weight.scheme.nbytes(weight.shape)
        rows = torch.randint(len(values), (5,))
        assert torch.equal(weight.dequantize_rows(rows), values[rows])
        assert torch.equal(torch.cat([unpack(p).values() for p in split_rows(weight, 3)]), values)
        assert Scheme.parse(str(weight.scheme)) == weight.scheme


def test_the_bytes_are_those_of_the_documented_layout():
    codes = torch.zeros(1, 64, dtype=torch.uint8)
    codes[0, 0], codes[0, 1], codes[0, 9] = 0b010011, 0b100101, 0b110000
    packed = pack(Unpacked(codes, torch.ones(1, 1), None, Scheme("int6", 64)))
    planes = [0b01, 0b10, *[0] * 6, 0b10, 0b10, *[0] * 6]
    assert packed.codes[0].tolist() == [0x35, *[0] * 31, *planes]
    assert packed.scales[0].tolist() == [0x00, 0x3C]


@pytest.mark.slow
def test_dequantizing_is_exact(isa):
    for weight, values in cases():
        assert torch.equal(ops.dequantize(weight), values), weight.scheme


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 13])
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("int8", 3e-2)])
def test_matmuls_and_their_gradients(isa, precision, tolerance, rows):
    for weight, values in cases():
        x = torch.randn(rows, values.shape[1], requires_grad=True)
        dy = torch.randn(rows, len(values))
        y = ops.fused_linear(x, [LinearWeights(weight)], precision, residual=torch.zeros_like(dy))
        [dx] = torch.autograd.grad(y, x, dy)
        for ours, left, right in ((y, x, values.T), (dx, dy, values)):
            typical = (left.square() @ right.square()).sum().sqrt()
            assert (ours - left @ right).norm() <= tolerance * typical, weight.scheme


@pytest.mark.parametrize("rows", [1, 8])
@pytest.mark.parametrize("quant_type", ["int4", "int6", "int8", "iq4_nl"])
def test_the_largest_codes_do_not_saturate(isa, quant_type, rows):
    scheme = Scheme(quant_type, "channel")
    codes = torch.tensor([[0], [(1 << scheme.bits) - 1]], dtype=torch.uint8).expand(2, 128)
    plain = Unpacked(codes, torch.ones(2, 1), None, scheme)
    y = ops.fused_linear(torch.ones(rows, 128), [LinearWeights(pack(plain))], "int8")
    torch.testing.assert_close(y.float(), plain.values().sum(1).expand(rows, 2), rtol=1e-2, atol=0)


@pytest.mark.slow
def test_a_packed_head_gives_the_loss_of_its_values(isa):
    for weight, values in itertools.islice(cases(), 2, None, 9):
        x, targets = torch.randn(5, values.shape[1]), torch.randint(len(values), (5,))
        expected = reference.token_losses(x, values, targets, "fp32", 0.0)
        ours = ops.token_losses(x, weight, targets, "fp32")
        torch.testing.assert_close(ours, expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("quant_type", ["int3", "int8", "nf4", "iq4_nl"])
@pytest.mark.parametrize(("rows", "width"), [(1, 1000), (32, 67), (128, 5)])
def test_rounding_with_feedback_takes_the_nearest_value_given_earlier_rows(
    isa, quant_type, rows, width
):
    torch.manual_seed(0)
    table, feedback = code_values(Scheme(quant_type)), torch.randn(rows, rows) / 20
    targets, origins = torch.randn(2, rows, width) * table[0] / 2
    for rounding in (ops.round_with_feedback, reference.round_with_feedback):
        chosen = rounding(targets, origins, feedback, table, quant_type.startswith("int"))
        wanted = targets + feedback.tril(-1) @ (origins - chosen)
        closest = (wanted[..., None] - table).abs().amin(2)
        assert torch.isin(chosen, table).all()
        assert ((wanted - chosen).abs() <= closest - 1e-4 * table[0]).all()
