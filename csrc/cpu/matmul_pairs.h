// Small products in 16-bit integers on one thread, at twice float32's rate.
//
// The 32 bits of a float's place hold a pair of integers, and a step of the depth multiplies both.
// Callers choose scales that keep each whole sum within 32 bits.
#pragma once

#include "matmul_float.h"

namespace fastppo {

// c[i, j] (+)= row_scales[i] * column_scales[j] * (a @ b)[i, j]. `column_scales` may be null.
void matmul_pairs(int64_t rows, int64_t columns, int64_t depth, const Left& a,
                  const Strided<const float>& b, const float* row_scales,
                  const float* column_scales, const Strided<float>& c, bool add);

}  // namespace fastppo
