// A projection of very few rows, as in decoding. Memory sets the pace, so nothing is packed: each
// output is a dot product, and the weights are read once, in the order that they are stored.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/layers.h"
#include "kernels/prologue.h"

namespace snugfit {
namespace {

constexpr Index kStreamRows = 4;  // up to here, packing the weight costs more than it saves
constexpr int kTogether = 4;      // outputs summed at once, to hide the latency of each sum
constexpr Index kAhead = 4096;    // bytes

// The hint for data that is used once keeps the interpreter's own in the caches.
INLINE void read_ahead(const void* at) { __builtin_prefetch((const char*)at + kAhead, 0, 0); }

// A group of an input row in int8. Here the weights carry the bias that `dot_bytes` may need, as
// what cancels it is then the same for every output.
struct Rounded {
  PackedGroup<Int8> words;
  Ints start;
  PackedGroup<Int8> starts;   // the same for each vector, whose halves may differ in scale
  Floats sums[kByteVectors];  // of each lane's inputs, which is what an offset multiplies
};

constexpr int kWeightBias = kInputBias == 0 ? 0 : kWeightMax == 127 ? 128 : kWeightMax;

struct StreamedRow {
  float* values;  // zero up to a whole number of groups
  Rounded* rounded;
  float* scales;

  void round(Index groups) const {
    const Ints bias = (Ints)(Words{} + kWeightBias * 0x01010101u);
    for (Index g = 0; g < groups; ++g) {
      Group group;
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        group[v] = load(values + g * kGroup + v * kLanes);
      const float largest = max(kTiny, largest_magnitude(group));
      UNROLLED_FOR (Floats& v : group) v *= 127 / largest;
      Ints sum = {};
      UNROLLED_FOR (int v = 0; v < kWords<Int8> / kLanes; ++v) {
        rounded[g].words[v] = Int8::pack_along(group + 4 * v);
        rounded[g].starts[v] = -dot_bytes(Ints{}, bias, rounded[g].words[v]);
        rounded[g].sums[v] = to_floats(dot_bytes(Ints{}, splat(0x01010101), rounded[g].words[v]));
        sum += rounded[g].starts[v];
      }
      rounded[g].start = sum;
      scales[g] = largest * (1.f / 127);
    }
  }
};

// These give a vector for each of `count` outputs, whose lanes add up to it.

NOINLINE void dot_in_int8(const StreamedRow& x, const Weight& weight, Index first, Index count,
                          Floats* out) {
  const Weight w = weight;
  const Index groups = w.cols / kGroup, start = block_of(w, first, 0);
  const ByteLevels levels(levels_of(w), kWeightBias);
  for (Index at = 0; at < count * groups; at += 64)
    __builtin_prefetch(w.scales + start + count * groups + at, 0, 0);
  for (Index row = 0; row < count; row += kTogether) {
    Floats totals[kTogether] = {};
    std::size_t blocks[kTogether];
    UNROLLED_FOR (int i = 0; i < kTogether; ++i)
      blocks[i] = start + min(row + i, count - 1) * groups;
    for (Index g = 0; g < groups; ++g) {
      UNROLLED_FOR (int line = 0; line < kTogether * kCodeBytes; line += 64)
        read_ahead(w.codes + (blocks[0] + g * kTogether) * kCodeBytes + line);
      UNROLLED_FOR (int i = 0; i < kTogether; ++i) {
        const std::uint8_t* block = w.codes + (blocks[i] + g) * kCodeBytes;
        Ints sum = x.rounded[g].start;
        UNROLLED_FOR (int v = 0; v < kWords<Int8> / kLanes; ++v)
          sum =
              dot_bytes(sum, look_up(levels.bytes, block + v * 2 * kLanes), x.rounded[g].words[v]);
        totals[i] =
            fma(to_floats(sum), splat(x.scales[g] * block_scale(w, blocks[i] + g)), totals[i]);
      }
    }
    UNROLLED_FOR (int i = 0; i < kTogether; ++i) out[row + i] = totals[i] * levels.unit;
  }
}

template <int kBits, bool kOffsets>
NOINLINE void dot_grouped(const StreamedRow& x, const Weight& w, Index first, Index count,
                          Floats* out) {
  Grouped g = w.grouped;
  g.bits = kBits;
  const ByteLevels levels(g.levels, kWeightBias);
  const Index cols = w.cols, start = w.first_row + first;
  for (Index row = 0; row < count; ++row) {
    const GroupedRow from(g, start + row);
    __builtin_prefetch(g.scales + from.first_scale + kAhead / 16, 0, 0);
    Floats total = {};
    for (Index col = 0; col < cols; col += kGroup) {
      read_ahead(from.block(col));
      const Rounded& in = x.rounded[col / kGroup];
      const Index groups[] = {from.group(col), from.group(min(col + kHalf, cols - 1))};
      const Floats scales[] = {from.scale(groups[0]), from.scale(groups[1])};
      Floats part = {};
      UNROLLED_FOR (int v = 0; v < kByteVectors; ++v) {
        const auto early = lane_numbers() + v * kLanes < int(kHalf / 4);
        const Ints sum =
            dot_bytes(in.starts[v], levels.of(from.block(col), kBits, v, kWeightBias), in.words[v]);
        part = fma(to_floats(sum), early ? scales[0] : scales[1], part);
        if (kOffsets)
          part = fma(in.sums[v],
                     early ? from.offset(groups[0], scales[0]) : from.offset(groups[1], scales[1]),
                     part);
      }
      total = fma(part, splat(x.scales[col / kGroup]), total);
    }
    out[row] = total * levels.unit;
  }
}

template <int kBits = 8>
void dot_grouped_in_int8(const StreamedRow& x, const Weight& w, Index first, Index count,
                         Floats* out) {
  if constexpr (kBits > 2)
    if (w.grouped.bits < kBits)
      return dot_grouped_in_int8 < kBits == 8 ? 6 : kBits - 1 > (x, w, first, count, out);
  const bool offsets = w.grouped.zero_points || w.grouped.minima;
  (offsets ? dot_grouped<kBits, true> : dot_grouped<kBits, false>)(x, w, first, count, out);
}

INLINE Floats dot(const float* x, const Row row) {
  Floats sums[4] = {};
  const Index whole = row.size / kGroup * kGroup;
  const auto add_groups = [&](auto values, Index bytes) INLINED {
    for (Index i = 0; i < whole; i += kGroup) {
      UNROLLED_FOR (Index line = 0; line < kGroup * bytes; line += 64)
        read_ahead(row.data + i * bytes + line);
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        sums[v % 4] = fma(load(x + i + v * kLanes), values[i + v * kLanes], sums[v % 4]);
    }
  };
  if (row.type == Type::bf16) add_groups(FastRow<Type::bf16>{row.data}, 2);
  if (row.type == Type::f16) add_groups(FastRow<Type::f16>{row.data}, 2);
  if (row.type == Type::f32) add_groups(FastRow<Type::f32>{row.data}, 4);
  for (Index i = whole; i < row.size; i += kLanes) sums[0] = fma(load(x + i), row[i], sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

NOINLINE void dot_in_floats(const StreamedRow& x, const Weight& weight, Index first, Index count,
                            Floats* out) {
  const Weight w = weight;
  for (Index row = 0; row < count; ++row) {
    if (w.dense.data) {
      out[row] = dot(x.values, Row(w.dense, w.first_row + first + row));
      continue;
    }
    Floats sums[4] = {};
    for (Index col = 0; col < w.cols; col += kGroup) {
      Group group;
      read_group(w, first + row, col, group);
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        sums[v % 4] = fma(load(x.values + col + v * kLanes), group[v], sums[v % 4]);
    }
    out[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

// `count` outputs of one layer for one row. `low` is the layer's low-rank activations.
void stream_outputs(const StreamedRow& x, const Layer& layer, Arithmetic arithmetic,
                    const float* low, Index first, Index count, float* out) {
  const Matrix b = layer.b;
  if (b.data)
    for (Index i = 0; i < count; ++i) Row(b, first + i).prefetch();
  Floats sums[kGroup];
  const Weight& w = layer.weight;
  auto* multiply = dot_in_floats;
  if (arithmetic == Arithmetic::int8 && in_whole_blocks(w)) multiply = dot_in_int8;
  if (arithmetic == Arithmetic::int8 && w.grouped.codes && fits_bytes(w.grouped))
    multiply = dot_grouped_in_int8<>;
  multiply(x, w, first, count, sums);
  for (Index i = 0; i < count; ++i) {
    for (Index j = 0; j < b.cols; j += kLanes)
      sums[i] = fma(load(low + j), Row(b, first + i)[j], sums[i]);
    out[i] = sum_lanes(sums[i]);
  }
}

void stream(const Projection& p, const Matrix& residual, const Matrix& y) {
  const Index rows = p.x.rows, groups = ceil_div(p.layers->weight.cols, kGroup);
  const Scratch<float> values(rows * groups * kGroup), scales(rows * groups);
  const Scratch<Rounded> rounded(rows * groups);
  const auto x = [&](Index r) {
    return StreamedRow{values + r * groups * kGroup, rounded + r * groups, scales + r * groups};
  };
  const RowMap prologue(p.prologue, p.x, groups * kGroup);
  for (Index r = 0; r < rows; ++r) {
    prologue.apply(r, x(r).values);
    if (p.arithmetic == Arithmetic::int8) x(r).round(groups);
  }

  const Place total = totals(p);
  parallel(total.rank, kRankStep / 2, [&](Index first, Index last) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      for (Index j = max(first, at.rank); j < min(last, at.rank + padded_rank(layer)); ++j)
        for (Index r = 0; r < rows; ++r) {
          const bool padding = j - at.rank >= layer.a.rows;
          float_row(p.low_rank, r)[j] =
              padding ? 0 : layer.scale * sum_lanes(dot(x(r).values, Row(layer.a, j - at.rank)));
        }
    });
  });

  // Long stretches, as reading ahead starts afresh in each.
  const Index stretch = round_up(ceil_div(total.output, 4 * thread_count()), 16);
  parallel(total.output, stretch, [&](Index start, Index end) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index last = min(end - at.output, layer.weight.rows);
      for (Index first = max<Index>(0, start - at.output); first < last; first += kGroup)
        for (Index r = 0, count = min(kGroup, last - first); r < rows; ++r) {
          float out[kGroup] = {};
          const float* low = layer.a.data ? float_row(p.low_rank, r) + at.rank : nullptr;
          stream_outputs(x(r), layer, p.arithmetic, low, first, count, out);
          if (layer.bias.data) add(Row(columns(layer.bias, first, count), 0), out);
          if (residual.data) add(Row(columns(residual, at.output + first, count), r), out);
          copy(out, Row(columns(y, at.output + first, count), r));
        }
    });
  });
}

}  // namespace
}  // namespace snugfit
