// A forest of tokens, as attention walks it, forward and backward.
//
// A task is one key head of a stretch of tokens. It keeps the keys of one path, by position. Tokens
// come in depth-first order, so each branch overwrites only the one before it.
#pragma once

#include "attention.h"

namespace fastppo {

constexpr int64_t kQueries = 48;        // query rows in flight
constexpr int64_t kKeysInCache = 64;    // that many values stay in L1 while all rows use them
constexpr int64_t kLeastStretch = 128;  // each stretch gathers its path anew
constexpr int64_t kStretches = 8;       // in one tree

// Tokens [begin, end), whose paths have at most `longest` keys.
struct Stretch {
  int64_t begin, end, longest;
};

// Keys are numbered through the past's rows, then the tokens'.
struct Forest {
  const QkvRows& qkv;
  const Tensor& past;
  const int64_t *parents, *positions;
  int64_t past_rows = past ? past.size[0] : 0, tokens = qkv.rows.size();

  int64_t position(int64_t token) const { return positions[past_rows + token]; }

  bool asks(int64_t token) const { return !qkv.kept || qkv.kept[token] < 0; }

  // They depend on the forest alone, so the gradients' bits do not depend on the thread count.
  std::vector<Stretch> stretches() const {
    const int64_t most = std::max(kLeastStretch, ceil_div(tokens, kStretches));
    std::vector<Stretch> found;
    int64_t anchor = -1;  // the row of the past that the present tree hangs from
    for (int64_t token = 0; token < tokens; ++token) {
      const int64_t parent = parents[past_rows + token];
      const bool new_tree = parent < 0 || (parent < past_rows && parent != anchor);
      if (new_tree) anchor = parent;
      if (new_tree || token - found.back().begin == most) found.push_back({token, token, 0});
      found.back().end = token + 1;
      found.back().longest = std::max(found.back().longest, position(token) + 1);
    }
    return found;
  }

  // The end of the run of tokens from `token` on in which each follows the one before.
  int64_t branch_end(int64_t token, int64_t limit) const {
    do ++token;
    while (token < limit && parents[past_rows + token] == past_rows + token - 1);
    return token;
  }

  // Calls `visit(key)` for the keys before a token on its path, from the nearest.
  template <class Visit>
  void for_ancestors(int64_t token, Visit visit) const {
    for (int64_t key = parents[past_rows + token]; key >= 0; key = parents[key]) visit(key);
  }

  // Where a key lies in a tensor shaped like the past. Its value follows it.
  int64_t in_past(const Head& head, int64_t key) const {
    return (key * head.shape.kv_heads + head.index) * 2 * head.shape.head_dim;
  }

  // Rows that come from records are in no cache.
  INLINE void prefetch(const Head& head, int64_t token) const {
    if (token < 0 || token >= tokens) return;
    const float* row = qkv.rows[token];
    for (int64_t d = 0; d < head.shape.head_dim; d += 16) {
      __builtin_prefetch(row + head.k_at(0) + d, 0, 2);
      __builtin_prefetch(row + head.v_at(0) + d, 0, 2);
      for (int64_t i = 0; i < head.shape.group; ++i)
        __builtin_prefetch(row + head.q_at(i) + d, 0, 2);
    }
  }

  // The rotated key and the value, as a cache would hold them.
  void read(const Head& head, int64_t key, float* k, float* v) const {
    const float *from_k, *from_v;
    if (key < past_rows) {
      from_k = reinterpret_cast<const float*>(past.data) + in_past(head, key);
      from_v = from_k + head.shape.head_dim;
    } else {
      from_k = qkv.rows[key - past_rows] + head.k_at(0);
      from_v = qkv.rows[key - past_rows] + head.v_at(0);
    }
    head.rotate(from_k, key, 1, 1, k);
    copy_row(from_v, head.shape.head_dim, v);
    if (!head.shape.half_kv) return;
    for (float* x : {k, v}) {
      for_lanes(head.shape.head_dim,
                [=](auto at) { at.store(x, from_float16(to_float16(at.load(x)))); });
    }
  }
};

inline void put_column(const float* x, int64_t dim, int64_t position, float* pages) {
  float* to = pages + position / kPage * dim * kPage + position % kPage;
  for (int64_t d = 0; d < dim; ++d) to[d * kPage] = x[d];
}

// Query rows [row, row + rows) of one branch, and the positions [begin, end) that any of them sees.
struct Tile {
  const Forest& forest;
  const Head& head;
  int64_t row, rows, stride;
  int64_t dim = head.shape.head_dim, begin = oldest(0), end = position(rows - 1) + 1;

