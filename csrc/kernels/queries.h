// What attention's forward and backward share: RoPE, the keys, and tiles of queries.
//
// Scores are laid out `[key, query]`, a query to a lane, so a softmax needs no sum across lanes.
// A tile takes its lanes from all the query heads of one key/value head, token by token. It thus
// spans few tokens, and little is computed above the diagonal.
#pragma once

#include "kernels/small_matmul.h"
#include "kernels/tasks.h"

namespace snugfit {
namespace {

constexpr Index kQueries = 64, kKeys = 96;  // the size of a tile of scores

INLINE Index group_size(const Attention& a) { return a.query_heads / a.kv_heads; }
INLINE Index padded_head(const Attention& a) { return round_up(a.head_size, kLanes); }

INLINE Matrix head_of(const Attention& a, const Matrix& m, Index head) {
  return columns(m, head * a.head_size, a.head_size);
}

// Rotates one head by its token's angles, or back with a `sign` of -1.
INLINE void rotate(const Attention& a, Index token, float sign, float* head) {
  const Index pairs = a.cos.cols;
  const auto rotate_pairs = [=](Index i, auto first, auto second, auto cos, auto sin) INLINED {
    const Floats x = first[i], y = second[i], c = cos[i], s = sin[i] * sign;
    first.set(i, x * c - y * s);
    second.set(i, y * c + x * s);
  };
  for_each_vector(pairs, rotate_pairs, Row(floats(head, 1, pairs), 0),
                  Row(floats(head + pairs, 1, pairs), 0), Row(a.cos, token), Row(a.sin, token));
}

enum Side { kKey, kValue };

// The rows of one span and head in a matrix that is laid out like the KV cache.
INLINE Matrix cached(const Attention& a, const Matrix& cache, Side side, Index head,
                     const Span& span) {
  const Index capacity = cache.rows / (2 * a.kv_heads);
  return row_range(cache, (side * a.kv_heads + head) * capacity + span.cache_offset,
                   span.past + span.length);
}

// Calls `visit(span, position, side, head)` for every new key and value, which it finds in `m`.
template <class Visit>
void for_each_key(const Attention& a, const Matrix& m, const Visit& visit) {
  const Index start = a.query_heads * a.head_size;
  parallel(a.qkv.rows, 32, [&](Index first, Index last) {
    const Span* span = a.spans;
    for (Index token = first; token < last; ++token) {
      while (token >= span->row + span->length) ++span;
      if (token + 4 < last) Row(columns(m, start, m.cols - start), token + 4).prefetch();
      for (Index head = 0; head < a.kv_heads; ++head) {
        visit(*span, token - span->row, kKey, head);
        visit(*span, token - span->row, kValue, head);
      }
    }
  });
}

// The column of heads in `qkv` that holds a key or value.
INLINE Index head_index(const Attention& a, Side side, Index head) {
  return a.query_heads + side * a.kv_heads + head;
}

void fill_cache(const Attention& a) {
  for_each_key(a, a.qkv, [&](const Span& span, Index position, Side side, Index head) {
    const Row from(head_of(a, a.qkv, head_index(a, side, head)), span.row + position);
    const Row to(cached(a, a.cache, side, head, span), span.past + position);
    for_each_vector(to.size, [=](Index i, auto out) INLINED { out.set(i, from[i]); }, to);
    if (side == kKey) rotate(a, span.row + position, 1, (float*)to.data);
  });
}

struct QueryTile {
  const Attention& a;
  const Span& span;
  const Index kv_head, first, count;  // `first` counts (token, head) pairs within the span
  const Index next;                   // the `first` of the tile that this thread takes after it
  const Index lanes = round_up(count, kLanes);

  // Calls `visit(lane, token, head)`.
  template <class Visit>
  INLINE void for_each(const Visit& visit) const {
    const Index group = group_size(a);
    Index token = span.row + first / group, head = first % group;
    for (Index lane = 0; lane < count; ++lane) {
      visit(lane, token, kv_head * group + head);
      if (++head == group) head = 0, ++token;
    }
  }

  INLINE Index position(Index lane) const { return span.past + (first + lane) / group_size(a); }
  INLINE Index first_key() const {
    return a.window ? max<Index>(0, position(0) - a.window + 1) : 0;
  }
  INLINE Index last_key() const { return position(count - 1) + 1; }

