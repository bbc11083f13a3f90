// The factors of a frozen product, laid out in the order that its inner loop reads them.
#pragma once

#include "kernels/arithmetic.h"

namespace snugfit {
namespace {

constexpr Index kPanel = 64;  // output columns that a task computes

// The largest magnitude in each of `count` groups, a group to a lane. Reducing them together takes
// a third of the shuffles.
INLINE Floats largest_of_groups(const float* values, Index count) {
  Ints tops[kLanes];
  UNROLLED_FOR (int g = 0; g < kLanes; ++g) {
    tops[g] = (Ints)splat(kTiny);
    if (g < count)
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        tops[g] = max(tops[g], magnitude(load(values + g * kGroup + v * kLanes)));
  }
  UNROLLED_FOR (int half = kLanes / 2; half > 0; half /= 2)
    UNROLLED_FOR (int g = 0; g < half; ++g) {
      Ints low, high;
      zip(tops[g], tops[g + half], low, high);
      tops[g] = max(low, high);
    }
  return (Floats)tops[0];
}

// Activations: for each tile of `A::kRows` rows, its groups one after the other.
template <class A>
class PackedInput {
 public:
  struct Tile {
    std::int32_t words[A::kRows][kWords<A>];
  };

  const Index rows, groups;

  PackedInput(Index rows, Index groups)
      : rows(rows),
        groups(groups),
        tiles_(ceil_div(rows, A::kRows) * groups),
        scales_(A::kScaled ? round_up(rows, A::kRows) * groups : 0) {
    // The rows that fill the last tile are multiplied too, and then dropped.
    if (rows % A::kRows == 0) return;
    __builtin_memset(tile(rows, 0), 0, groups * sizeof(Tile));
    if constexpr (A::kScaled) clear(scales(rows, 0), groups * A::kRows);
  }

  INLINE Tile* tile(Index row, Index group) const {
    return tiles_ + row / A::kRows * groups + group;
  }

  INLINE float* scales(Index row, Index group) const {
    return A::kScaled ? scales_ + (row / A::kRows * groups + group) * A::kRows : nullptr;
  }

  // Packs `count` whole groups of `values`.
  NOINLINE void pack(Index row, Index first_group, Index count, const float* values) const {
    const Index r = row % A::kRows;
    Tile* out = tile(row, first_group);
    float* out_scales = scales(row, first_group);
    for (Index first = 0; first < count; first += kLanes) {
      const Index last = min(count, first + kLanes);
      float factors[kLanes], group_scales[kLanes];
      if constexpr (A::kScaled) {
        const Floats largest = largest_of_groups(values + first * kGroup, last - first);
        store(factors, 127.f / largest);
        store(group_scales, largest * (1.f / 127));
      }
      for (Index g = first; g < last; ++g) {
        Group group;
        UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
          group[v] = load(values + g * kGroup + v * kLanes);
          if constexpr (A::kScaled) group[v] *= factors[g - first];
        }
        UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v) {
          const Ints words = A::pack_along(group + v * A::kPerWord);
          store(out[g].words[r] + v * kLanes, A::kScaled ? words ^ input_bias() : words);
        }
        if constexpr (A::kScaled) out_scales[g * A::kRows + r] = group_scales[g - first];
      }
    }
  }

 private:
  Scratch<Tile> tiles_;
  Scratch<float> scales_;
};

// One group of the sum, for every column of a panel.
template <class A>
struct PackedWeight {
  std::int32_t words[kWords<A>][kPanel];
  float scales[kPanel];         // int8 only
  std::int32_t starts[kPanel];  // int8 only: what cancels `kInputBias`
};

// Packs groups along the rows of a weight.
template <class A>
class RowPacker {
 public:
  explicit RowPacker(const Weight& weight) : w_(weight), levels_(levels_of(weight), 0) {}

