// GEMV: a fused linear of very few rows, as in decoding. It is memory-bound, so nothing is packed:
// each output is a dot product, and the weights are read once, in the order that they are stored.
#pragma once

#include "kernels/arithmetic.h"
#include "kernels/layers.h"
#include "kernels/prologue.h"

namespace snugfit {
namespace {

constexpr Index kGemvRows = 4;  // up to here, packing the weight costs more than it saves
constexpr int kTogether = 4;    // outputs summed at once, to hide the latency of each sum
constexpr Index kAhead = 4096;  // bytes

// A non-temporal prefetch, so that the weights do not evict Python's own data from the caches.
INLINE void read_ahead(const void* at) { __builtin_prefetch((const char*)at + kAhead, 0, 0); }

// A block of an input row in int8. Here the weights carry the bias that `dot_bytes` may need, as
// what cancels it is then the same for every output.
struct Int8Block {
  PackedBlock<Int8> words;
  Ints start;
  PackedBlock<Int8> starts;   // the same for each vector, whose halves may differ in scale
  Floats sums[kByteVectors];  // of each lane's inputs, which is what an offset multiplies
};

constexpr int kWeightBias = kInputBias == 0 ? 0 : kWeightMax == 127 ? 128 : kWeightMax;

struct GemvInput {
  float* values;  // zero up to a whole number of blocks
  Int8Block* rounded;
  float* scales;

  void round(Index blocks) const {
    const Ints bias = (Ints)(Words{} + kWeightBias * 0x01010101u);
    for (Index b = 0; b < blocks; ++b) {
      Block vectors;
      UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v)
        vectors[v] = load(values + b * kBlock + v * kLanes);
      const float largest = max(kTiny, largest_magnitude(vectors));
      UNROLLED_FOR (Floats& v : vectors) v *= 127 / largest;
      Ints sum = {};
      UNROLLED_FOR (int v = 0; v < kWords<Int8> / kLanes; ++v) {
        rounded[b].words[v] = Int8::pack_along(vectors + 4 * v);
        rounded[b].starts[v] = -dot_bytes(Ints{}, bias, rounded[b].words[v]);
        rounded[b].sums[v] = to_floats(dot_bytes(Ints{}, splat(0x01010101), rounded[b].words[v]));
        sum += rounded[b].starts[v];
      }
      rounded[b].start = sum;
      scales[b] = largest * (1.f / 127);
    }
  }
};

// These give a vector for each of `count` outputs, whose lanes add up to it.

NOINLINE void gemv_nf4_in_int8(const GemvInput& x, const Weight& weight, Index first, Index count,
                               Floats* out) {
  const Weight w = weight;
  const Index blocks = w.cols / kBlock, start = block_of(w, first, 0);
  const Int8Codebook codebook(codebook_of(w), kWeightBias);
  for (Index at = 0; at < count * blocks; at += 64)
    __builtin_prefetch(w.nf4.scales + start + count * blocks + at, 0, 0);
  for (Index row = 0; row < count; row += kTogether) {
    Floats totals[kTogether] = {};
    std::size_t firsts[kTogether];
    UNROLLED_FOR (int i = 0; i < kTogether; ++i)
      firsts[i] = start + min(row + i, count - 1) * blocks;
    for (Index b = 0; b < blocks; ++b) {
      UNROLLED_FOR (int line = 0; line < kTogether * kCodeBytes; line += 64)
        read_ahead(w.nf4.codes + (firsts[0] + b * kTogether) * kCodeBytes + line);
      UNROLLED_FOR (int i = 0; i < kTogether; ++i) {
        const std::uint8_t* codes = w.nf4.codes + (firsts[i] + b) * kCodeBytes;
        Ints sum = x.rounded[b].start;
        UNROLLED_FOR (int v = 0; v < kWords<Int8> / kLanes; ++v)
          sum = dot_bytes(sum, look_up(codebook.bytes, codes + v * 2 * kLanes),
                          x.rounded[b].words[v]);
        totals[i] =
            fma(to_floats(sum), splat(x.scales[b] * block_scale(w, firsts[i] + b)), totals[i]);
      }
    }
    UNROLLED_FOR (int i = 0; i < kTogether; ++i) out[row + i] = totals[i] * codebook.unit;
  }
}

template <int kBits, bool kOffsets>
NOINLINE void gemv_grouped(const GemvInput& x, const Weight& w, Index first, Index count,
                           Floats* out) {
  Grouped g = w.grouped;
  g.bits = kBits;
  const Int8Codebook codebook(g.codebook, kWeightBias);
  const Index cols = w.cols, start = w.first_row + first;
  for (Index row = 0; row < count; ++row) {
    const GroupedRow from(g, start + row);
    __builtin_prefetch(g.scales + from.first_scale + kAhead / 16, 0, 0);
    Floats total = {};
    for (Index col = 0; col < cols; col += kBlock) {
      read_ahead(from.block(col));
      const Int8Block& in = x.rounded[col / kBlock];
      const Index groups[] = {from.group(col), from.group(min(col + kHalf, cols - 1))};
      const Floats scales[] = {from.scale(groups[0]), from.scale(groups[1])};
      Floats part = {};
      UNROLLED_FOR (int v = 0; v < kByteVectors; ++v) {
        const auto early = lane_numbers() + v * kLanes < int(kHalf / 4);
        const Ints sum = dot_bytes(
            in.starts[v], codebook.of(from.block(col), kBits, v, kWeightBias), in.words[v]);
        part = fma(to_floats(sum), early ? scales[0] : scales[1], part);
        if (kOffsets)
          part = fma(in.sums[v],
                     early ? from.offset(groups[0], scales[0]) : from.offset(groups[1], scales[1]),
                     part);
      }
      total = fma(part, splat(x.scales[col / kBlock]), total);
    }
    out[row] = total * codebook.unit;
  }
}

template <int kBits = 8>
void gemv_grouped_in_int8(const GemvInput& x, const Weight& w, Index first, Index count,
                          Floats* out) {
  if constexpr (kBits > 2)
    if (w.grouped.bits < kBits)
      return gemv_grouped_in_int8<(kBits == 8 ? 6 : kBits - 1)>(x, w, first, count, out);
  const bool offsets = w.grouped.zero_points || w.grouped.minima;
  (offsets ? gemv_grouped<kBits, true> : gemv_grouped<kBits, false>)(x, w, first, count, out);
}

INLINE Floats dot(const float* x, const Row row) {
  Floats sums[4] = {};
  const Index whole = row.size / kBlock * kBlock;
  const auto add_blocks = [&](auto values, Index bytes) INLINED {
    for (Index i = 0; i < whole; i += kBlock) {
      UNROLLED_FOR (Index line = 0; line < kBlock * bytes; line += 64)
        read_ahead(row.data + i * bytes + line);
      UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v)
        sums[v % 4] = fma(load(x + i + v * kLanes), values[i + v * kLanes], sums[v % 4]);
    }
  };
  if (row.type == Type::bf16) add_blocks(FastRow<Type::bf16>{row.data}, 2);
  if (row.type == Type::f16) add_blocks(FastRow<Type::f16>{row.data}, 2);
  if (row.type == Type::f32) add_blocks(FastRow<Type::f32>{row.data}, 4);
  for (Index i = whole; i < row.size; i += kLanes) sums[0] = fma(load(x + i), row[i], sums[0]);
  return (sums[0] + sums[1]) + (sums[2] + sums[3]);
}

