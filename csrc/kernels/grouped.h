// Reading the matrices of `snugfit.formats.grouped`, a block of 64 codes at a time.
#pragma once

#include "kernels/rows.h"

namespace snugfit {
namespace {

constexpr int kGroupVectors = kGroup / kLanes;
constexpr int kByteVectors = kGroupVectors / 4;
constexpr Index kHalf = kGroup / 2;  // the fewest values that share a scale

using Group = Floats[kGroupVectors];

typedef std::uint8_t Octets __attribute__((vector_size(4 * kLanes)));

INLINE Ints add_to_bytes(Ints bytes, int amount) {
  return (Ints)((Octets)bytes + std::uint8_t(amount));
}

INLINE Words lane_numbers() {
  constexpr std::uint32_t kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<Words>(kNumbers);
}

// Vector `v` of a plane's 64 bits, each in the lowest place of a byte.
INLINE Words spread_bits(const std::uint8_t* plane, int v) {
  const Words lane = lane_numbers() + v * kLanes;
  const Words low = Words{} + load<std::uint32_t>(plane);
  const Words high = Words{} + load<std::uint32_t>(plane + 4);
  return ((lane < 8 ? low : high) >> (lane % 8 * 4) & 15) * 0x00204081 & 0x01010101;
}

// Vector `v` of a block's codes, as bytes.
INLINE Ints codes_of(const std::uint8_t* block, int bits, int v) {
  if (bits == 8) return load<Ints>(block + v * sizeof(Ints));
  constexpr static std::int8_t kSame[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  const int low = bits >= 4 ? 4 : 0;
  Words codes = low ? (Words)look_up(kSame, block + v * 2 * kLanes) : Words{};
  for (int bit = low; bit < bits; ++bit) codes |= spread_bits(block + 8 * bit, v) << bit;
  return (Ints)codes;
}

// One row. A weight is `level * scale + offset`; on a uniform grid, `level = code - middle`.
struct GroupedRow {
  const Grouped& g;
  const std::uint8_t* codes;
  Index first_scale;

  INLINE GroupedRow(const Grouped& g, Index row)
      : g(g), codes(g.codes + row * g.row_bytes), first_scale(row * g.scale_stride) {}

  INLINE const std::uint8_t* block(Index col) const { return codes + col / 8 * g.bits; }
  INLINE int middle() const { return 1 << (g.bits - 1); }

  INLINE Index group(Index col) const {
    return first_scale + (std::uint64_t(col) / kHalf * g.reciprocal >> 32);
  }

  INLINE Floats scale(Index group) const { return from_f16(Halves{} + g.scales[group]); }

  INLINE Floats offset(Index group, Floats scale) const {
    if (g.zero_points) return scale * float(middle() - g.zero_points[group]);
    return g.minima ? scale * float(middle()) + from_f16(Halves{} + g.minima[group]) : Floats{};
  }

  // Columns from `cols` on become zero.
  INLINE void read(Index col, Index cols, Group& out) const {
    if (g.bits == 4) {
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        out[v] = look_up(g.levels, block(col) + v * kLanes / 2);
    } else {
      std::uint8_t bytes[kGroup];
      UNROLLED_FOR (int v = 0; v < kByteVectors; ++v)
        store(bytes + v * sizeof(Ints), codes_of(block(col), g.bits, v));
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        out[v] = to_floats(widen_bytes(bytes + v * kLanes) - middle());
    }
    UNROLLED_FOR (int half = 0; half < 2; ++half) {
      const Index at = group(min(col + half * kHalf, cols - 1));
      const Floats factor = scale(at), shift = offset(at, factor);
      UNROLLED_FOR (int v = half * kHalf / kLanes; v < (half + 1) * kHalf / kLanes; ++v)
        out[v] = fma(out[v], factor, shift);
    }
    if (__builtin_expect(col + kGroup > cols, 0))
      UNROLLED_FOR (int v = 0; v < kGroupVectors; ++v)
        out[v] = lane_numbers() + v * kLanes < std::uint32_t(cols - col) ? out[v] : Floats{};
  }
};

// Whether `dot_bytes` can take the levels with no rounding, or with that of a table alone.
INLINE bool fits_bytes(const Grouped& g) { return g.bits < 8 || kWeightMax == 127; }

// Whether each block is also one scale times its levels, so that nothing need be rounded again.
INLINE bool is_int8_already(const Grouped& g) {
  return g.codes && g.whole_blocks && !g.zero_points && !g.minima && fits_bytes(g);
}

// Sixteen levels as int8, plus `bias`. One step of them is worth `unit`.
struct ByteLevels {
  std::int8_t bytes[16] = {};
  float unit = 1;

  INLINE ByteLevels(const float* levels, int bias) {
    if (!levels) return;
    const float largest = -levels[0];
    if (largest <= 1 || largest > kWeightMax) unit = largest / kWeightMax;
    std::int32_t rounded[16];
    for (int i = 0; i < 16; i += kLanes)
      store(rounded + i, round_to_ints(load(levels + i) * (1 / unit)) + bias);
    for (int i = 0; i < 16; ++i) bytes[i] = rounded[i];
  }

  // Vector `v` of a block. `bias` is the constructor's.
  INLINE Ints of(const std::uint8_t* block, int bits, int v, int bias) const {
    if (bits == 4) return look_up(bytes, block + v * 2 * kLanes);
    return add_to_bytes(codes_of(block, bits, v), bias - (1 << (bits - 1)));
  }
};

}  // namespace
}  // namespace snugfit
