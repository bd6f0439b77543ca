// Small float32 products on one thread, for LoRA, attention and float weights.
// Each output is one chain of multiply-adds in order of k, so its bits do not depend on the tiling.
#pragma once

#include <algorithm>
#include <type_traits>

#include "vec.h"

namespace fastppo {

constexpr int kFloatRows = 6;  // with two vectors of columns, fills AVX2's sixteen registers
constexpr int kFloatVectors = kLanes == 16 ? 4 : 2;

// Calls `body` with `rows`, at most kMax, as a compile-time constant.
template <int kMax, class Body>
INLINE void with_rows(int64_t rows, Body body) {
  if (rows >= kMax) {
    body(std::integral_constant<int, kMax>{});
  } else if constexpr (kMax > 1) {
    with_rows<kMax - 1>(rows, body);
  }
}

// The left factor: element (i, k) is data[i * row_stride + k * depth_stride].
struct Left {
  const float* data;
  int64_t row_stride, depth_stride = 1;
};

template <class T>
struct Strided {
  T* data;
  int64_t stride;

  INLINE Strided copy() const { return {data, stride}; }

  // As a right factor: vector `v` from `at` on, of the present row.
  template <class At>
  INLINE Vec vector(At at, int v) const {
    return at.load(data + v * kLanes);
  }
};

// kContinue starts each chain from the output, so a sum made in pieces has the bits of a whole one.
enum Mode { kAssign, kAdd, kContinue };

template <int kRows, int kVectors, class At, class Right = Strided<const float>>
INLINE void matmul_tile(int64_t depth, Left a, Right b, Strided<float> c, At at, Mode mode) {
  Vec sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v)
      sums[i][v] = mode == kContinue ? at.load(c.data + i * c.stride + v * kLanes) : Vec{};
  }
  for (int64_t k = 0; k < depth; ++k, a.data += a.depth_stride, b.data += b.stride) {
    Vec right[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v)
      right[v] = b.vector(at, v);
    UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec left = splat(a.data[i * a.row_stride]);
      UNROLL for (int v = 0; v < kVectors; ++v)
        sums[i][v] = fma(left, right[v], sums[i][v]);
    }
  }
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = c.data + i * c.stride + v * kLanes;
      at.store(to, mode == kAdd ? at.load(to) + sums[i][v] : sums[i][v]);
    }
  }
}

// c[rows, columns] (+)= a[rows, depth] @ b[depth, columns]
template <class Right = Strided<const float>>
void matmul(int64_t rows, int64_t columns, int64_t depth, const Left& left, const Right& right,
            const Strided<float>& out, Mode mode) {
  // Field by field: a struct copied whole stalls on the narrower stores that have just built it.
  Left a{left.data, left.row_stride, left.depth_stride};
  const Right b = right.copy();
  Strided<float> c{out.data, out.stride};
  for (int64_t i = 0; i < rows; i += kFloatRows) {
    with_rows<kFloatRows>(rows - i, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      int64_t j = 0;
      for (; j + kFloatVectors * kLanes <= columns; j += kFloatVectors * kLanes) {
        matmul_tile<kRows, kFloatVectors>(depth, a, b, c, Full{j}, mode);
      }
      for (; j + 2 * kLanes <= columns; j += 2 * kLanes) {
        matmul_tile<kRows, 2>(depth, a, b, c, Full{j}, mode);
      }
      for_lanes(columns - j, [&](auto at) {
        at.i += j;
        matmul_tile<kRows, 1>(depth, a, b, c, at, mode);
      });
    });
    a.data += kFloatRows * a.row_stride;
    c.data += kFloatRows * c.stride;
  }
}

template <int kRows, int kColumns>
void dot_tile(int64_t depth, Strided<const float> a, Strided<const float> b, float scale,
              Strided<float> c) {
  Vec sums[kRows][kColumns];
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int j = 0; j < kColumns; ++j)
      sums[i][j] = Vec{};
  }
  for_lanes(depth, [&](auto at) __attribute__((always_inline)) {
    Vec right[kColumns];
    UNROLL for (int j = 0; j < kColumns; ++j)
      right[j] = at.load(b.data + j * b.stride);
    UNROLL for (int i = 0; i < kRows; ++i) {
      const Vec left = at.load(a.data + i * a.stride);
      UNROLL for (int j = 0; j < kColumns; ++j)
        sums[i][j] = fma(left, right[j], sums[i][j]);
    }
  });
  UNROLL for (int i = 0; i < kRows; ++i) {
    const Vec row = scale * reduce_each(sums[i], [](Vec x, Vec y) { return x + y; });
    std::memcpy(c.data + i * c.stride, &row, kColumns * sizeof(float));
  }
}

// c[rows, columns] = scale * a[rows, depth] @ b[columns, depth]^T, for few columns and a long
// depth.
inline void dot_products(int64_t rows, int64_t columns, int64_t depth, Strided<const float> a,
                         Strided<const float> b, float scale, Strided<float> c) {
  constexpr int kRows = kLanes == 16 ? 6 : kLanes == 8 ? 3 : 2, kColumns = 4;
  for (int64_t i = 0; i < rows; i += kRows) {
    with_rows<kRows>(rows - i, [&](auto count) {
      for (int64_t j = 0; j < columns; j += kColumns) {
        with_rows<kColumns>(columns - j, [&](auto width) {
          dot_tile<decltype(count)::value, decltype(width)::value>(
              depth, {a.data + i * a.stride, a.stride}, {b.data + j * b.stride, b.stride}, scale,
              {c.data + i * c.stride + j, c.stride});
        });
      }
    });
  }
}

}  // namespace fastppo
