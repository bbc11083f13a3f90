// Causal, grouped-query attention over sequences of any lengths, a tile of scores at a time
// (Dao et al., FlashAttention, 2022). Tiles that are wholly masked are never visited.
#pragma once

#include "kernels/queries.h"

namespace snugfit {
namespace {

// Converts scores into weights relative to a running maximum, shrinking what was summed before.
NOINLINE void absorb_scores(const Matrix scores, float* largest, float* total, const Matrix sums) {
  for (Index i = 0; i < scores.cols; i += kLanes) {
    const Floats before = load(largest + i);
    Floats even = before, odd = before, sum = {};
    for (Index k = 0; k < scores.rows; k += 2) {
      even = max(even, load(float_row(scores, k) + i));
      odd = max(odd, load(float_row(scores, min(k + 1, scores.rows - 1)) + i));
    }
    const Floats top = max(even, odd), shrink = exp(before - top);
    for (Index k = 0; k < scores.rows; ++k) {
      const Floats weight = exp(load(float_row(scores, k) + i) - top);
      store(float_row(scores, k) + i, weight);
      sum += weight;
    }
    store(largest + i, top);
    store(total + i, fma(load(total + i), shrink, sum));
    for (Index d = 0; d < sums.rows; ++d)
      store(float_row(sums, d) + i, load(float_row(sums, d) + i) * shrink);
  }
}

void attend_tile(const QueryTile& tile) {
  const Attention& a = tile.a;
  const Index size = padded_head(a) * kQueries;
  const Scratch<float> room(3 * size + kKeys * kQueries);
  const Matrix rows = tile.by_row(room), queries = tile.by_lane(room + size, a.head_size);
  const Matrix sums = tile.by_lane(room + 2 * size, a.head_size);
  const Matrix keys = cached(a, a.cache, kKey, tile.kv_head, tile.span);
  const Matrix values = cached(a, a.cache, kValue, tile.kv_head, tile.span);
  tile.gather(rows);
  copy_transposed(rows, queries);
  clear(float_row(sums, 0), size);
  float largest[kQueries], total[kQueries] = {};
  for (float& value : largest) value = kLowest;

  for (Index key = tile.first_key(), last = tile.last_key(); key < last; key += kKeys) {
    const Matrix scores = tile.by_lane(room + 3 * size, min(kKeys, last - key));
    tile.score(keys, key, queries, scores);
    if (key == tile.first_key()) tile.prefetch_next(a.qkv), tile.prefetch_next(a.out);
    absorb_scores(scores, largest, total, sums);
    small_matmul(sums, kAdd, transposed(row_range(values, key, scores.rows)), scores, a.arithmetic);
  }

  copy_transposed(sums, rows);
  tile.for_each([&](Index lane, Index token, Index head) {
    copy(float_row(rows, lane), Row(head_of(a, a.out, head), token), 1 / total[lane]);
    float_row(a.log_sum, token)[head] = largest[lane] + __builtin_logf(total[lane]);
  });
}

// Converts `scores` into probabilities, and their gradient `dscores` into that of the raw scores.
NOINLINE void softmax_backward(const Matrix scores, const Matrix dscores, const float* log_sum,
                               const float* mean, float softcap) {
  for (Index i = 0; i < scores.cols; i += kLanes) {
    const Floats shift = load(log_sum + i), expected = load(mean + i);
    for (Index k = 0; k < scores.rows; ++k) {
      const Floats score = load(float_row(scores, k) + i), p = exp(score - shift);
      Floats d = p * (load(float_row(dscores, k) + i) - expected);
      if (softcap) {
        const Floats tanh = max(splat(-1.f), score * (1 / softcap));
        d *= 1.f - tanh * tanh;
      }
      store(float_row(scores, k) + i, p);
      store(float_row(dscores, k) + i, d);
    }
  }
}

// Writes the tile's part of `dqkv`, and adds to the gradients of its keys and values.
void attend_tile_backward(const QueryTile& tile, const Matrix& dout, const Matrix& dqkv,
                          const Matrix& dkeys, const Matrix& dvalues) {
  const Attention& a = tile.a;
  const Index size = padded_head(a) * kQueries;
  const Scratch<float> room(5 * size + 2 * kKeys * kQueries);
  const Matrix query_rows = tile.by_row(room), dout_rows = tile.by_row(room + size);
  const Matrix queries = tile.by_lane(room + 2 * size, a.head_size);
  const Matrix douts = tile.by_lane(room + 3 * size, a.head_size);
  const Matrix dqueries = tile.by_lane(room + 4 * size, a.head_size);
  const Matrix keys = cached(a, a.cache, kKey, tile.kv_head, tile.span);
  const Matrix values = cached(a, a.cache, kValue, tile.kv_head, tile.span);
  float log_sum[kQueries] = {}, mean[kQueries] = {};
  tile.gather(query_rows);
  tile.for_each([&](Index lane, Index token, Index head) {
    Floats products = {};
    const auto take = [&, to = float_row(dout_rows, lane)](Index i, auto out, auto d) INLINED {
      products = fma(out[i], d[i], products);
      store(to + i, d[i]);
    };
    for_each_vector(a.head_size, take, Row(head_of(a, a.out, head), token),
                    Row(head_of(a, dout, head), token));
    mean[lane] = sum_lanes(products);
    log_sum[lane] = float_row(a.log_sum, token)[head];
  });
  copy_transposed(query_rows, queries);
  copy_transposed(dout_rows, douts);

  for (Index key = tile.first_key(), last = tile.last_key(); key < last; key += kKeys) {
    const Index count = min(kKeys, last - key);
    const Matrix scores = tile.by_lane(room + 5 * size, count);
    const Matrix dscores = tile.by_lane(room + 5 * size + kKeys * kQueries, count);
    const bool first = key == tile.first_key();
    if (first) tile.prefetch_next(a.qkv);
    tile.score(keys, key, queries, scores);
    if (first) tile.prefetch_next(a.out);
    small_matmul(dscores, kOverwrite, plain(row_range(values, key, count)), douts, a.arithmetic);
    softmax_backward(scores, dscores, log_sum, mean, a.softcap);
    if (first) tile.prefetch_next(dout);
    small_matmul(row_range(dvalues, key, count), kAdd, plain(scores), dout_rows, a.arithmetic);
    if (first) tile.prefetch_next(dqkv);
    small_matmul(row_range(dkeys, key, count), kAdd, plain(dscores), query_rows, a.arithmetic);
    small_matmul(dqueries, first ? kOverwrite : kAdd, transposed(row_range(keys, key, count)),
                 dscores, a.arithmetic);
  }

  copy_transposed(dqueries, query_rows);
  tile.for_each([&](Index lane, Index token, Index head) {
    float* d = float_row(query_rows, lane);
    rotate(a, token, -1, d);
    copy(d, Row(head_of(a, dqkv, head), token), a.scale);
  });
}

// If the caller has no KV cache, scratch memory serves as one, with each span at its own row.
template <class Run>
void with_cache(Attention a, const Run& run) {
  const Index rows = 2 * a.kv_heads * a.qkv.rows;
  const Scratch<float> room(a.cache.data ? 0 : rows * a.head_size);
  if (!a.cache.data) a.cache = floats(room, rows, a.head_size);
  fill_cache(a);
  run(a);
}

void attend(const Attention& attention) {
  with_cache(attention, [](const Attention& a) {
    for_each_query_tile(a, most_splits(a, thread_count()),
                        [](const QueryTile& tile, Index) { attend_tile(tile); });
  });
}

void attend_backward(const Attention& attention, const Matrix& dout, const Matrix& dqkv) {
  with_cache(attention, [&](const Attention& a) {
    // Each split sums into gradients of its own, which are then added in a fixed order.
    const Index splits = most_splits(a, min<Index>(16, thread_count()));
    const Index width = padded_head(a), size = a.cache.rows * width;
    const Scratch<float> parts(splits * size);
    const auto part = [&](Index split, Side side, Index head, const Span& span) {
      return cached(a, floats(parts + split * size, a.cache.rows, width), side, head, span);
    };
    for_each_query_tile(a, splits, [&](const QueryTile& tile, Index split) {
      const Matrix dkeys = part(split, kKey, tile.kv_head, tile.span);
      const Matrix dvalues = part(split, kValue, tile.kv_head, tile.span);
      if (tile.first == split * kQueries) {
        clear(float_row(dkeys, 0), dkeys.rows * width);
        clear(float_row(dvalues, 0), dvalues.rows * width);
      }
      attend_tile_backward(tile, dout, dqkv, dkeys, dvalues);
    });
    const Scratch<Index> counts(a.span_count);
    for (Index i = 0; i < a.span_count; ++i) counts[i] = split_count(a, a.spans[i], splits);
    for_each_key(a, dqkv, [&](const Span& span, Index position, Side side, Index head) {
      const Matrix first = row_range(part(0, side, head, span), position, 1);
      const Matrix sum = sum_parts(first, counts[&span - a.spans], size);
      if (side == kKey) rotate(a, span.row + position, -1, float_row(sum, 0));
      copy(float_row(sum, 0),
           Row(head_of(a, dqkv, head_index(a, side, head)), span.row + position));
    });
  });
}

}  // namespace
}  // namespace snugfit
