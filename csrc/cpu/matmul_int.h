// The integer product: activations quantised per token in groups of 32, against weight tiles.
//
// A weight panel is [depth / k][32 outputs][k], where k values fill a 32-bit lane: four int8
// (stored unsigned, plus 128, as VNNI wants) or two int16. One instruction then multiplies a
// broadcast lane of activations with a vector of outputs. A group's sum is exact; groups are added
// in float32, in order.
#pragma once

#include "vec_half.h"

namespace fastppo {

constexpr int kPanel = 32;  // outputs in a panel
constexpr int kGroup = 32;  // activations that share a scale
constexpr int kIntRows = kLanes == 16 ? 6 : 4;

typedef int16_t ShortVec __attribute__((vector_size(kLanes * 4)));

// sums + the pairwise products of int16 lanes.
INLINE IVec dot_int16(IVec sums, IVec a, IVec b) {
#if defined(__AVX512VNNI__)
  // As assembly, because GCC copies the accumulator around the intrinsic.
  asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
#elif defined(__AVX512F__)
  sums += (IVec)_mm512_madd_epi16((__m512i)a, (__m512i)b);
  asm("" : "+v"(sums));  // keeps the compiler from regrouping the sums and spilling them
  return sums;
#elif defined(__AVX2__)
  sums += (IVec)_mm256_madd_epi16((__m256i)a, (__m256i)b);
  asm("" : "+x"(sums));
  return sums;
#elif defined(__SSE2__)
  sums += (IVec)_mm_madd_epi16((__m128i)a, (__m128i)b);
  asm("" : "+x"(sums));
  return sums;
#else
  auto low = [](IVec v) { return (IVec)((UVec)v << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
#endif
}

struct Int16 {
  using Value = int16_t;
  // The largest value for which a group's 32 products fit in 32 bits.
  static constexpr float kMax = 8191;
  static constexpr int kOffset = 0;

  IVec weights;
  explicit Int16(IVec stored) : weights(stored) {}
  INLINE IVec dot(IVec sums, IVec x) const { return dot_int16(sums, weights, x); }
};

struct Int8 {
  using Value = int8_t;
  static constexpr float kMax = 127;

#if defined(__AVX512VNNI__)
  static constexpr int kOffset = 128;
  IVec weights;
  explicit Int8(IVec stored) : weights(stored) {}
  INLINE IVec dot(IVec sums, IVec x) const {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
#elif defined(__AVX512F__)
  // maddubs saturates on unsigned weights, so it gets |w|, and x takes w's sign.
  static constexpr int kOffset = 0;
  __m512i sizes;
  __mmask64 negative;
  explicit Int8(IVec stored) {
    const __m512i weights = (__m512i)((UVec)stored ^ 0x80808080u);
    sizes = _mm512_abs_epi8(weights);
    negative = _mm512_movepi8_mask(weights);
  }
  INLINE IVec dot(IVec sums, IVec x) const {
    const __m512i signed_x = _mm512_mask_sub_epi8((__m512i)x, negative, __m512i{}, (__m512i)x);
    return dot_int16(sums, (IVec)_mm512_maddubs_epi16(sizes, signed_x), splat_int(0x00010001));
  }
#elif defined(__AVX2__)
  // The same, with an instruction for the sign that AVX-512 lacks.
  static constexpr int kOffset = 0;
  __m256i weights, sizes;
  explicit Int8(IVec stored)
      : weights((__m256i)((UVec)stored ^ 0x80808080u)), sizes(_mm256_abs_epi8(weights)) {}
  INLINE IVec dot(IVec sums, IVec x) const {
    const __m256i pairs = _mm256_maddubs_epi16(sizes, _mm256_sign_epi8((__m256i)x, weights));
    return dot_int16(sums, (IVec)pairs, splat_int(0x00010001));
  }
#else
  static constexpr int kOffset = 128;
  IVec even, odd;
  explicit Int8(IVec stored) : even(stored & 0x00ff00ff), odd((stored >> 8) & 0x00ff00ff) {}
  INLINE IVec dot(IVec sums, IVec x) const {
    sums = dot_int16(sums, even, (IVec)((ShortVec)((UVec)x << 8) >> 8));
    return dot_int16(sums, odd, (IVec)((ShortVec)x >> 8));
  }
#endif
};

// One group of a tile's rows, laid out in the order that the product reads it.
template <class Format>
struct Group {
  typename Format::Value values[kIntRows][kGroup];
  float scale[kIntRows];
  int32_t start[kIntRows];  // where a sum starts, so that the weights' offset cancels
};

INLINE IVec round_to_int(Vec x) {
#if defined(__AVX512F__)
  return (IVec)_mm512_cvtps_epi32(x);
#else
  return (IVec)(x + 12582912.0f) - 0x4b400000;
#endif
}

template <class Value>
INLINE void store_narrow(Value* to, IVec v) {
#if defined(__AVX512F__)
  if constexpr (sizeof(Value) == 1) return store(to, _mm512_cvtepi32_epi8((__m512i)v));
  if constexpr (sizeof(Value) == 2) return store(to, _mm512_cvtepi32_epi16((__m512i)v));
#elif defined(__AVX2__)
  const __m128i shorts =
      _mm_packs_epi32(_mm256_castsi256_si128((__m256i)v), _mm256_extracti128_si256((__m256i)v, 1));
  if constexpr (sizeof(Value) == 1)
    return _mm_storel_epi64((__m128i*)to, _mm_packs_epi16(shorts, shorts));
  if constexpr (sizeof(Value) == 2) return store(to, shorts);
#else
  UNROLL for (int lane = 0; lane < kLanes; ++lane)
    to[lane] = v[lane];
#endif
}

// Quantises 32 floats from `column` of each row, each times its `factors` entry if there are any.
template <class Format>
INLINE void quantise_group(const float* const* rows, int64_t column, const float* factors,
                           Group<Format>& group) {
  constexpr int kVectors = kGroup / kLanes;
  Vec values[kIntRows][kVectors];
  IVec sizes[kIntRows], totals[kIntRows];
  // Sizes are compared as bits, so that a NaN wins and reaches the output.
  auto larger = [](IVec a, IVec b) { return a > b ? a : b; };
  UNROLL for (int i = 0; i < kIntRows; ++i) {
    __builtin_prefetch(rows[i] + column + 4 * kGroup);
    __builtin_prefetch(rows[i] + column + 4 * kGroup + 16);
    UNROLL for (int v = 0; v < kVectors; ++v) {
      values[i][v] = load(rows[i] + column + v * kLanes);
      if (factors) values[i][v] *= load(factors + column + v * kLanes);
      const IVec size = (IVec)abs(values[i][v]);
      sizes[i] = v ? larger(size, sizes[i]) : size;
    }
  }
  const Vec peaks = (Vec)reduce_each(sizes, larger), scales = peaks * (1 / Format::kMax);
  const Vec inverses = peaks > 1e-30f ? Format::kMax / peaks : Vec{};
  std::memcpy(group.scale, &scales, sizeof group.scale);
  UNROLL for (int i = 0; i < kIntRows; ++i) {
    const Vec inverse = permute(inverses, splat_int(i));
    UNROLL for (int v = 0; v < kVectors; ++v) {
      const IVec rounded = round_to_int(values[i][v] * inverse);
      store_narrow(group.values[i] + v * kLanes, rounded);
      totals[i] = v ? totals[i] + rounded : rounded;
    }
  }
  const IVec starts = reduce_each(totals, [](IVec a, IVec b) { return a + b; }) * -Format::kOffset;
  std::memcpy(group.start, &starts, sizeof group.start);
}

// Lines to fetch while a tile computes, so that the next panel's load overlaps this one's work.
struct Prefetch {
  const char* next;
  int64_t step;
};

// out[kRows, kPanel] (+)= the product over `count` groups.
template <class Format, int kRows>
void int_tile(const Group<Format>* groups, const char* panel, int64_t count, bool add, float* out,
              Prefetch& prefetch) {
  constexpr int kPerLane = 4 / sizeof(typename Format::Value), kSteps = kGroup / kPerLane;
  const char* next = prefetch.next;
  const int64_t next_step = prefetch.step;
  for (int column = 0; column < kPanel; column += 2 * kLanes) {
    Vec totals[kRows][2];
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int v = 0; v < 2; ++v) {
        totals[i][v] = add ? load(out + i * kPanel + column + v * kLanes) : Vec{};
      }
    }
    const char* weights = panel + 4 * column;
    for (const Group<Format>* group = groups; group < groups + count; ++group) {
      IVec sums[kRows][2];
      UNROLL for (int i = 0; i < kRows; ++i) {
        sums[i][0] = sums[i][1] = Format::kOffset ? splat_int(group->start[i]) : IVec{};
      }
      UNROLL for (int step = 0; step < kSteps; ++step, weights += 4 * kPanel, next += next_step) {
        __builtin_prefetch(next, 0, 2);
        const Format left(load<IVec>(weights)), right(load<IVec>(weights + 4 * kLanes));
        UNROLL for (int i = 0; i < kRows; ++i) {
          const IVec x = splat_int(load<int32_t>(group->values[i] + step * kPerLane));
          sums[i][0] = left.dot(sums[i][0], x);
          sums[i][1] = right.dot(sums[i][1], x);
        }
      }
      UNROLL for (int i = 0; i < kRows; ++i) {
        UNROLL for (int v = 0; v < 2; ++v) {
          const Vec sum = __builtin_convertvector(sums[i][v], Vec);
          totals[i][v] = fma(sum, splat(group->scale[i]), totals[i][v]);
        }
      }
    }
    UNROLL for (int i = 0; i < kRows; ++i) {
      UNROLL for (int v = 0; v < 2; ++v)
        store(out + i * kPanel + column + v * kLanes, totals[i][v]);
    }
  }
  prefetch.next = next;
}

}  // namespace fastppo
