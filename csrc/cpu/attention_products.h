// The five products of attention's backward, in float32 or in 16-bit integers.
//
// Each kind holds the keys and values of a path, which `put` gives by position. `scores` multiplies
// a tile's queries with the keys, and its upstream gradient with the values. `gradients` then takes
// the softmax's results back to all three; those of the keys and values add up.
#pragma once

#include "forest.h"
#include "matmul_pairs.h"

namespace fastppo {

class FloatProducts {
 public:
  FloatProducts(int64_t dim, int64_t ancestors, int64_t longest) : dim_(dim) {
    const int64_t padded = round_up(longest, kPage);
    Pieces pieces(3 * padded * dim, 1);
    for (float** x : {&keys_, &k_pages_, &v_pages_}) *x = pieces.take(padded * dim);
    for (float* pages : {k_pages_, v_pages_}) clear_from(ancestors, padded, dim, pages);
  }

  void put(int64_t at, const float* key, const float* value) {
    copy_row(key, dim_, keys_ + at * dim_);
    put_column(key, dim_, at, k_pages_);
    put_column(value, dim_, at, v_pages_);
  }

  void scores(const Tile& tile, const float* queries, const float* upstream, float* scores,
              float* grad_probs) {
    tile.against(queries_ = queries, k_pages_, scores);
    tile.against(upstream_ = upstream, v_pages_, grad_probs);
  }

  void gradients(const Tile& tile, const float* probs, const float* grad_scores, float* grad_q,
                 float* grad_k, float* grad_v) const {
    scatter(tile, probs, upstream_, grad_v);
    scatter(tile, grad_scores, queries_, grad_k);
    tile.mix(grad_scores, keys_, grad_q);
  }

 private:
  // out[key] += the sum over rows of weights[i, key] * x[i]
  void scatter(const Tile& tile, const float* weights, const float* x, float* out) const {
    matmul(tile.end - tile.begin, dim_, tile.rows, {weights + tile.begin, 1, tile.stride},
           {x, dim_}, {out + tile.begin * dim_, dim_}, kAdd);
  }

  int64_t dim_;
  float *keys_, *k_pages_, *v_pages_;
  const float *queries_ = nullptr, *upstream_ = nullptr;
};

// A query, key, value or upstream row is rounded to a length of kLimit. The weights of a sum over
// such rows are rounded so that their sizes add up to kLimit. Either way no sum can leave 32 bits,
// and an outlier costs the other entries less than it would in bfloat16.
class RoundedProducts {
 public:
  RoundedProducts(int64_t dim, int64_t, int64_t longest)
      : dim_(dim), half_(ceil_div(dim, 2)), wide_(score_stride(longest)) {
    const int64_t padded = round_up(longest, kPage), row = 2 * half_;
    Pieces pieces(2 * (half_ + 1) * wide_ + padded / 2 * dim + kQueries * kMixed / 2 + kColumns +
                      2 * kQueries * (row + 1) + 2 * row,
                  1);
    for (Path* path : {&keys_, &values_}) {
      *path = {pieces.take(half_ * wide_), pieces.take(wide_)};
      zero(path->steps, wide_);
    }
    mixed_keys_ = pieces.take(padded / 2 * dim);
    weights_ = pieces.take(kQueries * kMixed / 2);
    steps_ = pieces.take(kColumns);
    for (Rows* rows : {&queries_, &upstream_}) {
      *rows = {pieces.take(kQueries * half_), pieces.take(kQueries / 2 * row),
               pieces.take(kQueries)};
    }
    scaled_ = pieces.take(2 * row);
  }

  void put(int64_t at, const float* key, const float* value) {
    put(at, value, values_);
    put(at, key, keys_);
    // A key shares its lanes with the one half a page away.
    float* to = mixed_keys_ + (at / kPage * kHalfPage + at % kHalfPage) * dim_;
    const bool high = at % kPage >= kHalfPage;
    for_lanes(dim_, [&](auto lanes) {
      const UVec both = (UVec)paired(lanes.load(scaled_), lanes.load(scaled_));
      const uint32_t own = high ? 0xffff0000 : 0xffff;
      lanes.store(to, (Vec)((both & own) | ((UVec)lanes.load(to) & ~own)));
    });
  }

  void scores(const Tile& tile, const float* queries, const float* upstream, float* scores,
              float* grad_probs) {
    against(tile, queries, queries_, keys_, scores);
    against(tile, upstream, upstream_, values_, grad_probs);
  }

  void gradients(const Tile& tile, const float* probs, const float* grad_scores, float* grad_q,
                 float* grad_k, float* grad_v) const {
    scatter(tile, probs, upstream_, grad_v);
    scatter(tile, grad_scores, queries_, grad_k);
    mix(tile, grad_scores, grad_q);
  }

 private:
  static constexpr float kLimit = 32000;
  static constexpr int64_t kHalfPage = kPage / 2;
  static constexpr int64_t kMixed = 256;   // keys whose weights share a step
  static constexpr int64_t kColumns = 64;  // keys in any other product; at least kQueries

  struct Path {
    float *pairs, *steps;  // [half][position], and what an integer is worth at each position
  };
  struct Rows {
    float *along, *across, *steps;  // [row][half], [row / 2][dim], [row]
  };

