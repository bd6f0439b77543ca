// Causal attention over a forest, with rotary embeddings: qkv [tokens, width] ->
// [tokens, heads * head_dim]. Bound by its float32 products.
#include "forest.h"

namespace fastppo {

void attention_of_rows(const QkvRows& qkv, const Tensor& past, Indices parents, Indices positions,
                       In cos, In sin, const AttentionShape& shape, Out out) {
  const Forest forest{qkv, past, parents, positions};
  const std::vector<Stretch> stretches = forest.stretches();
  const int64_t dim = shape.head_dim, tasks = stretches.size() * shape.kv_heads;
  parallel_for(tasks, kWorkPerThread, [&](int64_t task) {
    const Head head{shape, task / int64_t(stretches.size()), qkv.width, cos, sin};
    const Stretch& stretch = stretches[task % stretches.size()];
    int64_t asking = stretch.begin;
    while (asking < stretch.end && !forest.asks(asking)) ++asking;
    if (asking == stretch.end) return;
    const int64_t padded = round_up(stretch.longest, kPage);
    const int64_t wide = kQueries * score_stride(stretch.longest);
    Pieces pieces(2 * padded * dim + wide + 2 * kQueries * dim);
    float *k_pages = pieces.take(padded * dim), *v = pieces.take(padded * dim);
    float *probs = pieces.take(wide), *queries = pieces.take(kQueries * dim);
    float* mixed = pieces.take(kQueries * dim);

    clear_from(forest.position(stretch.begin), padded, dim, k_pages);
    auto put = [&](int64_t key) {
      forest.read(head, key, mixed, v + positions[key] * dim);
      put_column(mixed, dim, positions[key], k_pages);
    };
    auto attend = [&](const Tile& tile) {
      tile.read_queries(queries);
      tile.against(queries, k_pages, probs);
      for (int64_t i = 0; i < tile.rows; ++i) {
        for (int64_t d = 0; d < dim; d += 16)
          __builtin_prefetch(out + head.out_at(tile.row + i) + d, 1, 2);
        tile.softmax(i, probs);
      }
      tile.mix(probs, v, mixed);
      for (int64_t i = 0; i < tile.rows; ++i) {
        copy_row(mixed + i * dim, dim, out + head.out_at(tile.row + i));
      }
    };
    walk(forest, head, stretch, [](int64_t, int64_t) {}, put, attend);
  });
}

void attention(const Tensor& qkv, const Tensor& past, Indices parents, Indices positions, In cos,
               In sin, const AttentionShape& shape, Out out) {
  attention_of_rows({rows_of(qkv), qkv.columns()}, past, parents, positions, cos, sin, shape, out);
}

}  // namespace fastppo
