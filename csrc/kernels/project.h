// `y = residual + prologue(x) * [w1; w2; ...]^T + LoRA + bias`, and its backward.
//
// Each direction is a pass over rows, which packs them and does LoRA's thin products while they
// are in cache, and a pass over panels of the result. The backward has a second pass over rows,
// for the prologue and for A's gradient.
#pragma once

#include "kernels/product.h"
#include "kernels/stream.h"

namespace snugfit {
namespace {

constexpr Index kBlockRows = 24;  // a multiple of the height of every tile in gemm.h

INLINE Index share_count(Index rows) { return min(thread_count(), ceil_div(rows, 12)); }

// Calls `visit(share, row, block, mode)` with room for `block.rows` rows of floats. The shares are
// fixed, unlike a free-for-all, so that sums over rows come out the same in every run; `mode` says
// to overwrite on a share's first block.
template <class Visit>
void for_each_block(Index rows, Index width, const Visit& visit) {
  const Index shares = share_count(rows), stride = width + 16;  // rows in different cache sets
  parallel(shares, [&](Index share) {
    const Scratch<float> room(kBlockRows * stride);
    const Index first = rows * share / shares, last = rows * (share + 1) / shares;
    for (Index row = first; row < last; row += kBlockRows) {
      const Matrix block{room, Type::f32, min(kBlockRows, last - row), width, stride};
      visit(share, row, block, row == first ? kOverwrite : kAdd);
    }
  });
}

template <class A>
void project_in(const Projection& p, const Matrix& residual, const Matrix& y) {
  const Index rows = p.x.rows, width = round_up(p.layers->weight.cols, kGroup);
  const Place total = totals(p);
  const PackedInput<A> input(rows, width / kGroup);
  const Scratch<float> room(width * total.rank);
  const Matrix down = floats(room, width, total.rank);  // every layer's A, transposed
  for_each_layer(p, [&](const Layer& layer, Place at) {
    copy_transposed(layer.a, columns(down, at.rank, padded_rank(layer)));
  });

  const RowMap prologue(p.prologue, p.x, width);
  for_each_block(rows, width, [&](Index, Index row, const Matrix& block, Mode) {
    for (Index r = 0; r < block.rows; ++r) {
      prologue.apply(row + r, float_row(block, r));
      input.pack(row + r, 0, input.groups, float_row(block, r));
    }
    if (total.rank == 0) return;
    const Matrix low = row_range(p.low_rank, row, block.rows);
    gemm(low, kOverwrite, plain(block), down, p.arithmetic);
    for_each_layer(p, [&](const Layer& layer, Place at) {
      scale_by(columns(low, at.rank, padded_rank(layer)), layer.scale);
    });
  });

  for_each_patch<A>(total.padded_output / kPanel, rows, [&](const Patch& patch) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index first = patch.panel * kPanel - at.padded_output, rank = layer.a.rows;
      if (first < 0 || first >= layer.weight.rows) return;
      const Index count = min(kPanel, layer.weight.rows - first);
      const Scratch<float> up(rank * kPanel);
      const Output output{columns(y, at.output + first, count), columns(p.low_rank, at.rank, rank),
                          floats(up, rank, kPanel), columns(layer.bias, first, count),
                          columns(residual, at.output + first, count)};
      copy_transposed(row_range(layer.b, first, count), output.right);
      multiply(input, &layer, 1, kForward, first, patch, output);
    });
  });
}

