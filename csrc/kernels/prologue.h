// RMSNorm and gated activations, a row at a time. The backward computes their results again, so
// those are never stored.
#pragma once

#include "kernels/rows.h"
#include "kernels/tasks.h"

namespace snugfit {
namespace {

// Applies a prologue to the rows of `x`. Its results are `width` floats, zero past the row's end.
class PrologueRows {
 public:
  PrologueRows(const Prologue& p, const Matrix& x, Index width)
      : p_(p), x_(x), width_(width), gains_(p.kind == Prologue::norm ? width : 0) {
    if (p.kind != Prologue::norm) return;
    const Row weight(p.weight, 0);
    for (Index i = 0; i < width; i += kLanes) store(gains_ + i, weight[i] + p.offset);
  }

  NOINLINE void forward(Index row, float* y) const {
    if (row + 1 < x_.rows) Row(x_, row + 1).prefetch();
    if (p_.kind == Prologue::none) return copy(Row(x_, row), y, width_);
    if (p_.kind == Prologue::norm) {
      const float scale = inverse_rms(row), *gains = gains_;
      const auto scaled = [=](Index i, auto x)
                              INLINED { store(y + i, x[i] * scale * load(gains + i)); };
      return for_each_vector(width_, scaled, Row(x_, row));
    }
    const auto gated = [y, kind = p_.kind](Index i, auto gate, auto up)
                           INLINED { store(y + i, activate(gate[i], kind).value * up[i]); };
    for_each_vector(width_, gated, half(x_, row, 0), half(x_, row, 1));
  }

  // Writes the result to `y` again and, from its gradient, that of `x`. `dy` may start at `dx`.
  NOINLINE void backward(Index row, float* y, const Matrix& dy, const Matrix& dx) const {
    if (row + 1 < x_.rows) Row(x_, row + 1).prefetch(), Row(dx, row + 1).prefetch();
    if (p_.kind != Prologue::norm) {
      const auto ungated = [y, kind = p_.kind](Index i, auto gate, auto up, auto dresult,
                                               auto dgate, auto dup) INLINED {
        const auto [value, slope] = activate(gate[i], kind);
        const Floats d = dresult[i], u = up[i];
        store(y + i, value * u);
        dgate.set(i, d * u * slope);
        dup.set(i, d * value);
      };
      return for_each_vector(width_, ungated, half(x_, row, 0), half(x_, row, 1), Row(dy, row),
                             half(dx, row, 0), half(dx, row, 1));
    }
    const float scale = inverse_rms(row), *gains = gains_;
    Floats along = {};
    const auto scaled = [=, &along](Index i, auto x, auto d) INLINED {
      const Floats result = x[i] * scale * load(gains + i);
      along = fma(result, d[i], along);
      store(y + i, result);
    };
    for_each_vector(width_, scaled, Row(x_, row), Row(dy, row));
    const float pull = sum_lanes(along) / x_.cols * scale;
    const auto unscaled = [=](Index i, auto x, auto d, auto out) INLINED {
      out.set(i, (d[i] * load(gains + i) - x[i] * pull) * scale);
    };
    for_each_vector(x_.cols, unscaled, Row(x_, row), Row(dy, row), Row(dx, row));
  }

 private:
  static INLINE Row half(const Matrix& m, Index row, Index which) {
    return Row(columns(m, which * (m.cols / 2), m.cols / 2), row);
  }

  INLINE float inverse_rms(Index row) const {
    Floats squares = {};
    const auto add = [&](Index i, auto x) INLINED { squares = fma(x[i], x[i], squares); };
    for_each_vector(x_.cols, add, Row(x_, row));
    return 1 / __builtin_sqrtf(sum_lanes(squares) / x_.cols + p_.eps);
  }

  const Prologue p_;
  const Matrix x_;
  const Index width_;
  const Scratch<float> gains_;
};

// Calls `visit(prologue, row, result)` on every row of `x`, with room for a result.
template <class Visit>
void for_each_row(const Matrix& x, const Prologue& p, const Visit& visit) {
  const Index width = round_up(x.cols, kLanes);
  const PrologueRows prologue(p, x, width);
  parallel(x.rows, ceil_div(1 << 14, width), [&](Index first, Index last) {
    const Scratch<float> result(width);
    for (Index row = first; row < last; ++row) visit(prologue, row, result);
  });
}

void norm(const Matrix& x, const Prologue& p, const Matrix& y) {
  for_each_row(x, p, [&](const PrologueRows& prologue, Index row, float* result) {
    prologue.forward(row, result);
    copy(result, Row(y, row));
  });
}

void norm_backward(const Matrix& x, const Prologue& p, const Matrix& dy, const Matrix& dx) {
  for_each_row(x, p, [&](const PrologueRows& prologue, Index row, float* result) {
    prologue.backward(row, result, dy, dx);
  });
}

}  // namespace
}  // namespace snugfit
