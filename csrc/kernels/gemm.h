// The fp32 product of matrices that are already in cache: attention's tiles and LoRA's factors.
#pragma once

#include "kernels/rows.h"

namespace snugfit {
namespace {

// The left factor is read value by value, so it may have any layout.
struct Strided {
  const float* data;
  Index row_stride, col_stride;
};

INLINE Strided plain(const Matrix& m) { return {(const float*)m.data, m.stride, 1}; }
INLINE Strided transposed(const Matrix& m) { return {(const float*)m.data, 1, m.stride}; }

enum Mode { kOverwrite, kAdd };

template <int Rows, int Vectors>
NOINLINE void gemm_tile(const Matrix& c, Mode mode, const Strided& a, const Matrix& b, Index row,
                        Index col) {
  if constexpr (Rows > 1)
    if (c.rows - row < Rows) return gemm_tile<Rows - 1, Vectors>(c, mode, a, b, row, col);
  const Index c_stride = c.stride, a_stride = a.row_stride, a_step = a.col_stride;
  const Index b_step = b.stride;
  float* out = float_row(c, row) + col;
  const float *left = a.data + row * a_stride, *right = float_row(b, 0) + col;
  Floats sums[Rows][Vectors];
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v)
      sums[r][v] = mode == kAdd ? load(out + r * c_stride + v * kLanes) : Floats{};
  for (Index k = b.rows; k > 0; --k, left += a_step, right += b_step) {
    Floats w[Vectors];
    UNROLL for (int v = 0; v < Vectors; ++v) w[v] = load(right + v * kLanes);
    UNROLL for (int r = 0; r < Rows; ++r) {
      const Floats x = splat(left[r * a_stride]);
      UNROLL for (int v = 0; v < Vectors; ++v) sums[r][v] = fma(x, w[v], sums[r][v]);
    }
  }
  UNROLL for (int r = 0; r < Rows; ++r)
    UNROLL for (int v = 0; v < Vectors; ++v) store(out + r * c_stride + v * kLanes, sums[r][v]);
}

// `c = a * b` or `c += a * b`. The width of `c` is a whole number of vectors.
template <int Vectors = kTileVectors>
void gemm(const Matrix& c, Mode mode, const Strided& a, const Matrix& b, Index col = 0) {
  // A narrow tile is taller, to have enough sums in flight.
  constexpr int kRows = Vectors <= kTileVectors / 2 ? 8 : kFloatRows;
  for (; col + Vectors * kLanes <= c.cols; col += Vectors * kLanes)
    for (Index row = 0; row < c.rows; row += kRows)
      gemm_tile<kRows, Vectors>(c, mode, a, b, row, col);
  if constexpr (Vectors > 1)
    if (col < c.cols) gemm<Vectors - 1>(c, mode, a, b, col);
}

}  // namespace
}  // namespace snugfit
