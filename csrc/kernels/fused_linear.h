// `y = residual + prologue(x) * [w1; w2; ...]^T + LoRA + bias`, and its backward.
//
// Each direction is a pass over rows, which packs them and does LoRA's small matmuls while they
// are in cache, and a pass over panels of the result. The backward has a second pass over rows,
// for the prologue and for A's gradient.
#pragma once

#include "kernels/gemv.h"
#include "kernels/matmul.h"

namespace snugfit {
namespace {

constexpr Index kChunkRows = 24;  // a multiple of the height of every tile in small_matmul.h

INLINE Index row_task_count(Index rows) { return min(thread_count(), ceil_div(rows, 12)); }

// Calls `visit(task, row, chunk, mode)` with room for `chunk.rows` rows of floats. Each task has a
// fixed range of rows, so that sums over rows come out the same in every run; `mode` says to
// overwrite on a task's first chunk.
template <class Visit>
void for_each_row_chunk(Index rows, Index width, const Visit& visit) {
  const Index tasks = row_task_count(rows), stride = width + 16;  // rows in different cache sets
  parallel(tasks, [&](Index task) {
    const Scratch<float> room(kChunkRows * stride);
    const Index first = rows * task / tasks, last = rows * (task + 1) / tasks;
    for (Index row = first; row < last; row += kChunkRows) {
      const Matrix chunk{room, Type::f32, min(kChunkRows, last - row), width, stride};
      visit(task, row, chunk, row == first ? kOverwrite : kAdd);
    }
  });
}

template <class A>
void fused_linear_in(const FusedLinear& p, const Matrix& residual, const Matrix& y) {
  const Index rows = p.x.rows, width = round_up(p.layers->weight.cols, kBlock);
  const Place total = totals(p);
  const PackedInput<A> input(rows, width / kBlock);
  const Scratch<float> room(width * total.rank);
  const Matrix down = floats(room, width, total.rank);  // every layer's A, transposed
  for_each_layer(p, [&](const Layer& layer, Place at) {
    copy_transposed(layer.a, columns(down, at.rank, padded_rank(layer)));
  });

  const PrologueRows prologue(p.prologue, p.x, width);
  for_each_row_chunk(rows, width, [&](Index, Index row, const Matrix& chunk, Mode) {
    for (Index r = 0; r < chunk.rows; ++r) {
      prologue.forward(row + r, float_row(chunk, r));
      input.pack(row + r, 0, input.blocks, float_row(chunk, r));
    }
    if (total.rank == 0) return;
    const Matrix low = row_range(p.low_rank, row, chunk.rows);
    small_matmul(low, kOverwrite, plain(chunk), down, p.arithmetic);
    for_each_layer(p, [&](const Layer& layer, Place at) {
      scale_by(columns(low, at.rank, padded_rank(layer)), layer.scale);
    });
  });

  for_each_panel_task<A>(total.padded_output / kPanel, rows, [&](const PanelTask& task) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index first = task.panel * kPanel - at.padded_output, rank = layer.a.rows;
      if (first < 0 || first >= layer.weight.rows) return;
      const Index count = min(kPanel, layer.weight.rows - first);
      const Scratch<float> up(rank * kPanel);
      const Output output{columns(y, at.output + first, count), columns(p.low_rank, at.rank, rank),
                          floats(up, rank, kPanel), columns(layer.bias, first, count),
                          columns(residual, at.output + first, count)};
      copy_transposed(row_range(layer.b, first, count), output.right);
      matmul(input, &layer, 1, kForward, first, task, output);
    });
  });
}

