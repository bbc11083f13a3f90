"""Each weight format through the interface that all of them have."""

import pytest
import torch

from snugfit import ops
from snugfit.model.layers import Linear
from snugfit.options.scheme import Scheme
from snugfit.quantization.rounding import round_to_nearest

# How to make each, and the parameter names that checkpoints store for it.
FORMATS = {
    "nf4": (lambda w: ops.quantize_base(w, 4, "weight"), ["codes", "scales", "scale_groups"]),
    "int8": (lambda w: ops.quantize_base(w, 8, "weight"), ["codes", "scales"]),
    "int4/32/minimum": (
        lambda w: round_to_nearest(w, Scheme.parse("int4/32/minimum")),
        ["codes", "scales", "offsets"],
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_layer_holds_any_format_by_the_names_of_its_parts(name, each_backend):
    torch.manual_seed(0)
    (quantize, names), weight, layer = FORMATS[name], torch.randn(7, 96), Linear(96, 7)
    packed = quantize(weight)
    layer.hold(packed)
    assert list(layer.state_dict()) == names
    assert sum(each.nbytes for each in layer.parameters()) == packed.nbytes

    values = layer.half().merged_weight()
    assert (values - weight).norm() < 0.12 * weight.norm()
    assert torch.equal(packed.dequantize_rows(slice(1, 4)), values[1:4])
    assert torch.equal(torch.cat(list(ops.dequantize_panels(packed, 3))), values)
