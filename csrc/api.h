// What the kernels take, and the table of them that each instruction set fills in.
//
// Plain data only: a function defined here would be compiled once per instruction set, and the
// linker would keep any one of the copies.
#pragma once

#include <cstddef>
#include <cstdint>

namespace snugfit {

using Index = std::int64_t;

constexpr Index kGroup = 64;        // values that share a scale, in NF4 and in int8
constexpr Index kScaleGroup = 256;  // NF4 scales that share a spread
constexpr Index kRankStep = 16;     // a LoRA's rank is padded to this in `Projection::low_rank`

enum class Type { f32, bf16, f16 };          // how values are stored
enum class Arithmetic { fp32, bf16, int8 };  // how they are multiplied

// Rows are contiguous and `stride` values apart. An absent matrix has no data.
struct Matrix {
  void* data;
  Type type;
  Index rows, cols, stride;
};

struct Nf4Tables {
  float values[16];
  float scale_values[256];
};

// A matrix as `snugfit.formats.grouped` describes it.
struct Grouped {
  const std::uint8_t *codes, *zero_points;
  const std::uint16_t *scales, *minima;  // fp16
  const float* levels;                   // of a 4-bit grid, centred on zero
  int bits;
  bool whole_blocks;  // no group ends inside a block of 64
  Index row_bytes, scale_stride;
  std::uint64_t reciprocal;  // 2^32 / (a group's size / 32), rounded up; 0 if a row is one group
};

// A frozen `[rows, cols]` matrix: `dense`, `grouped`, or NF4 as in `snugfit.formats.nf4`.
struct Weight {
  Index rows, cols;
  Matrix dense;
  Grouped grouped;
  const std::uint8_t *codes, *scales;
  const float* scale_groups;
  const Nf4Tables* tables;
  Index first_row;  // where a slice starts in the stored matrix
};

struct Layer {
  Weight weight;
  Matrix bias;
  Matrix a, b;  // LoRA, fp32
  float scale;
  Matrix da, db;  // their gradients, which the backward overwrites
};

// What happens to a row before it is multiplied.
struct Prologue {
  enum Kind { none, norm, silu, gelu_tanh } kind;
  Matrix weight;
  float eps, offset;
};

struct Projection {
  Matrix x;
  Prologue prologue;
  const Layer* layers;
  Index layer_count;
  Arithmetic arithmetic;
  Matrix low_rank;  // each LoRA's `scale * x * a^T`, from the forward to the backward
};

struct Span {
  Index row, length;  // its tokens in `qkv`
  Index slot, past;   // its first row in the cache, and how many are filled already
};

struct Attention {
  Matrix qkv, cos, sin;
  Index query_heads, kv_heads, head_size, window;
  float scale, softcap;
  Arithmetic arithmetic;  // anything but fp32 allows products in bf16
  const Span* spans;
  Index span_count;
  Matrix cache;    // fp32 `[2 * kv_heads * slots, head_size]`: keys, then values
  Matrix out;      // `[tokens, query_heads * head_size]`
  Matrix log_sum;  // fp32 `[tokens, query_heads]`: the log of each softmax's denominator
};

struct Loss {
  Matrix hidden;
  Weight head;
  const std::int64_t* targets;
  Arithmetic arithmetic;
  float softcap;
  float* losses;
  Matrix gradient;  // fp32, of each row's loss by that row; may be absent
};

constexpr Index kMostTurns = 128;

// `chosen[j] = nearest(aims[j] + sum over i < j of feedback[j, i] * (origins[i] - chosen[i]))`.
struct Rounding {
  Matrix aims, origins, feedback, chosen;  // fp32, of up to `kMostTurns` rows
  const float* levels;                     // rising
  Index level_count;
  bool uniform;  // the levels are consecutive integers
};

struct Kernels {
  void (*quantize)(const Matrix& flat, const Nf4Tables&, std::uint8_t* codes, float* scales);
  void (*dequantize)(const Weight&, const Matrix& out);
  void (*norm)(const Matrix& x, const Prologue&, const Matrix& y);
  void (*norm_backward)(const Matrix& x, const Prologue&, const Matrix& dy, const Matrix& dx);
  void (*project)(const Projection&, const Matrix& residual, const Matrix& y);
  void (*project_backward)(const Projection&, const Matrix& dy, const Matrix& dx);
  void (*attend)(const Attention&);
  void (*attend_backward)(const Attention&, const Matrix& dout, const Matrix& dqkv);
  void (*loss)(const Loss&);
  void (*round_in_turn)(const Rounding&);
  // Multiplies in registers alone, to measure the machine's peak. Returns the operations done.
  double (*spin)(Arithmetic, Index rounds);
};

struct Level {
  const char* name;
  const Kernels* kernels;
};

// The instruction sets that this CPU runs, slowest first, ended by a null name.
const Level* supported_levels();

}  // namespace snugfit