// The backward's first pass: packs `dy`, and computes `dlow = scale * dy * b` and B's gradient.
template <class A>
void backward_over_outputs(const FusedLinear& p, const Matrix& dy, const PackedInput<A>& input,
                           const Matrix& dlow) {
  const Place total = totals(p);
  Index rank = 0;
  for_each_layer(p, [&](const Layer& layer, Place) { rank = max(rank, padded_rank(layer)); });
  const Index tasks = row_task_count(dy.rows), size = rank * total.padded_output;
  const Scratch<float> up_room(size), parts(tasks * size);
  const auto up = [&](const Layer& layer, Place at) {  // B, with its rank padded
    return floats(up_room + at.padded_output * rank, layer.b.rows, padded_rank(layer));
  };
  const auto part = [&](Index task, const Layer& layer, Place at) {  // of B's gradient, transposed
    return floats(parts + task * size + at.padded_output * rank, layer.a.rows,
                  padded_outputs(layer));
  };
  for_each_layer(p, [&](const Layer& layer, Place at) {
    const Matrix to = up(layer, at);
    for (Index r = 0; r < to.rows; ++r) copy(Row(layer.b, r), float_row(to, r), to.cols);
  });

  Index widest = 0;
  for_each_layer(p,
                 [&](const Layer& layer, Place) { widest = max(widest, padded_outputs(layer)); });
  for_each_row_chunk(dy.rows, widest, [&](Index task, Index row, const Matrix& room, Mode mode) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Matrix chunk = columns(room, 0, padded_outputs(layer));
      const Matrix own_dy = columns(dy, at.output, layer.weight.rows);
      for (Index r = 0; r < chunk.rows; ++r) {
        if (row + r + 1 < dy.rows) Row(own_dy, row + r + 1).prefetch();
        copy(Row(own_dy, row + r), float_row(chunk, r), chunk.cols);
        if (input.rows)
          input.pack(row + r, at.padded_output / kBlock, chunk.cols / kBlock, float_row(chunk, r));
      }
      if (!layer.a.data) return;
      const auto own = [&](const Matrix& m) {
        return columns(row_range(m, row, chunk.rows), at.rank, padded_rank(layer));
      };
      small_matmul(own(dlow), kOverwrite, plain(chunk), up(layer, at), p.arithmetic);
      scale_by(own(dlow), layer.scale);
      small_matmul(part(task, layer, at), mode, transposed(own(p.low_rank)), chunk, p.arithmetic);
    });
  });

  parallel(rank ? total.padded_output / kPanel : 0, [&](Index panel) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index first = panel * kPanel - at.padded_output;
      if (first < 0 || first >= layer.db.rows) return;
      copy_transposed(sum_parts(columns(part(0, layer, at), first, kPanel), tasks, size),
                      row_range(layer.db, first, min(kPanel, layer.db.rows - first)));
    });
  });
}

// The backward's last pass: takes the gradient at the start of `dx` back through the prologue,
// and computes A's gradient.
void backward_over_inputs(const FusedLinear& p, const Matrix& dlow, const Matrix& dx) {
  const Index inputs = p.layers->weight.cols, width = round_up(inputs, kBlock);
  const bool has_prologue = dx.data && p.prologue.kind != Prologue::none;
  if (!has_prologue && dlow.cols == 0) return;
  const Index tasks = row_task_count(p.x.rows), size = dlow.cols * width;
  const Scratch<float> parts(tasks * size);
  const PrologueRows prologue(p.prologue, p.x, width);
  for_each_row_chunk(p.x.rows, width, [&](Index task, Index row, const Matrix& chunk, Mode mode) {
    for (Index r = 0; r < chunk.rows; ++r) {
      if (has_prologue)
        prologue.backward(row + r, float_row(chunk, r), columns(dx, 0, inputs), dx);
      else
        prologue.forward(row + r, float_row(chunk, r));
    }
    small_matmul(floats(parts + task * size, dlow.cols, width), mode,
                 transposed(row_range(dlow, row, chunk.rows)), chunk, p.arithmetic);
  });
  parallel(dlow.cols, [&](Index j) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      if (j < at.rank || j >= at.rank + layer.da.rows) return;
      const Matrix sum = sum_parts(floats(parts + j * width, 1, width), tasks, size);
      copy(float_row(sum, 0), Row(layer.da, j - at.rank));
    });
  });
}

template <class A>
void fused_linear_backward_in(const FusedLinear& p, const Matrix& dy, const Matrix& dx) {
  const Place total = totals(p);
  const Scratch<float> room(dy.rows * total.rank);
  const Matrix dlow = floats(room, dy.rows, total.rank);
  const PackedInput<A> input(dx.data ? dy.rows : 0, total.padded_output / kBlock);
  backward_over_outputs(p, dy, input, dlow);

  const Matrix dinput = columns(dx, 0, p.layers->weight.cols);
  for_each_panel_task<A>(ceil_div(dinput.cols, kPanel), input.rows, [&](const PanelTask& task) {
    const Index first = task.panel * kPanel;
    const Scratch<float> down(total.rank * kPanel);
    const Output output{panel_of(dinput, first), dlow, floats(down, total.rank, kPanel), {}, {}};
    clear(down, total.rank * kPanel);
    for_each_layer(p, [&](const Layer& layer, Place at) {
      for (Index j = 0; j < layer.a.rows; ++j)
        copy(Row(panel_of(layer.a, first), j), float_row(output.right, at.rank + j), kPanel);
    });
    matmul(input, p.layers, p.layer_count, kBackward, first, task, output);
  });
  backward_over_inputs(p, dlow, dx);
}

void fused_linear(const FusedLinear& p, const Matrix& residual, const Matrix& y) {
  if (p.x.rows <= kGemvRows) return gemv(p, residual, y);
  with_arithmetic(p.arithmetic, [&]<class A>(A) { fused_linear_in<A>(p, residual, y); });
}

// Without `dx`, only LoRA's gradients are computed.
void fused_linear_backward(const FusedLinear& p, const Matrix& dy, const Matrix& dx) {
  with_arithmetic(p.arithmetic, [&]<class A>(A) { fused_linear_backward_in<A>(p, dy, dx); });
}

}  // namespace
}  // namespace snugfit
