// Products with a frozen weight. A task unpacks a piece that fits the L1 cache, runs all its rows
// past it, and goes on to the next piece: no larger float copy of the weight ever exists.
#pragma once

#include "kernels/gemm.h"
#include "kernels/packing.h"

namespace snugfit {
namespace {

constexpr Index kPieceBytes = 24 << 10;
constexpr Index kTaskRows = 1200;  // a task's sums stay in the L2 cache
constexpr Index kWriteRows = 24;   // finished sums that go out together, while still in L1

enum Direction { kForward, kBackward };  // x * w^T, or dy * w

alignas(64) constexpr float kZeros[max(kFloatRows, kIntRows) * kPanel] = {};

// A tile of `sums` becomes that of `before` plus `groups` groups of products. Rows are `kPanel`
// apart.
template <class A>
NOINLINE void multiply_tile(const typename PackedInput<A>::Tile* x, const float* x_scales,
                            const PackedWeight<A>* w, Index groups, Index col, const float* before,
                            float* sums) {
  const auto each = [](auto visit) INLINED {
    UNROLLED_FOR (int r = 0; r < A::kRows; ++r)
      UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) visit(r, v);
  };
  const auto at = [=](int v) INLINED { return col + v * kLanes; };
  Floats totals[A::kRows][kTileVectors];
  each([&](int r, int v) INLINED { totals[r][v] = load(before + r * kPanel + at(v)); });
  for (Index g = 0; g < groups; ++g) {
    const auto add_group = [&](auto& tile) INLINED {
      UNROLLED_FOR (int word = 0; word < kWords<A>; ++word) {
        if (word * 64 < int(sizeof *x))
          __builtin_prefetch((const char*)(x + g) + 2 * sizeof *x + word * 64);
        Ints weights[kTileVectors];
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
          weights[v] = load<Ints>(w[g].words[word] + at(v));
        each([&](int r, int v) INLINED {
          tile[r][v] = A::dot(tile[r][v], splat(x[g].words[r][word]), weights[v]);
        });
      }
    };
    if constexpr (A::kScaled) {
      Ints tile[A::kRows][kTileVectors];
      each([&](int r, int v) INLINED { tile[r][v] = load<Ints>(w[g].starts + at(v)); });
      add_group(tile);
      each([&](int r, int v) INLINED {
        const Floats scale = load(w[g].scales + at(v)) * x_scales[g * A::kRows + r];
        totals[r][v] = fma(to_floats(tile[r][v]), scale, totals[r][v]);
      });
    } else {
      add_group(totals);
    }
  }
  each([&](int r, int v) INLINED { store(sums + r * kPanel + at(v), totals[r][v]); });
}

// A task's share of a product.
struct Patch {
  Index panel;  // counted over all the outputs
  Index first_row, last_row;
};

// Whole panels need each weight unpacked only once, so rows are split only to keep threads busy.
template <class A, class Task>
void for_each_patch(Index panels, Index rows, const Task& task) {
  const Index tiles = ceil_div(rows, A::kRows), bands = ceil_div(rows, kTaskRows);
  const Index threads = thread_count(), left = panels * bands % threads;
  const Index whole = panels * bands - left, splits = left ? threads / left : 1;
  parallel(whole + left * splits, [&](Index i) {
    const Index unit = i < whole ? i : whole + (i - whole) / splits;
    const Index parts = i < whole ? 1 : splits;
    const Index part = unit / panels * parts + (i < whole ? 0 : (i - whole) % splits);
    const auto edge = [&](Index n) { return min(rows, tiles * n / (bands * parts) * A::kRows); };
    if (edge(part) < edge(part + 1)) task(Patch{unit % panels, edge(part), edge(part + 1)});
  });
}

// One panel of a result: `to = product + left * right + bias + residual`. Terms may be absent.
struct Output {
  Matrix to;
  Matrix left, right;  // LoRA's factors, `[rows, rank]` and `[rank, kPanel]`
  Matrix bias, residual;

  INLINE void prefetch(Index row, Index count) const {
    for (Index r = row; r < row + count; ++r) {
      Row(to, r).prefetch();
      if (residual.data) Row(residual, r).prefetch();
    }
  }

  NOINLINE void write(Index row, const Matrix& sums, Arithmetic arithmetic) const {
    if (right.rows) gemm(sums, kAdd, plain(row_range(left, row, sums.rows)), right, arithmetic);
    for (Index r = 0; r < sums.rows; ++r) {
      float* values = float_row(sums, r);
      if (bias.data) add(Row(bias, 0), values);
      if (residual.data) add(Row(residual, row + r), values);
      copy(values, Row(to, row + r));
    }
  }
};

// Sums a patch over `layers`, whose groups follow each other in `x`. `panel` is the patch's first
// column in the layers' own outputs.
template <class A>
void multiply(const PackedInput<A>& x, const Layer* layers, Index layer_count, Direction direction,
              Index panel, const Patch& patch, const Output& output) {
  const Index rows = patch.last_row - patch.first_row;
  const Scratch<float> sums(round_up(rows, A::kRows) * kPanel);
  constexpr Index kPiece = max<Index>(2, kPieceBytes / sizeof(PackedWeight<A>));
  const Scratch<PackedWeight<A>> piece(kPiece);
  Index done = 0;
  for (const Layer* layer = layers; layer < layers + layer_count; ++layer) {
    const Weight& w = layer->weight;
    const Index groups = ceil_div(direction == kForward ? w.cols : w.rows, kGroup);
    const Index step = ceil_div(groups, ceil_div(groups, kPiece));
    for (Index group = 0; group < groups; group += step) {
      const Index count = min(step, groups - group);
      const bool last = done + count == x.groups;
      (direction == kForward ? pack_forward<A> : pack_backward<A>)(w, panel, group, count, piece);
      for (Index row = patch.first_row, written = row; row < patch.last_row; row += A::kRows) {
        float* tile = sums + (row - patch.first_row) * kPanel;
        const Index height = min<Index>(A::kRows, patch.last_row - row);
        if (last) output.prefetch(row, height);
        for (Index col = 0; col < kPanel; col += kTileVectors * kLanes)
          multiply_tile<A>(x.tile(row, done), x.scales(row, done), piece, count, col,
                           done ? tile : kZeros, tile);
        const Index end = row + height;
        if (!last || (end - written < kWriteRows && end < patch.last_row)) continue;
        output.write(
            written,
            row_range(floats(sums, rows, kPanel), written - patch.first_row, end - written),
            A::kKind);
        written = end;
      }
      done += count;
    }
  }
}

INLINE Matrix panel_of(const Matrix& m, Index first) {
  return columns(m, first, min(kPanel, m.cols - first));
}

}  // namespace
}  // namespace snugfit
