// Every kernel, compiled over the file from simd/ that the target included first.
#pragma once

#include "kernels/attention.h"
#include "kernels/loss.h"
#include "kernels/project.h"
#include "kernels/rounding.h"

namespace snugfit {
namespace {

constexpr Kernels kAll = {quantize, dequantize,      norm, norm_backward, project, project_backward,
                          attend,   attend_backward, loss, round_in_turn, spin};

}  // namespace
}  // namespace snugfit
