// A token's record in one layer: what backward needs of its forward pass.
// It is written once and read much later, so writes go past the caches.
#pragma once

#include <algorithm>

#include "vec.h"

namespace fastppo {

constexpr int64_t kLineBytes = 64;

INLINE void store_past_caches(char* to, IVec v) {
#if defined(__AVX512F__)
  _mm512_stream_si512(reinterpret_cast<__m512i*>(to), (__m512i)v);
#elif defined(__AVX2__)
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), (__m256i)v);
#else
  store(to, v);
#endif
}

// Before another thread may read what this one has written.
INLINE void finish_records() {
#if defined(__AVX2__)
  _mm_sfence();
#endif
}

// One row of floats in a record: as they are, or else as 16-bit multiples of the row's own step.
struct Field {
  int64_t offset = 0, columns = 0;
  bool compact = false;
  int64_t step_offset = 0;

  int64_t bytes() const { return round_up(columns * (compact ? 2 : 4), kLineBytes); }

  void write(const float* x, char* record) const {
    if (!record) return;
    char* to = record + offset;
    if (!compact) {
      for_lanes(columns, [=](auto at) { store_past_caches(to + 4 * at.i, (IVec)at.load(x)); });
      return;
    }
    __builtin_prefetch(record + step_offset, 1);
    const float peak = largest_size(x, columns), inverse = peak > 1e-30f ? 32767 / peak : 0;
    for_pairs([=](auto low, auto high) {
      store_past_caches(to + 2 * low.i,
                        (IVec)paired(low.load(x) * inverse, high.load(x) * inverse));
    });
    store(record + step_offset, peak / 32767);
  }

  // In place if the floats are there as they are, or else in `buffer`.
  const float* read(const char* record, float* buffer) const {
    const char* from = record + offset;
    if (!compact) return reinterpret_cast<const float*>(from);
    const float step = load<float>(record + step_offset);
    for_pairs([=](auto low, auto high) {
      const IVec both = load<IVec>(from + 2 * low.i);
      low.store(buffer, __builtin_convertvector((IVec)((UVec)both << 16) >> 16, Vec) * step);
      high.store(buffer, __builtin_convertvector(both >> 16, Vec) * step);
    });
    return buffer;
  }

  INLINE void prefetch(const char* record) const {
    __builtin_prefetch(record + step_offset, 0, 2);
    for (int64_t i = 0; i < bytes(); i += kLineBytes) __builtin_prefetch(record + offset + i, 0, 2);
  }

 private:
  // Two vectors of floats share the lanes of one.
  template <class Body>
  INLINE void for_pairs(Body body) const {
    const int64_t n = columns;
    int64_t i = 0;
    for (; i + 2 * kLanes <= n; i += 2 * kLanes) body(Full{i}, Full{i + kLanes});
    if (i + kLanes <= n) {
      body(Full{i}, Tail{i + kLanes, int(n - i - kLanes)});
    } else if (i < n) {
      body(Tail{i, int(n - i)}, Tail{i, 0});
    }
  }
};

}  // namespace fastppo