NOINLINE void gemv_in_fp32(const GemvInput& x, const Weight& weight, Index first, Index count,
                           Floats* out) {
  const Weight w = weight;
  for (Index row = 0; row < count; ++row) {
    if (w.format == Format::dense) {
      out[row] = dot(x.values, Row(w.dense, w.first_row + first + row));
      continue;
    }
    Floats sums[4] = {};
    for (Index col = 0; col < w.cols; col += kBlock) {
      Block vectors;
      read_block(w, first + row, col, vectors);
      UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v)
        sums[v % 4] = fma(load(x.values + col + v * kLanes), vectors[v], sums[v % 4]);
    }
    out[row] = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }
}

// `count` outputs of one layer for one row. `low` is the layer's low-rank activations.
void gemv_outputs(const GemvInput& x, const Layer& layer, Arithmetic arithmetic, const float* low,
                  Index first, Index count, float* out) {
  const Matrix b = layer.b;
  if (b.data)
    for (Index i = 0; i < count; ++i) Row(b, first + i).prefetch();
  Floats sums[kBlock];
  const Weight& w = layer.weight;
  auto* kernel = gemv_in_fp32;
  if (arithmetic == Arithmetic::int8 && is_aligned_nf4(w)) kernel = gemv_nf4_in_int8;
  if (arithmetic == Arithmetic::int8 && w.format == Format::grouped && fits_bytes(w.grouped))
    kernel = gemv_grouped_in_int8<>;
  kernel(x, w, first, count, sums);
  for (Index i = 0; i < count; ++i) {
    for (Index j = 0; j < b.cols; j += kLanes)
      sums[i] = fma(load(low + j), Row(b, first + i)[j], sums[i]);
    out[i] = sum_lanes(sums[i]);
  }
}

void gemv(const FusedLinear& p, const Matrix& residual, const Matrix& y) {
  const Index rows = p.x.rows, blocks = ceil_div(p.layers->weight.cols, kBlock);
  const Scratch<float> values(rows * blocks * kBlock), scales(rows * blocks);
  const Scratch<Int8Block> rounded(rows * blocks);
  const auto x = [&](Index r) {
    return GemvInput{values + r * blocks * kBlock, rounded + r * blocks, scales + r * blocks};
  };
  const PrologueRows prologue(p.prologue, p.x, blocks * kBlock);
  for (Index r = 0; r < rows; ++r) {
    prologue.forward(r, x(r).values);
    if (p.arithmetic == Arithmetic::int8) x(r).round(blocks);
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

  // Long chunks, as prefetching starts afresh in each.
  const Index chunk = round_up(ceil_div(total.output, 4 * thread_count()), 16);
  parallel(total.output, chunk, [&](Index start, Index end) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index last = min(end - at.output, layer.weight.rows);
      for (Index first = max<Index>(0, start - at.output); first < last; first += kBlock)
        for (Index r = 0, count = min(kBlock, last - first); r < rows; ++r) {
          float out[kBlock] = {};
          const float* low = layer.a.data ? float_row(p.low_rank, r) + at.rank : nullptr;
          gemv_outputs(x(r), layer, p.arithmetic, low, first, count, out);
          if (layer.bias.data) add(Row(columns(layer.bias, first, count), 0), out);
          if (residual.data) add(Row(columns(residual, at.output + first, count), r), out);
          copy(out, Row(columns(y, at.output + first, count), r));
        }
    });
  });
}

}  // namespace
}  // namespace snugfit
