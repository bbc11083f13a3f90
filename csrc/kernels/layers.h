// The layers of a fused linear lie side by side: in its result, and in its low-rank activations.
#pragma once

#include "kernels/math.h"

namespace snugfit {
namespace {

INLINE Index padded_rank(const Layer& layer) { return round_up(layer.a.rows, kRankStep); }
INLINE Index padded_outputs(const Layer& layer) { return round_up(layer.weight.rows, kBlock); }

// Where a layer starts, among those that lie side by side.
struct Place {
  Index output = 0, padded_output = 0, rank = 0;
};

template <class Visit>
INLINE Place for_each_layer(const FusedLinear& p, const Visit& visit) {
  Place at;
  for (Index i = 0; i < p.layer_count; ++i) {
    visit(p.layers[i], at);
    at.output += p.layers[i].weight.rows;
    at.padded_output += padded_outputs(p.layers[i]);
    at.rank += padded_rank(p.layers[i]);
  }
  return at;
}

INLINE Place totals(const FusedLinear& p) {
  return for_each_layer(p, [](const Layer&, Place) {});
}

}  // namespace
}  // namespace snugfit
