"""Our NF4 against bitsandbytes', on the native kernels and on the reference."""

import pytest
import torch
from bitsandbytes import functional as bnb

from snugfit import SnugfitError, ops
from snugfit.ops.formats import nf4

pytestmark = pytest.mark.usefixtures("each_backend")


def test_the_tables_are_those_of_bitsandbytes():
    assert torch.equal(nf4.VALUES, bnb.get_4bit_type("nf4", device="cpu"))
    assert torch.equal(nf4.SCALE_VALUES, bnb.create_dynamic_map())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("shape", [(192, 576), (64, 64), (50, 100), (7, 9), (1, 1), (300, 130)])
def test_codes_and_values_are_those_of_bitsandbytes(shape, dtype):
    torch.manual_seed(0)
    weight = (torch.randn(shape) * torch.rand(shape[0], 1)).to(dtype)
    ours, count = ops.quantize_nf4(weight, "weight"), weight.numel()
    # As one row of whole blocks: bitsandbytes' CPU dequantizer takes each row to start a block.
    flat = nf4.in_rows(weight.float(), nf4.BLOCK).view(1, -1)
    codes, state = bnb.quantize_4bit(flat, blocksize=64, compress_statistics=True, quant_type="nf4")
    assert torch.equal(ours.codes.flatten(), codes.flatten())
    expected = bnb.dequantize_4bit(codes, state).flatten()[:count].view(shape)
    torch.testing.assert_close(ops.dequantize(ours), expected, rtol=1e-6, atol=0)


def test_a_weight_takes_4_13_bits():
    assert round(ops.quantize_nf4(torch.randn(512, 512), "weight").nbytes * 8 / 512**2, 2) == 4.13


def test_zeros_stay_exactly_zero():
    weight = torch.randn(4, 128)
    weight[1], weight[2, 5] = 0, 0
    assert not ops.dequantize(ops.quantize_nf4(weight, "weight"))[weight == 0].any()
    assert not ops.dequantize(ops.quantize_nf4(weight * 0, "weight")).any()


@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf])
@pytest.mark.parametrize("at", [0, 100, 349])
def test_a_weight_that_is_not_finite_is_named(value, at):
    weight = torch.randn(5, 70)
    weight.view(-1)[at] = value
    with pytest.raises(SnugfitError, match=r"layers\.3\.up_proj holds NaN or Inf"):
        ops.quantize_nf4(weight, "layers.3.up_proj")
