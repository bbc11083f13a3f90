// The head and its cross-entropy, with the gradient, in one sweep over the vocabulary.
//
// A row's gradient is the mean of the head's rows under the softmax, less the target's row. So, as
// in attention, chunks of logits feed a running maximum, sum and weighted mean, and are then
// dropped. The target stays out of the sweep and joins in fp32 at the end: when the model is sure
// of it the true gradient is near zero, and int8's rounding of that one row would swamp it.
#pragma once

#include "kernels/matmul.h"

namespace snugfit {
namespace {

struct Softmax {
  float largest = kLowest, sum = 0;  // of the other tokens
  float target = 0, target_slope = 1;
};

// Converts a row of logits into weights relative to `s.largest`. Returns the factor by which
// earlier weights shrank. `target` counts from the chunk's start.
NOINLINE float absorb(float* logits, Index count, Index target, float softcap, Softmax& s) {
  const Index width = round_up(count, kBlock);
  if (softcap)
    for (Index i = 0; i < width; i += kLanes)
      store(logits + i, soft_cap(load(logits + i), softcap).value);
  for (Index i = count; i < width; ++i) logits[i] = kMasked;
  if (0 <= target && target < count) {
    s.target = logits[target];
    if (softcap) s.target_slope = 1 - (s.target / softcap) * (s.target / softcap);
    logits[target] = kMasked;
  }
  Floats tops[2] = {splat(s.largest), splat(s.largest)}, sum = {};
  for (Index i = 0; i < width; i += 2 * kLanes)
    UNROLLED_FOR (int v = 0; v < 2; ++v) tops[v] = max(tops[v], load(logits + i + v * kLanes));
  const float largest = max_lane(max(tops[0], tops[1]));
  for (Index i = 0; i < width; i += kLanes) {
    const Floats logit = load(logits + i);
    Floats weight = exp(logit - largest);
    sum += weight;
    if (softcap) {
      const Floats tanh = max(splat(-1.f), logit * (1 / softcap));
      weight *= 1.f - tanh * tanh;
    }
    store(logits + i, weight);
  }
  const float shrink = largest == s.largest ? 1 : __builtin_expf(s.largest - largest);
  s.sum = s.sum * shrink + sum_lanes(sum);
  s.largest = largest;
  return shrink;
}

void finish_row(const Loss& l, Index row, const Softmax& s) {
  const float top = max(s.largest, s.target), shrink = __builtin_expf(s.largest - top);
  const float others = s.sum * shrink, total = others + __builtin_expf(s.target - top);
  l.losses[row] = __builtin_logf(total) + (top - s.target);
  if (!l.gradient.data) return;
  const Scratch<float> room(l.head.cols);
  const Row target(floats(room, 1, l.head.cols), 0), gradient(l.gradient, row);
  read_row(l.head, l.targets[row], target);
  for (Index i = 0; i < gradient.size; i += kLanes)
    gradient.set(i, (gradient[i] * shrink - target[i] * (others * s.target_slope)) / total);
}

template <class A>
void loss_in(const Loss& l) {
  const Index rows = l.hidden.rows, width = round_up(l.hidden.cols, kBlock);
  const Index chunk = kPanel * max<Index>(16, thread_count()), stride = chunk + 16;
  const PackedInput<A> hidden(rows, width / kBlock);
  const Scratch<Softmax> softmax(rows);
  const Scratch<float> room(rows * stride);
  parallel(rows, 12, [&](Index first, Index last) {
    const Scratch<float> values(width);
    for (Index row = first; row < last; ++row) {
      copy(Row(l.hidden, row), values, width);
      hidden.pack(row, 0, hidden.blocks, values);
      softmax[row] = {};
      if (l.gradient.data) clear(float_row(l.gradient, row), l.gradient.cols);
    }
  });

  for (Index start = 0; start < l.head.rows; start += chunk) {
    const Index count = min(chunk, l.head.rows - start), blocks = ceil_div(count, kBlock);
    Layer layer{};
    layer.weight = row_range(l.head, start, count);
    const Matrix logits{room, Type::f32, rows, blocks * kBlock, stride};
    for_each_panel_task<A>(blocks, rows, [&](const PanelTask& task) {
      const Index first = task.panel * kPanel;
      matmul(hidden, &layer, 1, kForward, first, task, {panel_of(logits, first), {}, {}, {}, {}});
    });
    const PackedInput<A> weights(l.gradient.data ? rows : 0, blocks);
    parallel(rows, 12, [&](Index first, Index last) {
      for (Index row = first; row < last; ++row) {
        if (row + 1 < last) Row(logits, row + 1).prefetch();
        float* values = float_row(logits, row);
        const float shrink = absorb(values, count, l.targets[row] - start, l.softcap, softmax[row]);
        if (!l.gradient.data) continue;
        weights.pack(row, 0, blocks, values);
        const Row gradient(l.gradient, row);
        if (shrink != 1)
          for (Index i = 0; i < gradient.size; i += kLanes) gradient.set(i, gradient[i] * shrink);
      }
    });
    for_each_panel_task<A>(hidden.blocks, weights.rows, [&](const PanelTask& task) {
      const Index first = task.panel * kPanel;
      const Matrix sums = panel_of(l.gradient, first);
      matmul(weights, &layer, 1, kBackward, first, task, {sums, {}, {}, {}, sums});
    });
  }
  parallel(rows, 12, [&](Index first, Index last) {
    for (Index row = first; row < last; ++row) finish_row(l, row, softmax[row]);
  });
}

void loss(const Loss& all) {
  const Index rows = all.hidden.rows, row_chunks = ceil_div(rows, kTaskRows);
  for (Index i = 0; i < row_chunks; ++i) {
    const Index first = rows * i / row_chunks, count = rows * (i + 1) / row_chunks - first;
    Loss l = all;
    l.hidden = row_range(all.hidden, first, count);
    l.gradient = row_range(all.gradient, first, count);
    l.targets += first;
    l.losses += first;
    with_arithmetic(l.arithmetic, [&]<class A>(A) { loss_in<A>(l); });
  }
}

}  // namespace
}  // namespace snugfit
