// The float vector that every kernel is written over: 16, 8 or 4 lanes, by instruction set.
// The build turns contraction off, so a product and a sum fuse only through `fma`.
#pragma once

#include <cstdint>
#include <cstring>
#include <limits>

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

#define INLINE inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

namespace fastppo {

#if defined(__AVX512F__)
constexpr int kLanes = 16;
#elif defined(__AVX2__)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif
constexpr float kInf = std::numeric_limits<float>::infinity();
constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

typedef float Vec __attribute__((vector_size(kLanes * 4)));
typedef int32_t IVec __attribute__((vector_size(kLanes * 4)));
typedef uint32_t UVec __attribute__((vector_size(kLanes * 4)));

template <class V = Vec>
INLINE V load(const void* from) {
  V v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class V>
INLINE void store(void* to, V v) {
  std::memcpy(to, &v, sizeof v);
}

INLINE Vec splat(float x) { return x - Vec{}; }
INLINE IVec splat_int(int32_t x) { return x + IVec{}; }
INLINE Vec abs(Vec x) { return (Vec)((IVec)x & 0x7fffffff); }
INLINE Vec with_sign(Vec magnitude, Vec sign) {
  return (Vec)((UVec)magnitude | ((UVec)sign & 0x80000000u));
}

// Both return `b` when either is NaN, as the x86 instructions do.
INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
INLINE Vec clamp(Vec x, Vec low, Vec high) { return min(high, max(low, x)); }

INLINE IVec lane_index() {
  static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load<IVec>(kIndex);
}

INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(__AVX512F__)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(__AVX2__)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(__aarch64__)
  return (Vec)vfmaq_f32((float32x4_t)c, (float32x4_t)a, (float32x4_t)b);
#else
  return a * b + c;
#endif
}

template <class V>
INLINE V permute(V v, IVec index) {
#if defined(__clang__)
  V out;
  UNROLL for (int i = 0; i < kLanes; ++i)
    out[i] = v[index[i] & (kLanes - 1)];
  return out;
#else
  return __builtin_shuffle(v, index);
#endif
}

// `index` counts through a's lanes, then b's.
template <class V>
INLINE V permute(V a, V b, IVec index) {
#if defined(__clang__)
  return index < kLanes ? permute(a, index) : permute(b, index);
#else
  return __builtin_shuffle(a, b, index);
#endif
}

// Combines the lanes in one fixed tree; every lane of the result holds the total.
template <class V, class Combine>
INLINE V reduce(V v, Combine combine) {
  UNROLL for (int step = kLanes / 2; step > 0; step /= 2) {
    v = combine(v, permute(v, lane_index() ^ step));
  }
  return v;
}

template <class V>
INLINE auto sum_lanes(V v) {
  return +reduce(v, [](V a, V b) { return a + b; })[0];
}

template <class V>
INLINE auto max_lanes(V v) {
  return +reduce(v, [](V a, V b) { return a > b ? a : b; })[0];
}

INLINE bool any(IVec lanes) {
#if defined(__AVX512F__)
  return _mm512_test_epi32_mask((__m512i)lanes, (__m512i)lanes);
#elif defined(__AVX2__)
  return _mm256_movemask_ps((__m256)lanes);
#else
  return sum_lanes(lanes);
#endif
}

// Lane i of the result is the lanes of v[i] combined, in a tree that is the same for every i.
// Far cheaper than reducing each vector by itself.
template <int kWidth = kLanes, class V, int kCount, class Combine>
INLINE V reduce_each(const V (&v)[kCount], Combine combine) {
  if constexpr (kWidth == 1) {
    static_assert(kCount == 1, "more vectors than lanes");
    return v[0];
  } else {
    // AVX2 is slow to cross the halves of a vector, so it does that in the last step only.
    IVec even = 2 * lane_index();
    int gap = 1;
#if defined(__AVX2__) && !defined(__AVX512F__)
    even = kWidth > 2 ? IVec{0, 2, 8, 10, 4, 6, 12, 14} : IVec{0, 1, 2, 3, 8, 9, 10, 11};
    gap = kWidth > 2 ? 1 : 4;
#endif
    V halved[(kCount + 1) / 2];
    UNROLL for (int i = 0; i < kCount; i += 2) {
      const V a = v[i], b = v[i + 1 < kCount ? i + 1 : i];
      halved[i / 2] = combine(permute(a, b, even), permute(a, b, even + gap));
    }
    return reduce_each<kWidth / 2>(halved, combine);
  }
}

// A whole vector at offset `i` of a row.
struct Full {
  int64_t i;
  INLINE Vec load(const float* row, float = 0) const { return fastppo::load(row + i); }
  INLINE void store(float* row, Vec v) const { fastppo::store(row + i, v); }
  INLINE Vec only(Vec v) const { return v; }
};

// The last `count` < kLanes elements of a row. Memory past them is never touched.
struct Tail {
  int64_t i;
  int count;

  INLINE IVec live() const { return lane_index() < count; }
  INLINE Vec only(Vec v) const { return live() ? v : Vec{}; }

  INLINE Vec load(const float* row, float fill = 0) const {
#if defined(__AVX512F__)
    return _mm512_mask_loadu_ps(splat(fill), (1u << count) - 1, row + i);
#elif defined(__AVX2__)
    return live() ? (Vec)_mm256_maskload_ps(row + i, (__m256i)live()) : splat(fill);
#else
    Vec v = splat(fill);
    for (int lane = 0; lane < count; ++lane) v[lane] = row[i + lane];
    return v;
#endif
  }

  INLINE void store(float* row, Vec v) const {
#if defined(__AVX512F__)
    _mm512_mask_storeu_ps(row + i, (1u << count) - 1, v);
#else
    for (int lane = 0; lane < count; ++lane) row[i + lane] = v[lane];
#endif
  }
};

// Calls `body(at)` over n elements. The tail runs the same vector code as the rest,
// so an element's bits do not depend on where it sits.
template <class Body>
INLINE void for_lanes(int64_t n, Body body) {
  int64_t i = 0;
  for (; i + kLanes <= n; i += kLanes) body(Full{i});
  if (i < n) body(Tail{i, int(n - i)});
}

inline void copy_row(const float* from, int64_t n, float* to) {
  for_lanes(n, [=](auto at) { at.store(to, at.load(from)); });
}

inline void add_row(const float* from, int64_t n, float* to) {
  for_lanes(n, [=](auto at) { at.store(to, at.load(to) + at.load(from)); });
}

inline void zero(float* to, int64_t n) {
  for_lanes(n, [=](auto at) { at.store(to, Vec{}); });
}

// Sizes are compared as bits, so that a NaN wins.
INLINE IVec larger_size(IVec sizes, Vec x) {
  const IVec size = (IVec)abs(x);
  return size > sizes ? size : sizes;
}

INLINE float largest_size(const float* x, int64_t n) {
  IVec sizes{};
  for_lanes(n, [&](auto at) { sizes = larger_size(sizes, at.load(x)); });
  return ((Vec)splat_int(max_lanes(sizes)))[0];
}

INLINE IVec round_to_int(Vec x) {
#if defined(__AVX512F__)
  return (IVec)_mm512_cvtps_epi32(x);
#elif defined(__AVX2__)
  return (IVec)_mm256_cvtps_epi32(x);
#else
  return (IVec)(x + 12582912.0f) - 0x4b400000;
#endif
}

// Both rounded to 16-bit integers, in the bits of one vector.
INLINE Vec paired(Vec low, Vec high) {
  return (Vec)(((UVec)round_to_int(low) & 0xffff) | ((UVec)round_to_int(high) << 16));
}

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

}  // namespace fastppo
