// The arithmetic that attention over a forest and over pages share.
//
// Both lay a query's scores out by position and sum them in that order, wherever its keys are
// stored, and other keys add exact zeros. So a row has the same bits in decoding, in scoring and in
// training, whatever else is in the batch.
#pragma once

#include "kernels.h"
#include "matmul_float.h"
#include "parallel.h"
#include "softmax.h"
#include "vec_half.h"

namespace fastppo {

constexpr int64_t kPage = 32;  // keys are stored as [positions / 32][head_dim][32]

// Between rows of scores. At a power of two they would all share a few sets of the cache.
inline int64_t score_stride(int64_t keys) { return round_up(keys, kPage) + 16; }

// One key head with the queries that share it. Query rows run over tokens, then over the group.
struct Head {
  const AttentionShape& shape;
  int64_t index, width;
  const float *cos, *sin;

  int64_t q_at(int64_t row) const {
    return row / shape.group * width + index * shape.q_stride + row % shape.group * shape.head_dim;
  }
  int64_t out_at(int64_t row) const {
    const int64_t kv_head = row / shape.group * shape.kv_heads + index;
    return (kv_head * shape.group + row % shape.group) * shape.head_dim;
  }
  int64_t k_at(int64_t token) const {
    return token * width + shape.k_start + index * shape.kv_stride;
  }
  int64_t v_at(int64_t token) const { return k_at(token) - shape.k_start + shape.v_start; }

  // The first position that a query at `position` sees.
  int64_t oldest(int64_t position) const {
    return shape.window ? std::max<int64_t>(0, position + 1 - shape.window) : 0;
  }

  // to = scale * x, rotated by row `angles` of cos and sin; direction -1 rotates back.
  void rotate(const float* x, int64_t angles, float direction, float scale, float* to) const {
    const int64_t half = shape.rotary_dim / 2;
    const float *c = cos + angles * half, *s = sin + angles * half;
    if (shape.interleaved) {
      for (int64_t i = 0; i < half; ++i) {
        const float a = x[2 * i] * scale, b = x[2 * i + 1] * scale, sine = direction * s[i];
        to[2 * i] = a * c[i] - b * sine;
        to[2 * i + 1] = b * c[i] + a * sine;
      }
    } else {
      for_lanes(half, [=](auto at) {
        const Vec a = at.load(x) * scale, b = at.load(x + half) * scale;
        const Vec cosine = at.load(c), sine = direction * at.load(s);
        at.store(to, a * cosine - b * sine);
        at.store(to + half, b * cosine + a * sine);
      });
    }
    for_lanes(shape.head_dim - 2 * half,
              [=](auto at) { at.store(to + 2 * half, at.load(x + 2 * half) * scale); });
  }

  // n scores to probabilities, in place. `slopes`, if given, gets the soft cap's derivative.
  void softmax(float* p, int64_t n, float* slopes = nullptr) const {
    if (const float cap = shape.softcap) {
      for_lanes(n, [&](auto at) {
        const Vec t = tanh(at.load(p) / cap);
        at.store(p, cap * t);
        if (slopes) at.store(slopes, 1 - t * t);
      });
    }
    const float peak = peak_of(p, n);
    Vec sums{};
    for_lanes(n, [&](auto at) {
      const Vec e = exp_bounded(at.load(p, -kInf) - peak);
      at.store(p, e);
      sums += e;
    });
    const float inverse = 1 / sum_lanes(sums);
    for_lanes(n, [=](auto at) { at.store(p, at.load(p) * inverse); });
  }
};

// Hands out consecutive pieces of this thread's scratch memory.
class Pieces {
 public:
  // Two users at once must name different stores.
  explicit Pieces(int64_t floats, int store = 0) {
    thread_local Scratch scratch[2];
    next_ = scratch[store].get(floats);
  }
  float* take(int64_t floats) { return (next_ += floats) - floats; }

 private:
  float* next_;
};

}  // namespace fastppo
