// The matmul with a frozen weight. A task unpacks a chunk of it that fits the L1 cache, multiplies
// all its rows by that, and goes on to the next chunk: the weight is never unpacked whole.
#pragma once

#include "kernels/small_matmul.h"
#include "kernels/packing.h"

namespace snugfit {
namespace {

constexpr Index kChunkBytes = 24 << 10;
constexpr Index kTaskRows = 1200;  // a task's sums stay in the L2 cache
constexpr Index kWriteRows = 24;   // finished sums that go out together, while still in L1

enum Direction { kForward, kBackward };  // x * w^T, or dy * w

alignas(64) constexpr float kZeros[max(kFloatRows, kIntRows) * kPanel] = {};

// For one tile, `sums = before + x * w` over `blocks` blocks. The row stride is `kPanel`.
template <class A>
NOINLINE void matmul_tile(const typename PackedInput<A>::Tile* x, const float* x_scales,
                          const PackedWeight<A>* w, Index blocks, Index col, const float* before,
                          float* sums) {
  const auto each = [](auto visit) INLINED {
    UNROLLED_FOR (int r = 0; r < A::kRows; ++r)
      UNROLLED_FOR (int v = 0; v < kTileVectors; ++v) visit(r, v);
  };
  const auto at = [=](int v) INLINED { return col + v * kLanes; };
  Floats totals[A::kRows][kTileVectors];
  each([&](int r, int v) INLINED { totals[r][v] = load(before + r * kPanel + at(v)); });
  for (Index b = 0; b < blocks; ++b) {
    const auto add_block = [&](auto& tile) INLINED {
      UNROLLED_FOR (int word = 0; word < kWords<A>; ++word) {
        if (word * 64 < int(sizeof *x))
          __builtin_prefetch((const char*)(x + b) + 2 * sizeof *x + word * 64);
        Ints weights[kTileVectors];
        UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
          weights[v] = load<Ints>(w[b].words[word] + at(v));
        each([&](int r, int v) INLINED {
          tile[r][v] = A::dot(tile[r][v], splat(x[b].words[r][word]), weights[v]);
        });
      }
    };
    if constexpr (A::kScaled) {
      Ints tile[A::kRows][kTileVectors];
      each([&](int r, int v) INLINED { tile[r][v] = load<Ints>(w[b].starts + at(v)); });
      add_block(tile);
      each([&](int r, int v) INLINED {
        const Floats scale = load(w[b].scales + at(v)) * x_scales[b * A::kRows + r];
        totals[r][v] = fma(to_floats(tile[r][v]), scale, totals[r][v]);
      });
    } else {
      add_block(totals);
    }
  }
  each([&](int r, int v) INLINED { store(sums + r * kPanel + at(v), totals[r][v]); });
}

// The part of the result that one task computes.
struct PanelTask {
  Index panel;  // counted over all the outputs
  Index first_row, last_row;
};

// Whole panels need each weight unpacked only once, so rows are split only to keep threads busy.
template <class A, class Visit>
void for_each_panel_task(Index panels, Index rows, const Visit& visit) {
  const Index tiles = ceil_div(rows, A::kRows), row_chunks = ceil_div(rows, kTaskRows);
  const Index threads = thread_count(), left = panels * row_chunks % threads;
  const Index whole = panels * row_chunks - left, splits = left ? threads / left : 1;
  parallel(whole + left * splits, [&](Index i) {
    const Index unit = i < whole ? i : whole + (i - whole) / splits;
    const Index parts = i < whole ? 1 : splits;
    const Index part = unit / panels * parts + (i < whole ? 0 : (i - whole) % splits);
    const auto edge = [&](Index n) {
      return min(rows, tiles * n / (row_chunks * parts) * A::kRows);
    };
    if (edge(part) < edge(part + 1)) visit(PanelTask{unit % panels, edge(part), edge(part + 1)});
  });
}

// One panel of a result: `to = matmul + left * right + bias + residual`. Terms may be absent.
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
    if (right.rows)
      small_matmul(sums, kAdd, plain(row_range(left, row, sums.rows)), right, arithmetic);
    for (Index r = 0; r < sums.rows; ++r) {
      float* values = float_row(sums, r);
      if (bias.data) add(Row(bias, 0), values);
      if (residual.data) add(Row(residual, row + r), values);
      copy(values, Row(to, row + r));
    }
  }
};

// Sums the matmuls of `layers`, whose blocks follow each other in `x`. `panel` is the task's
// first column in the layers' own outputs.
template <class A>
void matmul(const PackedInput<A>& x, const Layer* layers, Index layer_count, Direction direction,
            Index panel, const PanelTask& task, const Output& output) {
  const Index rows = task.last_row - task.first_row;
  const Scratch<float> sums(round_up(rows, A::kRows) * kPanel);
  constexpr Index kChunkBlocks = max<Index>(2, kChunkBytes / sizeof(PackedWeight<A>));
  const Scratch<PackedWeight<A>> chunk(kChunkBlocks);
  Index done = 0;
  for (const Layer* layer = layers; layer < layers + layer_count; ++layer) {
    const Weight& w = layer->weight;
    const Index blocks = ceil_div(direction == kForward ? w.cols : w.rows, kBlock);
    const Index step = ceil_div(blocks, ceil_div(blocks, kChunkBlocks));
    for (Index block = 0; block < blocks; block += step) {
      const Index count = min(step, blocks - block);
      const bool last = done + count == x.blocks;
      (direction == kForward ? pack_forward<A> : pack_backward<A>)(w, panel, block, count, chunk);
      for (Index row = task.first_row, written = row; row < task.last_row; row += A::kRows) {
        float* tile = sums + (row - task.first_row) * kPanel;
        const Index height = min<Index>(A::kRows, task.last_row - row);
        if (last) output.prefetch(row, height);
        for (Index col = 0; col < kPanel; col += kTileVectors * kLanes)
          matmul_tile<A>(x.tile(row, done), x.scales(row, done), chunk, count, col,
                         done ? tile : kZeros, tile);
        const Index end = row + height;
        if (!last || (end - written < kWriteRows && end < task.last_row)) continue;
        output.write(written,
                     row_range(floats(sums, rows, kPanel), written - task.first_row, end - written),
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