  int64_t token(int64_t i) const { return (row + i) / head.shape.group; }
  int64_t position(int64_t i) const { return forest.position(token(i)); }
  int64_t oldest(int64_t i) const { return head.oldest(position(i)); }

  int64_t first_page() const { return begin / kPage * kPage; }

  // out[i, key] = x[i] . column `key` of `pages`
  void against(const float* x, const float* pages, float* out) const {
    for (int64_t key = first_page(); key < end; key += kPage) {
      matmul(rows, std::min(kPage, round_up(end - key, kLanes)), dim, {x, dim},
             {pages + key * dim, kPage}, {out + key, stride}, kAssign);
    }
  }

  // out[i] = the sum over keys of weights[i, key] * x[key]
  void mix(const float* weights, const float* x, float* out) const {
    for (int64_t key = begin; key < end; key += kKeysInCache) {
      matmul(rows, dim, std::min(kKeysInCache, end - key), {weights + key, stride},
             {x + key * dim, dim}, {out, dim}, key == begin ? kAssign : kContinue);
    }
  }

  // In the pages that any row sees.
  void zero_unseen(int64_t i, float* weights) const {
    zero(weights + i * stride + first_page(), oldest(i) - first_page());
    zero(weights + i * stride + position(i) + 1, round_up(end, kPage) - position(i) - 1);
  }

  // Rotated and scaled.
  void read_queries(float* queries) const {
    for (int64_t i = 0; i < rows; ++i) {
      head.rotate(forest.qkv.rows[token(i)] + head.q_at((row + i) % head.shape.group),
                  forest.past_rows + token(i), 1, head.shape.scale, queries + i * dim);
    }
  }

  // From a row's scores to its probabilities, in place. It fills `slopes` if that is given.
  void softmax(int64_t i, float* probs, float* slopes = nullptr) const {
    const int64_t from = i * stride + oldest(i);
    head.softmax(probs + from, position(i) + 1 - oldest(i), slopes ? slopes + from : nullptr);
    zero_unseen(i, probs);
  }
};

// Walks a stretch: `enter(from, to)` with the positions of each branch, `put(key)` for each key
// that joins the path, and `attend(tile)` for each tile of queries.
template <class Enter, class Put, class Attend>
void walk(const Forest& forest, const Head& head, const Stretch& stretch, Enter enter, Put put,
          Attend attend) {
  forest.for_ancestors(stretch.begin, put);
  for (int64_t first = stretch.begin, end; first < stretch.end; first = end) {
    end = forest.branch_end(first, stretch.end);
    enter(forest.position(first), forest.position(end - 1) + 1);
    for (int64_t token = first; token < end; ++token) {
      forest.prefetch(head, token + 3);
      put(forest.past_rows + token);
    }
    while (first < end && !forest.asks(first)) ++first;
    const int64_t last = end * head.shape.group;
    for (int64_t row = first * head.shape.group; row < last; row += kQueries) {
      attend(
          Tile{forest, head, row, std::min(kQueries, last - row), score_stride(stretch.longest)});
    }
  }
}

// Columns past the last key are multiplied, never used. Stale denormals there would be slow.
inline void clear_from(int64_t position, int64_t padded, int64_t dim, float* pages) {
  const int64_t start = position / kPage * kPage;
  zero(pages + start * dim, (padded - start) * dim);
}

inline std::vector<const float*> rows_of(const Tensor& qkv) {
  std::vector<const float*> rows(qkv.rows());
  for (size_t i = 0; i < rows.size(); ++i) rows[i] = qkv.floats(i);
  return rows;
}

}  // namespace fastppo