  // A tile with a lane per query, and one with a row per query.
  INLINE Matrix by_lane(float* room, Index rows) const {
    return {room, Type::f32, rows, lanes, kQueries};
  }
  INLINE Matrix by_row(float* room) const { return floats(room, count, padded_head(a)); }

  // Prefetches the next tile's part of `m`, whose rows lie too far apart for the CPU to guess.
  INLINE void prefetch_next(const Matrix& m) const {
    const Index group = group_size(a), width = group * a.head_size;
    for (Index at = next / group; at < min(span.length, ceil_div(next + kQueries, group)); ++at)
      Row(columns(m, kv_head * width, width), span.row + at).prefetch();
  }

  // The queries as rows, rotated and scaled.
  void gather(const Matrix& to) const {
    for_each([&](Index lane, Index token, Index head) {
      const Row from(head_of(a, a.qkv, head), token);
      const auto scaled = [out = float_row(to, lane), scale = a.scale](Index i, auto in)
                              INLINED { store(out + i, in[i] * scale); };
      for_each_vector(to.cols, scaled, from);
      rotate(a, token, 1, float_row(to, lane));
    });
  }

  // Fills `scores` for the keys from `key` on: capped, and -inf where a query may not look.
  void score(const Matrix& keys, Index key, const Matrix& queries, const Matrix& scores) const {
    small_matmul(scores, kOverwrite, plain(row_range(keys, key, scores.rows)), queries,
                 a.arithmetic);
    if (a.softcap)
      for (Index k = 0; k < scores.rows; ++k)
        for (float* s = float_row(scores, k); s < float_row(scores, k) + lanes; s += kLanes)
          store(s, soft_cap(load(s), a.softcap).value);
    const Index group = group_size(a), low = position(0), high = position(count - 1);
    const auto lane_at = [&](Index position) {  // the first one at that position
      return max<Index>(0, min(lanes, (position - span.past) * group - first));
    };
    for (Index k = key; k < key + scores.rows; ++k) {
      float* row = float_row(scores, k - key);
      if (k > low) mask(row, 0, lane_at(k));
      if (a.window && k + a.window <= high) mask(row, lane_at(k + a.window), lanes);
    }
  }

  static INLINE void mask(float* row, std::int32_t from, std::int32_t to) {
    static constexpr std::int32_t kCount[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
    for (std::int32_t i = from / kLanes * kLanes; i < to; i += kLanes) {
      const Ints lane = load<Ints>(kCount) + i;
      store(row + i, ((lane >= from) & (lane < to)) ? splat(kMasked) : load(row + i));
    }
  }
};

// Into how many tasks one head of a span is cut: about two for each thread in all.
INLINE Index split_count(const Attention& a, const Span& span, Index most) {
  const Index wanted = ceil_div(2 * thread_count() * span.length, a.qkv.rows * a.kv_heads);
  return min(min(wanted, most), ceil_div(span.length * group_size(a), kQueries));
}

// Calls `visit(tile, split)` on every tile of queries. One split's tiles run in order, on one
// thread. They are dealt round-robin, since later tiles see more keys.
template <class Visit>
void for_each_query_tile(const Attention& a, Index most_splits, const Visit& visit) {
  parallel(a.span_count * a.kv_heads * most_splits, [&](Index task) {
    const Span& span = a.spans[task / (a.kv_heads * most_splits)];
    const Index head = task / most_splits % a.kv_heads, split = task % most_splits;
    const Index splits = split_count(a, span, most_splits), queries = span.length * group_size(a);
    if (split >= splits) return;
    for (Index first = split * kQueries; first < queries; first += splits * kQueries)
      visit(QueryTile{a, span, head, first, min(kQueries, queries - first),
                      first + splits * kQueries},
            split);
  });
}

// The most splits that any span wants, up to `limit`.
INLINE Index most_splits(const Attention& a, Index limit) {
  Index most = 1;
  for (Index i = 0; i < a.span_count; ++i) most = max(most, split_count(a, a.spans[i], limit));
  return most;
}

}  // namespace
}  // namespace snugfit
