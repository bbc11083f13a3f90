// The three ways to multiply. Each packs `kPerWord` consecutive values into a 32-bit word, and
// `dot` adds the products of two vectors of words lane by lane, so one algorithm serves them all.
#pragma once

#include "kernels/weights.h"

namespace snugfit {
namespace {

struct Fp32 {
  using Sum = Floats;
  static constexpr Arithmetic kKind = Arithmetic::fp32;
  static constexpr int kPerWord = 1, kRows = kFloatRows;
  static constexpr bool kScaled = false;

  // One vector of words from `kPerWord` vectors that are consecutive in a row,
  static INLINE Ints pack_along(const Floats* v) { return (Ints)v[0]; }
  // or that come from consecutive rows.
  static INLINE Ints pack_across(const Floats* v) { return (Ints)v[0]; }
  static INLINE Sum dot(Sum sum, Ints x, Ints w) { return fma((Floats)x, (Floats)w, sum); }
};

struct Bf16 {
  using Sum = Floats;
  static constexpr Arithmetic kKind = Arithmetic::bf16;
  static constexpr int kPerWord = 2, kRows = kFloatRows;
  static constexpr bool kScaled = false;

  static INLINE Ints pack_along(const Floats* v) { return bf16_along(v[0], v[1]); }
  static INLINE Ints pack_across(const Floats* v) { return bf16_across(v[0], v[1]); }
  template <class Vector>  // a template, so that a target without `dot_bf16` compiles
  static INLINE Sum dot(Sum sum, Vector x, Vector w) {
    return dot_bf16(sum, x, w);
  }
};

// Both factors have a scale per 64 values along the sum. One per row is not enough: the outliers
// of a transformer's activations would leave the other values only a few distinct integers.
struct Int8 {
  using Sum = Ints;
  static constexpr Arithmetic kKind = Arithmetic::int8;
  static constexpr int kPerWord = 4, kRows = kIntRows;
  static constexpr bool kScaled = true;

  static INLINE Ints pack_along(const Floats* v) {
    return narrow(round_to_ints(v[0]), round_to_ints(v[1]), round_to_ints(v[2]),
                  round_to_ints(v[3]));
  }
  static INLINE Ints pack_across(const Floats* v) {
    Words word = {};
    UNROLLED_FOR (int i = 0; i < 4; ++i) word |= ((Words)round_to_ints(v[i]) & 255) << 8 * i;
    return (Ints)word;
  }
  static INLINE Sum dot(Sum sum, Ints x, Ints w) { return dot_bytes(sum, x, w); }
};

constexpr float kTiny = 1e-30f;  // stands in for a block's largest magnitude if that is 0

template <class A>
constexpr int kWords = kBlock / A::kPerWord;  // in a block

template <class A>
using PackedBlock = Ints[kWords<A> / kLanes];

INLINE Ints input_bias() { return (Ints)(Words{} + kInputBias * 0x01010101u); }

// Calls `run` with a value of the struct for `arithmetic`.
template <class Run>
void with_arithmetic(Arithmetic arithmetic, const Run& run) {
  if (arithmetic == Arithmetic::int8) return run(Int8{});
  if constexpr (kHasBf16)
    if (arithmetic == Arithmetic::bf16) return run(Bf16{});
  run(Fp32{});
}

double spin(Arithmetic arithmetic, Index rounds) {
  double operations = 0;
  with_arithmetic(arithmetic, [&]<class A>(A) {
    // As many sums as the registers hold, so that latency never shows. `maddubs` needs spare ones.
    constexpr int kRows = A::kScaled && kWeightMax < 127 ? kIntRows : kFloatRows;
    constexpr int kSums = kRows * kTileVectors;
    parallel(thread_count(), [&](Index) {
      // Volatile operands keep the compiler from folding the products away.
      volatile Ints inputs = {}, weights = {};
      typename A::Sum sums[kSums] = {};
      for (Index round = 0; round < rounds; ++round) {
        Ints w[kTileVectors];
        UNROLLED_FOR (Ints& v : w) v = weights;
        UNROLLED_FOR (int r = 0; r < kRows; ++r) {
          const Ints x = inputs;
          UNROLLED_FOR (int v = 0; v < kTileVectors; ++v)
            sums[r * kTileVectors + v] = A::dot(sums[r * kTileVectors + v], x, w[v]);
        }
      }
      UNROLLED_FOR (const auto& sum : sums) inputs = (Ints)sum;
    });
    operations = 2.0 * kSums * kLanes * A::kPerWord * rounds * thread_count();
  });
  return operations;
}

}  // namespace
}  // namespace snugfit