  // Returns the scale that gives the values back.
  INLINE float operator()(Index row, Index col, PackedGroup<A>& words) const {
    if (A::kScaled && in_whole_blocks(w_) && row < w_.rows) {
      // An NF4 block is an int8 group already, but for a look-up.
      const std::size_t block = block_of(w_, row, col);
      UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
        words[v] = look_up(levels_.bytes, w_.codes + block * kCodeBytes + v * 2 * kLanes);
      return block_scale(w_, block) * (1.f / kWeightMax);
    }
    if (A::kScaled && is_int8_already(w_.grouped) && row < w_.rows) {
      const GroupedRow from(w_.grouped, w_.first_row + row);
      UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
        words[v] = levels_.of(from.block(col), w_.grouped.bits, v, 0);
      return from.scale(from.group(col))[0] * levels_.unit;
    }
    Group group;
    read_group(w_, row, col, group);
    float scale = 1;
    if constexpr (A::kScaled) {
      const float largest = max(kTiny, largest_magnitude(group)), factor = kWeightMax / largest;
      UNROLLED_FOR (Floats& v : group) v *= factor;
      scale = largest * (1.f / kWeightMax);
    }
    UNROLLED_FOR (int v = 0; v < kWords<A> / kLanes; ++v)
      words[v] = A::pack_along(group + v * A::kPerWord);
    return scale;
  }

 private:
  const Weight w_;
  const ByteLevels levels_;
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
NOINLINE void pack_forward(const Weight& w, Index panel, Index first_group, Index groups,
                           PackedWeight<A>* out) {
  const RowPacker<A> pack(w);
  for (Index col = 0; col < kPanel; col += kLanes) {
    for (int i = 0; i < kLanes; ++i)
      prefetch(w, panel + col + i, (first_group + groups) * kGroup, groups * kGroup);
    for (Index g = 0; g < groups; ++g) {
      PackedGroup<A> rows[kLanes];
      for (int i = 0; i < kLanes; ++i)
        out[g].scales[col + i] = pack(panel + col + i, (first_group + g) * kGroup, rows[i]);
      for (int v = 0; v < kWords<A> / kLanes; ++v) {
        Ints square[kLanes];
        UNROLLED_FOR (int i = 0; i < kLanes; ++i) square[i] = rows[i][v];
        transpose(square);
        UNROLLED_FOR (int i = 0; i < kLanes; ++i)
          store(out[g].words[v * kLanes + i] + col, square[i]);
      }
    }
  }
  for (Index g = 0; g < groups; ++g) cancel_bias(out[g]);
}

// For `dy * w`: the panel is 64 columns of `w`, and the sum runs down them. That crosses NF4's
// blocks, so int8 rounds each column of 64 to a scale of its own.
template <class A>
NOINLINE void pack_backward(const Weight& weight, Index panel, Index first_group, Index groups,
                            PackedWeight<A>* out) {
  const Weight w = weight;
  for (Index g = 0; g < groups; ++g) {
    const Index first_row = (first_group + g) * kGroup;
    Group square[kGroup];
    Ints largest[kGroupVectors];
    UNROLLED_FOR (Ints& v : largest) v = (Ints)splat(kTiny);
    for (Index i = 0; i < kGroup; ++i) {
      prefetch(w, first_row + kGroup + i, panel, kPanel);
      Group row;
      read_group(w, first_row + i, panel, row);
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
        largest[v] = max(largest[v], magnitude(row[v]));
        square[i][v] = row[v];
      }
    }
    UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v) {
      const Floats inverse = float(kWeightMax) / (Floats)largest[v];
      if (A::kScaled) store(out[g].scales + v * kLanes, (Floats)largest[v] * (1.f / kWeightMax));
      for (int word = 0; word < kWords<A>; ++word) {
        Floats values[A::kPerWord];
        UNROLLED_FOR (int i = 0; i < A::kPerWord; ++i) {
          values[i] = square[word * A::kPerWord + i][v];
          if (A::kScaled) values[i] *= inverse;
        }
        store(out[g].words[word] + v * kLanes, A::pack_across(values));
      }
    }
    cancel_bias(out[g]);
  }
}

}  // namespace
}  // namespace snugfit
