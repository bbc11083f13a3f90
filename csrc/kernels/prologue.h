// RMSNorm and gated activations, a row at a time. The backward computes their results again, so
// those are never stored.
#pragma once

#include "kernels/rows.h"
#include "kernels/tasks.h"

namespace snugfit {
namespace {

INLINE bool is_gate(const Prologue& p) {
  return p.kind == Prologue::silu || p.kind == Prologue::gelu_tanh;
}

INLINE float inverse_rms(Row x, float eps) {
  Floats squares = {};
  for (Index i = 0; i < x.size; i += kLanes) {
    const Floats v = x[i];
    squares = fma(v, v, squares);
  }
  return 1 / __builtin_sqrtf(sum_lanes(squares) / x.size + eps);
}

// `y` may be wider than the result; the rest becomes zero.
NOINLINE void apply(const Prologue p, const Matrix& x, Index row, const Row y) {
  if (is_gate(p)) {
    const Index width = x.cols / 2;
    const Row gate(columns(x, 0, width), row), up(columns(x, width, width), row);
    for (Index i = 0; i < y.size; i += kLanes) y.set(i, activate(gate[i], p.kind).value * up[i]);
  } else if (p.kind == Prologue::norm) {
    const Row in(x, row), weight(p.weight, 0);
    const float scale = inverse_rms(in, p.eps);
    for (Index i = 0; i < y.size; i += kLanes) y.set(i, in[i] * scale * (weight[i] + p.offset));
  } else {
    copy(Row(x, row), y);
  }
}

// Writes the result to `y` again and, from its gradient, that of `x`. `dy` may be the start of `dx`.
NOINLINE void reverse(const Prologue p, const Matrix& x, Index row, const Row y, const Row dy,
                      const Matrix& dx) {
  if (is_gate(p)) {
    const Index width = x.cols / 2;
    const Row gate(columns(x, 0, width), row), up(columns(x, width, width), row);
    const Row dgate(columns(dx, 0, width), row), dup(columns(dx, width, width), row);
    for (Index i = 0; i < y.size; i += kLanes) {
      const auto [value, slope] = activate(gate[i], p.kind);
      const Floats d = dy[i], u = up[i];
      y.set(i, value * u);
      dgate.set(i, d * u * slope);
      dup.set(i, d * value);
    }
    return;
  }
  const Row in(x, row), weight(p.weight, 0), out(dx, row);
  const float scale = inverse_rms(in, p.eps);
  Floats along = {};
  for (Index i = 0; i < y.size; i += kLanes) {
    const Floats result = in[i] * scale * (weight[i] + p.offset);
    along = fma(result, dy[i], along);
    y.set(i, result);
  }
  const float pull = sum_lanes(along) / in.size * scale;
  for (Index i = 0; i < in.size; i += kLanes)
    out.set(i, (dy[i] * (weight[i] + p.offset) - in[i] * pull) * scale);
}

constexpr Index kValuesPerTask = 1 << 14;

void norm(const Matrix& x, const Prologue& p, const Matrix& y) {
  parallel(x.rows, ceil_div(kValuesPerTask, x.cols), [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) apply(p, x, row, Row(y, row));
  });
}

void norm_backward(const Matrix& x, const Prologue& p, const Matrix& dy, const Matrix& dx) {
  parallel(x.rows, ceil_div(kValuesPerTask, x.cols), [&](Index first, Index last) {
    const Scratch<float> unused(x.cols);
    for (Index row = first; row < last; ++row)
      reverse(p, x, row, Row(floats(unused, 1, x.cols), 0), Row(dy, row), dx);
  });
}

}  // namespace
}  // namespace snugfit
