// Attention's backward over a forest. It recomputes the probabilities, so nothing of size
// length x length is kept. Bound by its five products, which a rounded layer takes in 16 bits.
#include "attention_products.h"

namespace fastppo {
namespace {

// From the probabilities' gradient to the scores', in place.
void softmax_backward(const Tile& tile, int64_t i, const float* probs, const float* slopes,
                      float* grads) {
  const int64_t from = i * tile.stride + tile.oldest(i), n = tile.position(i) + 1 - tile.oldest(i);
  const float *p = probs + from, *slope = slopes ? slopes + from : nullptr;
  float* grad = grads + from;
  Vec sums{};
  for_lanes(n, [&](auto at) { sums = fma(at.load(p), at.load(grad), sums); });
  const float mean = sum_lanes(sums);
  for_lanes(n, [=](auto at) {
    const Vec value = at.load(p) * (at.load(grad) - mean);
    at.store(grad, slope ? value * at.load(slope) : value);
  });
  tile.zero_unseen(i, grads);
}

// Writes the gradients of the stretch's own tokens. Those of its ancestors, which other stretches
// add to, go to `above`: [position][key, value].
template <class Products>
void backward(const Forest& forest, const Head& head, const Stretch& stretch, const float* grad_out,
              float* grad_qkv, float* above) {
  const int64_t dim = head.shape.head_dim, padded = round_up(stretch.longest, kPage);
  const int64_t all = padded * dim, wide = kQueries * score_stride(stretch.longest);
  Pieces pieces(2 * all + 3 * wide + 3 * kQueries * dim);
  float *grad_k = pieces.take(all), *grad_v = pieces.take(all);
  float *probs = pieces.take(wide), *grad_scores = pieces.take(wide);
  float *queries = pieces.take(kQueries * dim), *upstream = pieces.take(kQueries * dim);
  float* grad_q = pieces.take(kQueries * dim);
  float* slopes = head.shape.softcap ? pieces.take(wide) : nullptr;

  int64_t depth = forest.position(stretch.begin);
  std::vector<int64_t> path(stretch.longest);
  Products products(dim, depth, stretch.longest);

  // The keys from `position` on leave the path, so their gradients are whole.
  auto enter = [&](int64_t position, int64_t new_depth) {
    for (int64_t at = position; at < depth; ++at) {
      const int64_t token = path[at] - forest.past_rows;
      const bool own = token >= stretch.begin;
      head.rotate(grad_k + at * dim, path[at], -1, 1,
                  own ? grad_qkv + head.k_at(token) : above + 2 * at * dim);
      copy_row(grad_v + at * dim, dim,
               own ? grad_qkv + head.v_at(token) : above + (2 * at + 1) * dim);
    }
    depth = new_depth;
  };
  auto put = [&](int64_t key) {
    const int64_t at = forest.positions[key];
    path[at] = key;
    forest.read(head, key, queries, upstream);
    products.put(at, queries, upstream);
    zero(grad_k + at * dim, dim);
    zero(grad_v + at * dim, dim);
  };
  walk(forest, head, stretch, enter, put, [&](const Tile& tile) {
    tile.read_queries(queries);
    for (int64_t i = 0; i < tile.rows; ++i) {
      copy_row(grad_out + head.out_at(tile.row + i), dim, upstream + i * dim);
    }
    products.scores(tile, queries, upstream, probs, grad_scores);
    for (int64_t i = 0; i < tile.rows; ++i) {
      // A row at a time, which stays in L1. Meanwhile the next tile's rows arrive.
      for (int64_t d = 0; d < dim; d += 16) {
        __builtin_prefetch(grad_out + head.out_at(tile.row + tile.rows + i) + d, 0, 2);
        __builtin_prefetch(grad_qkv + head.q_at(tile.row + i) + d, 1, 2);
      }
      tile.softmax(i, probs, slopes);
      softmax_backward(tile, i, probs, slopes, grad_scores);
    }
    products.gradients(tile, probs, grad_scores, grad_q, grad_k, grad_v);
    for (int64_t i = 0; i < tile.rows; ++i) {
      head.rotate(grad_q + i * dim, forest.past_rows + tile.token(i), -1, head.shape.scale,
                  grad_qkv + head.q_at(tile.row + i));
    }
  });
  enter(0, 0);
}

}  // namespace

void attention_backward_of_rows(const QkvRows& qkv, const Tensor& past, Indices parents,
                                Indices positions, In cos, In sin, const AttentionShape& shape,
                                bool rounded, In grad_out, Out grad_qkv, Out grad_past) {
  const Forest forest{qkv, past, parents, positions};
  const std::vector<Stretch> stretches = forest.stretches();
  const int64_t dim = shape.head_dim, count = stretches.size();

  // Each task's room for its ancestors' gradients.
  std::vector<int64_t> offsets{0};
  for (int64_t task = 0; task < count * shape.kv_heads; ++task) {
    offsets.push_back(offsets.back() + 2 * dim * forest.position(stretches[task % count].begin));
  }
  thread_local Scratch scratch;
  float* above = scratch.get(offsets.back());
  parallel_for(count * shape.kv_heads, kWorkPerThread, [&](int64_t task) {
    const Head head{shape, task / count, qkv.width, cos, sin};
    const auto run = rounded ? backward<RoundedProducts> : backward<FloatProducts>;
    run(forest, head, stretches[task % count], grad_out, grad_qkv, above + offsets[task]);
  });

  zero(grad_past, forest.past_rows * shape.kv_heads * 2 * dim);
  parallel_for(shape.kv_heads, offsets.back() / shape.kv_heads, [&](int64_t index) {
    const Head head{shape, index, qkv.width, cos, sin};
    for (int64_t i = 0; i < count; ++i) {
      forest.for_ancestors(stretches[i].begin, [&](int64_t key) {
        const float* part = above + offsets[index * count + i] + 2 * dim * positions[key];
        const int64_t token = key - forest.past_rows;
        if (token < 0) return add_row(part, 2 * dim, grad_past + forest.in_past(head, key));
        add_row(part, dim, grad_qkv + head.k_at(token));
        add_row(part + dim, dim, grad_qkv + head.v_at(token));
      });
    }
  });
}

void attention_backward(const Tensor& qkv, const Tensor& past, Indices parents, Indices positions,
                        In cos, In sin, const AttentionShape& shape, In grad_out, Out grad_qkv,
                        Out grad_past) {
  attention_backward_of_rows({rows_of(qkv), qkv.columns()}, past, parents, positions, cos, sin,
                             shape, false, grad_out, grad_qkv, grad_past);
}

}  // namespace fastppo
