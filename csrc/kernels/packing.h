// The operands of matmul.h, laid out in the order that its inner loop reads them.
#pragma once

#include "kernels/arithmetic.h"

namespace snugfit {
namespace {

constexpr Index kPanel = 64;  // output columns that a task computes

// The largest magnitude in each of `count` blocks, a block to a lane. Reducing them together takes
// a third of the shuffles.
INLINE Floats largest_of_blocks(const float* values, Index count) {
  Ints tops[kLanes];
  UNROLLED_FOR (int b = 0; b < kLanes; ++b) {
    tops[b] = (Ints)splat(kTiny);
    if (b < count)
      UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v)
        tops[b] = max(tops[b], magnitude(load(values + b * kBlock + v * kLanes)));
  }
  UNROLLED_FOR (int half = kLanes / 2; half > 0; half /= 2)
    UNROLLED_FOR (int b = 0; b < half; ++b) {
      Ints low, high;
      zip(tops[b], tops[b + half], low, high);
      tops[b] = max(low, high);
    }
  return (Floats)tops[0];
}

// Activations: for each tile of `A::kRows` rows, its blocks one after the other.
template <class A>
class PackedInput {
 public:
  struct Tile {
    std::int32_t words[A::kRows][kWords<A>];
  };

  const Index rows, blocks;

  PackedInput(Index rows, Index blocks)
      : rows(rows),
        blocks(blocks),
        tiles_(ceil_div(rows, A::kRows) * blocks),
        scales_(A::kScaled ? round_up(rows, A::kRows) * blocks : 0) {
    // The rows that fill the last tile are multiplied too, and then dropped.
    if (rows % A::kRows == 0) return;
    __builtin_memset(tile(rows, 0), 0, blocks * sizeof(Tile));
    if constexpr (A::kScaled) clear(scales(rows, 0), blocks * A::kRows);
  }

  INLINE Tile* tile(Index row, Index block) const {
    return tiles_ + row / A::kRows * blocks + block;
  }

  INLINE float* scales(Index row, Index block) const {
    return A::kScaled ? scales_ + (row / A::kRows * blocks + block) * A::kRows : nullptr;
  }

  // Packs `count` whole blocks of `values`.
  NOINLINE void pack(Index row, Index first_block, Index count, const float* values) const {
    const Index r = row % A::kRows;
    Tile* out = tile(row, first_block);
    float* out_scales = scales(row, first_block);
    for (Index first = 0; first < count; first += kLanes) {
      const Index last = min(count, first + kLanes);
      float factors[kLanes], block_scales[kLanes];
      if constexpr (A::kScaled) {
        const Floats largest = largest_of_blocks(values + first * kBlock, last - first);
        store(factors, 127.f / largest);
        store(block_scales, largest * (1.f / 127));
      }
      for (Index b = first; b < last; ++b) {
        Block vectors;
        UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v) {
          vectors[v] = load(values + b * kBlock + v * kLanes);
          if constexpr (A::kScaled) vectors[v] *= factors[b - first];
        }
        UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v) {
          const Ints words = A::pack_along(vectors + v * A::kPerWord);
          store(out[b].words[r] + v * kLanes, A::kScaled ? words ^ input_bias() : words);
        }
        if constexpr (A::kScaled) out_scales[b * A::kRows + r] = block_scales[b - first];
      }
    }
  }

 private:
  Scratch<Tile> tiles_;
  Scratch<float> scales_;
};

// One block of the inner dimension, for every column of a panel.
template <class A>
struct PackedWeight {
  std::int32_t words[kWords<A>][kPanel];
  float scales[kPanel];         // int8 only
  std::int32_t starts[kPanel];  // int8 only: what cancels `kInputBias`
};

// Packs blocks along the rows of a weight.
template <class A>
class RowPacker {
 public:
  explicit RowPacker(const Weight& weight) : w_(weight), codebook_(codebook_of(weight), 0) {}

