#include "matmul_pairs.h"

#include "dot_int.h"

namespace fastppo {
namespace {

// Without VNNI each product takes a register of its own.
constexpr int kPairRows = kLanes == 16 ? 6 : 4;

template <int kRows, int kVectors, class At>
INLINE void tile(int64_t depth, Left a, Strided<const float> b, const float* row_scales,
                 const float* column_scales, Strided<float> c, At at, bool add) {
  IVec sums[kRows][kVectors];
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v)
      sums[i][v] = IVec{};
  }
  for (int64_t k = 0; k < depth; ++k, a.data += a.depth_stride, b.data += b.stride) {
    IVec right[kVectors];
    UNROLL for (int v = 0; v < kVectors; ++v)
      right[v] = (IVec)at.load(b.data + v * kLanes);
    UNROLL for (int i = 0; i < kRows; ++i) {
      const IVec left = splat_lane(a.data + i * a.row_stride);
      UNROLL for (int v = 0; v < kVectors; ++v)
        sums[i][v] = dot_int16(sums[i][v], left, right[v]);
    }
  }
  UNROLL for (int i = 0; i < kRows; ++i) {
    UNROLL for (int v = 0; v < kVectors; ++v) {
      float* to = c.data + i * c.stride + v * kLanes;
      Vec sum = __builtin_convertvector(sums[i][v], Vec);
      if (column_scales) sum *= at.load(column_scales + v * kLanes);
      at.store(to, fma(sum, splat(row_scales[i]), add ? at.load(to) : Vec{}));
    }
  }
}

}  // namespace

void matmul_pairs(int64_t rows, int64_t columns, int64_t depth, const Left& left,
                  const Strided<const float>& right, const float* row_scales,
                  const float* column_scales, const Strided<float>& out, bool add) {
  Left a{left.data, left.row_stride, left.depth_stride};
  const Strided<const float> b{right.data, right.stride};
  Strided<float> c{out.data, out.stride};
  for (int64_t i = 0; i < rows; i += kPairRows) {
    with_rows<kPairRows>(rows - i, [&](auto count) {
      constexpr int kRows = decltype(count)::value;
      int64_t j = 0;
      for (; j + kFloatVectors * kLanes <= columns; j += kFloatVectors * kLanes) {
        tile<kRows, kFloatVectors>(depth, a, b, row_scales + i, column_scales, c, Full{j}, add);
      }
      for_lanes(columns - j, [&](auto at) {
        at.i += j;
        tile<kRows, 1>(depth, a, b, row_scales + i, column_scales, c, at, add);
      });
    });
    a.data += kPairRows * a.row_stride;
    c.data += kPairRows * c.stride;
  }
}

}  // namespace fastppo