  static Vec inverse_of(Vec size) { return size > 1e-30f ? kLimit / size : Vec{}; }

  // Fills `to` [2 * half] with x in steps, and returns the step.
  float in_steps(const float* x, float* to) const {
    Vec squares{};
    for_lanes(dim_, [&](auto at) { squares = fma(at.load(x), at.load(x), squares); });
    const float length = std::sqrt(sum_lanes(squares));
    const float inverse = length > 1e-17f ? kLimit / length : 0;  // smaller squares underflow
    if (dim_ % 2) to[dim_] = 0;
    for_lanes(dim_, [=](auto at) { at.store(to, at.load(x) * inverse); });
    return length / kLimit;
  }

  void pair_halves(const float* x, float* to) const {
    for_lanes(half_, [&](auto at) { at.store(to, paired(at.load(x), at.load(x + half_))); });
  }

  void put(int64_t at, const float* x, const Path& path) const {
    path.steps[at] = in_steps(x, scaled_);
    float* pairs = scaled_ + 2 * half_;
    pair_halves(scaled_, pairs);
    for (int64_t d = 0; d < half_; ++d)
      store(path.pairs + d * wide_ + at, load<int32_t>(pairs + d));
  }

  // out[i, key] = x[i] . path[key]. It leaves x in `rounded`.
  void against(const Tile& tile, const float* x, const Rows& rounded, const Path& path,
               float* out) const {
    float *even = scaled_, *odd = scaled_ + 2 * half_;
    for (int64_t i = 0; i < tile.rows; i += 2) {
      const int64_t next = std::min(i + 1, tile.rows - 1);
      rounded.steps[i] = in_steps(x + i * dim_, even);
      rounded.steps[i + 1] = in_steps(x + next * dim_, odd) * (next - i);
      pair_halves(even, rounded.along + i * half_);
      pair_halves(odd, rounded.along + (i + 1) * half_);
      float* across = rounded.across + i / 2 * dim_;
      for_lanes(dim_, [=](auto at) { at.store(across, paired(at.load(even), at.load(odd))); });
    }
    for (int64_t key = tile.first_page(); key < tile.end; key += kColumns) {
      matmul_pairs(tile.rows, std::min(kColumns, round_up(tile.end - key, kLanes)), half_,
                   {rounded.along, half_}, {path.pairs + key, wide_}, rounded.steps,
                   path.steps + key, {out + key, tile.stride}, false);
    }
  }

  // out[key] += the sum over rows of weights[i, key] * x[i]
  void scatter(const Tile& tile, const float* weights, const Rows& x, float* out) const {
    const int64_t rows = tile.rows, stride = tile.stride;
    for (int64_t key = tile.first_page(); key < tile.end; key += kColumns) {
      const int64_t count = std::min(kColumns, tile.end - key);
      for (int64_t j = 0; j < count; j += kLanes) {
        // An odd last row comes twice, the second time with a step of 0.
        auto weight = [&](int64_t i) {
          return load(weights + std::min(i, rows - 1) * stride + key + j) * x.steps[i];
        };
        Vec even{}, odd{};
        for (int64_t i = 0; i < rows; i += 2) even += abs(weight(i)), odd += abs(weight(i + 1));
        const Vec inverse = inverse_of(even + odd);
        store(steps_ + j, (even + odd) * (1 / kLimit));
        for (int64_t i = 0; i < rows; i += 2) {
          store(weights_ + i / 2 * kColumns + j,
                paired(weight(i) * inverse, weight(i + 1) * inverse));
        }
      }
      matmul_pairs(count, dim_, ceil_div(rows, 2), {weights_, 1, kColumns}, {x.across, dim_},
                   steps_, nullptr, {out + key * dim_, dim_}, true);
    }
  }

  // out[i] = the sum over keys of weights[i, key] * keys[key]
  void mix(const Tile& tile, const float* weights, float* out) const {
    for (int64_t key = tile.first_page(); key < tile.end; key += kMixed) {
      const int64_t count = std::min(kMixed, round_up(tile.end - key, kPage));
      for (int64_t i = 0; i < tile.rows; ++i) {
        const float *row = weights + i * tile.stride + key, *steps = keys_.steps + key;
        auto weight = [=](int64_t j) { return load(row + j) * load(steps + j); };
        Vec sizes{};
        for (int64_t j = 0; j < count; j += 2 * kLanes)
          sizes += abs(weight(j)) + abs(weight(j + kLanes));
        const float total = sum_lanes(sizes);
        const Vec inverse = inverse_of(splat(total));
        steps_[i] = total / kLimit;
        for (int64_t j = 0; j < count / 2; j += kLanes) {
          const int64_t low = j / kHalfPage * kPage + j % kHalfPage;
          store(weights_ + i * kMixed / 2 + j,
                paired(weight(low) * inverse, weight(low + kHalfPage) * inverse));
        }
      }
      matmul_pairs(tile.rows, dim_, count / 2, {weights_, kMixed / 2},
                   {mixed_keys_ + key / 2 * dim_, dim_}, steps_, nullptr, {out, dim_},
                   key > tile.first_page());
    }
  }

  int64_t dim_, half_, wide_;
  Path keys_, values_;
  Rows queries_, upstream_;
  float *mixed_keys_, *weights_, *steps_, *scaled_;
};

}  // namespace fastppo