  // Returns the scale that gives the values back.
  INLINE float operator()(Index row, Index col, PackedBlock<A>& words) const {
    if (A::kScaled && is_aligned_nf4(w_) && row < w_.rows) {
      // An NF4 block needs only a look-up to become int8.
      const std::size_t block = block_of(w_, row, col);
      UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
        words[v] = look_up(codebook_.bytes, w_.nf4.codes + block * kCodeBytes + v * 2 * kLanes);
      return block_scale(w_, block) * (1.f / kWeightMax);
    }
    if (A::kScaled && is_int8_already(w_) && row < w_.rows) {
      const GroupedRow from(w_.grouped, w_.first_row + row);
      UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
        words[v] = codebook_.of(from.block(col), w_.grouped.bits, v, 0);
      return from.scale(from.group(col))[0] * codebook_.unit;
    }
    Block vectors;
    read_block(w_, row, col, vectors);
    float scale = 1;
    if constexpr (A::kScaled) {
      const float largest = max(kTiny, largest_magnitude(vectors)), factor = kWeightMax / largest;
      UNROLLED_FOR (Floats& v : vectors) v *= factor;
      scale = largest * (1.f / kWeightMax);
    }
    UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
      words[v] = A::pack_along(vectors + v * A::kPerWord);
    return scale;
  }

 private:
  const Weight w_;
  const Int8Codebook codebook_;
};

template <class A>
INLINE void cancel_bias(PackedWeight<A>& out) {
  if constexpr (A::kScaled) {
    Ints sums[kPanel / kLanes] = {};
    if constexpr (kInputBias != 0)
      for (const auto& words : out.words)
        UNROLLED_FOR (int v = 0; v < kPanel / kLanes; ++v)
          sums[v] = dot_bytes(sums[v], input_bias(), load<Ints>(words + v * kLanes));
    UNROLLED_FOR (int v = 0; v < kPanel / kLanes; ++v) store(out.starts + v * kLanes, -sums[v]);
  }
}

// For `x * w^T`: the panel is 64 rows of `w`, and the sum runs along them.
template <class A>
NOINLINE void pack_forward(const Weight& w, Index panel, Index first_block, Index blocks,
                           PackedWeight<A>* out) {
  const RowPacker<A> pack(w);
  for (Index col = 0; col < kPanel; col += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      prefetch(w, panel + col + i, (first_block + blocks) * kBlock, blocks * kBlock);
    for (Index b = 0; b < blocks; ++b) {
      PackedBlock<A> rows[kLanes];
      for (int i = 0; i < kLanes; ++i)
        out[b].scales[col + i] = pack(panel + col + i, (first_block + b) * kBlock, rows[i]);
      for (int v = 0; v < kWords<A> / kLanes; ++v) {
        Ints tile[kLanes];
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) tile[i] = rows[i][v];
        transpose(tile);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i)
          store(out[b].words[v * kLanes + i] + col, tile[i]);
      }
    }
  }
  for (Index b = 0; b < blocks; ++b) cancel_bias(out[b]);
}

// For `dy * w`: the panel is 64 columns of `w`, and the sum runs down them. That crosses NF4's
// blocks, so int8 rounds each column of 64 to a scale of its own.
template <class A>
NOINLINE void pack_backward(const Weight& weight, Index panel, Index first_block, Index blocks,
                            PackedWeight<A>* out) {
  const Weight w = weight;
  for (Index b = 0; b < blocks; ++b) {
    const Index first_row = (first_block + b) * kBlock;
    Block tile[kBlock];
    Ints largest[kBlockVectors];
    UNROLLED_FOR (Ints& v : largest) v = (Ints)splat(kTiny);
    for (Index i = 0; i < kBlock; ++i) {
      prefetch(w, first_row + kBlock + i, panel, kPanel);
      Block row;
      read_block(w, first_row + i, panel, row);
      UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v) {
        largest[v] = max(largest[v], magnitude(row[v]));
        tile[i][v] = row[v];
      }
    }
    UNROLLED_FOR (int v = 0; v < kBlockVectors; ++v) {
      const Floats inverse = float(kWeightMax) / (Floats)largest[v];
      if (A::kScaled) store(out[b].scales + v * kLanes, (Floats)largest[v] * (1.f / kWeightMax));
      for (int word = 0; word < kWords<A>; ++word) {
        Floats values[A::kPerWord];
        UNROLLED_FOR (int i = 0; i < A::kPerWord; ++i) {
          values[i] = tile[word * A::kPerWord + i][v];
          if (A::kScaled) values[i] *= inverse;
        }
        store(out[b].words[word] + v * kLanes, A::pack_across(values));
      }
    }
    cancel_bias(out[b]);
  }
}

}  // namespace
}  // namespace snugfit
