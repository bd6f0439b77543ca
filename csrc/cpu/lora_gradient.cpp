// grad[rank, columns] = low[rows, rank]^T @ x[rows, columns]. A task is a band of columns.
// x was saved by the forward pass and has left the caches, so reading it must overlap the sums.
#include "kernels.h"
#include "matmul_float.h"
#include "parallel.h"

namespace fastppo {
namespace {

constexpr int64_t kRowsAtOnce = 24;
constexpr int64_t kStrip = kFloatVectors * kLanes;
constexpr int64_t kLineFloats = 16;
constexpr int64_t kWidest = 320;  // a band's sums stay in L1

// A strip of x as a right factor. With each row it fetches two lines of the row that will take its
// place: `skipped` floats into the strip, so that the passes over a strip share the work.
struct Ahead {
  const float* data;
  int64_t stride, skipped;

  INLINE Vec vector(Full at, int v) const {
    if (v < 2 && v * kLineFloats < kStrip) {
      __builtin_prefetch(data + kRowsAtOnce * stride + at.i + skipped + v * kLineFloats, 0, 2);
    }
    return at.load(data + v * kLanes);
  }
};

void band_gradient(const Outer& outer, int64_t first, int64_t last) {
  const int64_t rows = outer.rows, columns = outer.columns, rank = outer.rank;
  const int64_t stride = outer.x_stride;
  float* grad = outer.grad;
  for (int64_t row = 0; row == 0 || row < rows; row += kRowsAtOnce) {
    const int64_t depth = std::min(kRowsAtOnce, rows - row);
    const Mode mode = row > 0 ? kAdd : kAssign;
    const float *left = outer.low + row * rank, *right = outer.x + row * stride;
    int64_t column = first;
    for (; column + kStrip <= last; column += kStrip) {
      for (int64_t i = 0; i < rank; i += kFloatRows) {
        const Ahead strip{right, stride, i / kFloatRows * 2 * kLineFloats % kStrip};
        with_rows<kFloatRows>(rank - i, [&](auto count) {
          matmul_tile<decltype(count)::value, kFloatVectors>(
              depth, {left + i, 1, rank}, strip, {grad + i * columns, columns}, Full{column}, mode);
        });
      }
    }
    if (column == last) continue;
    matmul(rank, last - column, depth, {left, 1, rank}, {right + column, stride},
           {grad + column, columns}, mode);
  }
}

}  // namespace

void lora_gradients(const std::vector<Outer>& outers) {
  struct Band {
    const Outer& outer;
    int64_t first, last;
  };
  std::vector<Band> bands;
  int64_t work = 0;
  for (const Outer& outer : outers) {
    if (outer.rank == 0) continue;
    const int64_t width =
        std::min(kWidest, round_up(ceil_div(outer.columns, thread_count()), kLineFloats));
    for (int64_t first = 0; first < outer.columns; first += round_up(width, kStrip)) {
      bands.push_back({outer, first, std::min(outer.columns, first + round_up(width, kStrip))});
    }
    work += outer.rows * outer.columns;
  }
  parallel_for(bands.size(), 1 + work / std::max<size_t>(1, bands.size()),
               [&](int64_t i) { band_gradient(bands[i].outer, bands[i].first, bands[i].last); });
}

void lora_gradient(const Tensor& low, const Tensor& x, Out grad) {
  lora_gradients(
      {{low.floats(0), x.floats(0), x.size[0], low.size[1], x.size[1], x.stride[0], grad}});
}

}  // namespace fastppo