// The backward's first pass: packs `dy`, and computes `dlow = scale * dy * b` and B's gradient.
template <class A>
void reverse_outputs(const Projection& p, const Matrix& dy, const PackedInput<A>& input,
                     const Matrix& dlow) {
  const Place total = totals(p);
  Index rank = 0;
  for_each_layer(p, [&](const Layer& layer, Place) { rank = max(rank, padded_rank(layer)); });
  const Index shares = share_count(dy.rows), size = rank * total.padded_output;
  const Scratch<float> up_room(size), parts(shares * size);
  const auto up = [&](const Layer& layer, Place at) {  // B, with its rank padded
    return floats(up_room + at.padded_output * rank, layer.b.rows, padded_rank(layer));
  };
  const auto part = [&](Index share, const Layer& layer, Place at) {  // of B's gradient, transposed
    return floats(parts + share * size + at.padded_output * rank, layer.a.rows,
                  padded_outputs(layer));
  };
  for_each_layer(p, [&](const Layer& layer, Place at) {
    const Matrix to = up(layer, at);
    for (Index r = 0; r < to.rows; ++r) copy(Row(layer.b, r), float_row(to, r), to.cols);
  });

  Index widest = 0;
  for_each_layer(p,
                 [&](const Layer& layer, Place) { widest = max(widest, padded_outputs(layer)); });
  for_each_block(dy.rows, widest, [&](Index share, Index row, const Matrix& room, Mode mode) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Matrix block = columns(room, 0, padded_outputs(layer));
      const Matrix own_dy = columns(dy, at.output, layer.weight.rows);
      for (Index r = 0; r < block.rows; ++r) {
        if (row + r + 1 < dy.rows) Row(own_dy, row + r + 1).prefetch();
        copy(Row(own_dy, row + r), float_row(block, r), block.cols);
        if (input.rows)
          input.pack(row + r, at.padded_output / kGroup, block.cols / kGroup, float_row(block, r));
      }
      if (!layer.a.data) return;
      const auto own = [&](const Matrix& m) {
        return columns(row_range(m, row, block.rows), at.rank, padded_rank(layer));
      };
      gemm(own(dlow), kOverwrite, plain(block), up(layer, at), p.arithmetic);
      scale_by(own(dlow), layer.scale);
      gemm(part(share, layer, at), mode, transposed(own(p.low_rank)), block, p.arithmetic);
    });
  });

  parallel(rank ? total.padded_output / kPanel : 0, [&](Index panel) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      const Index first = panel * kPanel - at.padded_output;
      if (first < 0 || first >= layer.db.rows) return;
      copy_transposed(sum_parts(columns(part(0, layer, at), first, kPanel), shares, size),
                      row_range(layer.db, first, min(kPanel, layer.db.rows - first)));
    });
  });
}

// The backward's last pass: takes the gradient at the start of `dx` back through the prologue,
// and computes A's gradient.
void reverse_inputs(const Projection& p, const Matrix& dlow, const Matrix& dx) {
  const Index inputs = p.layers->weight.cols, width = round_up(inputs, kGroup);
  const bool reversing = dx.data && p.prologue.kind != Prologue::none;
  if (!reversing && dlow.cols == 0) return;
  const Index shares = share_count(p.x.rows), size = dlow.cols * width;
  const Scratch<float> parts(shares * size);
  const RowMap prologue(p.prologue, p.x, width);
  for_each_block(p.x.rows, width, [&](Index share, Index row, const Matrix& block, Mode mode) {
    for (Index r = 0; r < block.rows; ++r) {
      if (reversing)
        prologue.reverse(row + r, float_row(block, r), columns(dx, 0, inputs), dx);
      else
        prologue.apply(row + r, float_row(block, r));
    }
    gemm(floats(parts + share * size, dlow.cols, width), mode,
         transposed(row_range(dlow, row, block.rows)), block, p.arithmetic);
  });
  parallel(dlow.cols, [&](Index j) {
    for_each_layer(p, [&](const Layer& layer, Place at) {
      if (j < at.rank || j >= at.rank + layer.da.rows) return;
      const Matrix sum = sum_parts(floats(parts + j * width, 1, width), shares, size);
      copy(float_row(sum, 0), Row(layer.da, j - at.rank));
    });
  });
}

template <class A>
void project_backward_in(const Projection& p, const Matrix& dy, const Matrix& dx) {
  const Place total = totals(p);
  const Scratch<float> room(dy.rows * total.rank);
  const Matrix dlow = floats(room, dy.rows, total.rank);
  const PackedInput<A> input(dx.data ? dy.rows : 0, total.padded_output / kGroup);
  reverse_outputs(p, dy, input, dlow);

  const Matrix dinput = columns(dx, 0, p.layers->weight.cols);
  for_each_patch<A>(ceil_div(dinput.cols, kPanel), input.rows, [&](const Patch& patch) {
    const Index first = patch.panel * kPanel;
    const Scratch<float> down(total.rank * kPanel);
    const Output output{panel_of(dinput, first), dlow, floats(down, total.rank, kPanel), {}, {}};
    clear(down, total.rank * kPanel);
    for_each_layer(p, [&](const Layer& layer, Place at) {
      for (Index j = 0; j < layer.a.rows; ++j)
        copy(Row(panel_of(layer.a, first), j), float_row(output.right, at.rank + j), kPanel);
    });
    multiply(input, p.layers, p.layer_count, kBackward, first, patch, output);
  });
  reverse_inputs(p, dlow, dx);
}

void project(const Projection& p, const Matrix& residual, const Matrix& y) {
  if (p.x.rows <= kStreamRows) return stream(p, residual, y);
  with_arithmetic(p.arithmetic, [&]<class A>(A) { project_in<A>(p, residual, y); });
}

// Without `dx`, only LoRA's gradients are computed.
void project_backward(const Projection& p, const Matrix& dy, const Matrix& dx) {
  with_arithmetic(p.arithmetic, [&]<class A>(A) { project_backward_in<A>(p, dy, dx); });
}

}  // namespace
}  // namespace snugfit
