// Rounds activations to integers: 32 of each row at a time, with one scale for the 32.
#pragma once

#include "dot_int.h"

namespace fastppo {

// One group of a tile's rows, laid out in the order that the product reads it.
template <class Format>
struct Group {
  static constexpr int kPlanes = Format::kEncoding == Encoding::kFlips ? 2 : 1;

  typename Format::Value values[kIntRows][kPlanes * kGroup];
  float scale[kIntRows];
  int32_t start[kIntRows];
};

constexpr int kGroupVectors = kGroup / kLanes;

// Stores one row of a group. Returns lanes that add up to where the row's sums start.
template <class Format>
INLINE IVec encode(const IVec (&v)[kGroupVectors], typename Format::Value* to) {
  constexpr bool kBytes = sizeof *to == 1;
#if defined(__AVX512F__)
  UNROLL for (int i = 0; i < kGroupVectors; ++i) {
    if constexpr (kBytes) store(to + i * kLanes, _mm512_cvtepi32_epi8((__m512i)v[i]));
    if constexpr (!kBytes) store(to + i * kLanes, _mm512_cvtepi32_epi16((__m512i)v[i]));
  }
#elif defined(__AVX2__)
  // Packing works within each half of a vector, so a permutation restores the order.
  const __m256i first = _mm256_packs_epi32((__m256i)v[0], (__m256i)v[1]);
  const __m256i second = _mm256_packs_epi32((__m256i)v[2], (__m256i)v[3]);
  if constexpr (kBytes) {
    const __m256i bytes =
        (__m256i)permute((IVec)_mm256_packs_epi16(first, second), IVec{0, 4, 1, 5, 2, 6, 3, 7});
    if constexpr (Format::kEncoding == Encoding::kFlips) {
      const __m256i sizes = _mm256_abs_epi8(bytes), negative = _mm256_cmpgt_epi8(__m256i{}, bytes);
      store(to, sizes);
      store(to + kGroup, (UVec)negative ^ 0x80808080u);
      return (IVec)_mm256_sad_epu8(sizes & negative, __m256i{});
    }
    store(to, bytes);
  } else {
    store(to, _mm256_permute4x64_epi64(first, 0xd8));
    store(to + 2 * kLanes, _mm256_permute4x64_epi64(second, 0xd8));
  }
#else
  typedef int16_t Shorts __attribute__((vector_size(kLanes * 2)));
  typedef int8_t Bytes __attribute__((vector_size(kLanes)));
  UNROLL for (int i = 0; i < kGroupVectors; ++i) {
    const Shorts shorts = __builtin_convertvector(v[i], Shorts);
    if constexpr (kBytes) store(to + i * kLanes, __builtin_convertvector(shorts, Bytes));
    if constexpr (!kBytes) store(to + i * kLanes, shorts);
  }
#endif
  IVec total = v[0];
  UNROLL for (int i = 1; i < kGroupVectors; ++i)
    total += v[i];
  return total * -128;
}

// Quantises 32 floats from `column` of each row, each times its `factors` entry if there are any.
template <class Format>
INLINE void quantise_group(const float* const* rows, int64_t column, const float* factors,
                           Group<Format>& group) {
  Vec values[kIntRows][kGroupVectors];
  IVec sizes[kIntRows], starts[kIntRows];
  // Sizes are compared as bits, so that a NaN wins and reaches the output.
  auto larger = [](IVec a, IVec b) { return a > b ? a : b; };
  UNROLL for (int i = 0; i < kIntRows; ++i) {
    __builtin_prefetch(rows[i] + column + 4 * kGroup);
    __builtin_prefetch(rows[i] + column + 4 * kGroup + 16);
    UNROLL for (int v = 0; v < kGroupVectors; ++v) {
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
    IVec rounded[kGroupVectors];
    UNROLL for (int v = 0; v < kGroupVectors; ++v)
      rounded[v] = round_to_int(values[i][v] * inverse);
    starts[i] = encode<Format>(rounded, group.values[i]);
  }
  if constexpr (Format::kEncoding != Encoding::kPlain) {
    const IVec totals = reduce_each(starts, [](IVec a, IVec b) { return a + b; });
    std::memcpy(group.start, &totals, sizeof group.start);
  }
}

}  // namespace fastppo
