// A decode step's attention over the KV cache, for cards on which Triton has no tensor cores too.
// Bound by the read of the pages. The layouts are those of fastppo_kernels/paged_attention.py.
//
// A warp takes 16 neighbouring queries of one key head, and every few pages of their context. It
// reads a page once for all of them that lie on it, straight into mma's registers. Each warp leaves
// a softmax of its own, which a later launch joins. Warps share nothing.
#include "view.cuh"

namespace fastppo::gpu {
namespace {

constexpr int kQueries = 16, kPagePositions = 32, kKeysAtOnce = 16, kWarps = 4;
constexpr float kLowest = -3.4028234663852886e38f, kLog2E = 1.4426950408889634f;

struct Args {
  const char *q, *keys, *values;
  const int64_t *tables, *slots, *positions;
  float *parts, *log_sums;
  int64_t table_width;
  int tokens, kv_heads, group, dim, window, splits;
  float scale, softcap;
};

struct Larger {
  DEVICE int operator()(int a, int b) const { return max(a, b); }
};

// Over the four lanes that hold a row of one of mma's tiles.
template <class Op>
DEVICE float row_reduce(float value, Op op) {
  value = op(value, __shfl_xor_sync(kAllLanes, value, 1));
  return op(value, __shfl_xor_sync(kAllLanes, value, 2));
}

// Eight columns of a head, or zeros.
DEVICE uint4 columns_of(const char* heads, int64_t head, int column, int dim, bool exists) {
  return exists && column < dim ? load<uint4>(heads + 2 * (head * dim + column)) : uint4{};
}

// A lane has two: rows lane / 4 and lane / 4 + 8 of the tiles.
struct Query {
  int token, head;
  int position = -1, oldest = 0;  // padding sees nothing
  const int64_t* table = nullptr;
  float peak = kLowest, weight = 0;  // `weight` is this lane's part

  DEVICE Query(const Args& a, int row, int kv_head)
      : token(row / a.group), head(kv_head * a.group + row % a.group) {
    if (token >= a.tokens || a.slots[token] < 0) return;
    table = a.tables + a.slots[token] * a.table_width;
    position = a.positions[token];
    if (a.window) oldest = position - a.window + 1;
  }

  DEVICE int page(int index) const {
    const int start = index * kPagePositions;
    return start <= position && start + kPagePositions > oldest ? table[index] : -1;
  }
};

template <class T>
struct Walk {
  const Args& a;
  Query queries[2];
  // A sum takes its terms in any order, so a lane holds eight neighbouring columns of q and of k.
  uint4 q[2][kMostHeadDim / 32];
  // Column n of tile 8 * h + j is the head's column 64 * h + 8 * n + j.
  float total[kMostHeadDim / 8][4] = {};

  DEVICE Walk(const Args& a, int first, int kv_head)
      : a(a), queries{{a, first + lane() / 4, kv_head}, {a, first + lane() / 4 + 8, kv_head}} {
    UNROLL for (int r = 0; r < 2; ++r) {
      const int64_t head = int64_t(queries[r].token) * a.kv_heads * a.group + queries[r].head;
      UNROLL for (int c = 0; c < kMostHeadDim / 32; ++c)
        q[r][c] = columns_of(a.q, head, 32 * c + lane() % 4 * 8, a.dim, queries[r].position >= 0);
    }
  }

  // The keys at the positions from `start` on, which are stored from `stored` on. Query r sees them
  // up to `last[r]`. Past `reach` they may never have been written.
  DEVICE void absorb(int64_t stored, int start, const int (&last)[2], int reach) {
    const int group = lane() / 4, member = lane() % 4;
    uint4 k[2][kMostHeadDim / 32], v[kMostHeadDim / 64][4];
    UNROLL for (int i = 0; i < kMostHeadDim / 16; ++i) {
      const int key = i % 2 * 8 + group, column = i / 2 * 32 + 8 * member;
      k[i % 2][i / 2] = columns_of(a.keys, stored + key, column, a.dim, start + key <= reach);
    }
    UNROLL for (int i = 0; i < kMostHeadDim / 16; ++i) {
      const int key = i / 2 % 2 * 8 + 2 * member + i % 2, column = i / 4 * 64 + 8 * group;
      v[i / 4][i % 4] = columns_of(a.values, stored + key, column, a.dim, start + key <= reach);
    }

    float scores[2][4] = {};
    UNROLL for (int i = 0; i < kMostHeadDim / 16; ++i) {
      const uint4 upper = q[0][i / 2], lower = q[1][i / 2], keys = k[i % 2][i / 2];
      T::mma(scores[i % 2], {upper.x, lower.x, upper.y, lower.y}, {keys.x, keys.y});
      T::mma(scores[i % 2], {upper.z, lower.z, upper.w, lower.w}, {keys.z, keys.w});
    }

    uint32_t shares[4];
    UNROLL for (int r = 0; r < 2; ++r) {
      Query& query = queries[r];
      float own[4], higher = query.peak;
      UNROLL for (int i = 0; i < 4; ++i) {
        const int at = start + i / 2 * 8 + 2 * member + i % 2;
        float score = scores[i / 2][2 * r + i % 2] * a.scale;
        if (a.softcap != 0) score = a.softcap * tanhf(__fdividef(score, a.softcap));
        own[i] = at <= last[r] && at >= query.oldest ? score : -INFINITY;
        higher = fmaxf(higher, own[i]);
      }
      higher = row_reduce(higher, Max{});
      const float decay = fast_exp2((query.peak - higher) * kLog2E);
      UNROLL for (int i = 0; i < 4; ++i)
        own[i] = fast_exp2((own[i] - higher) * kLog2E);
      query.peak = higher;
      query.weight = query.weight * decay + (own[0] + own[1] + own[2] + own[3]);
      shares[r] = T::pack(own[0], own[1]), shares[r + 2] = T::pack(own[2], own[3]);
      UNROLL for (int i = 0; i < kMostHeadDim / 4; ++i)
        total[i / 2][2 * r + i % 2] *= decay;
    }

    UNROLL for (int tile = 0; tile < kMostHeadDim / 8; ++tile) {
      uint32_t words[4];
      UNROLL for (int i = 0; i < 4; ++i) {
        const uint4 vector = v[tile / 8][i];
        const uint32_t all[] = {vector.x, vector.y, vector.z, vector.w};
        words[i] = all[tile % 8 / 2];
      }
      const uint32_t halves = tile % 2 ? 0x7632 : 0x5410;
      T::mma(total[tile], shares,
             {__byte_perm(words[0], words[1], halves), __byte_perm(words[2], words[3], halves)});
    }
  }

  DEVICE void write(int split) const {
    const int64_t heads = a.kv_heads * a.group;
    UNROLL for (int r = 0; r < 2; ++r) {
      const Query& query = queries[r];
      const float weight = row_reduce(query.weight, Sum{});
      if (query.token >= a.tokens) continue;
      if (lane() % 4 == 0) {
        a.log_sums[(split * heads + query.head) * a.tokens + query.token] =
            weight == 0 ? kLowest : query.peak + logf(weight);
      }
      const float inverse = weight == 0 ? 0 : __fdividef(1, weight);
      float* out =
          a.parts + ((int64_t(split) * a.tokens + query.token) * heads + query.head) * a.dim;
      UNROLL for (int i = 0; i < kMostHeadDim / 16; ++i) {
        const int odd = i / 2 % 2, tile = i / 4 * 8 + i % 2 * 4;
        const int column = i / 4 * 64 + 8 * (lane() % 4 * 2 + odd) + i % 2 * 4;
        float x[4];
        UNROLL for (int j = 0; j < 4; ++j)
          x[j] = total[tile + j][2 * r + odd] * inverse;
        if (column < a.dim) store(out + column, pack<float>(x));
      }
    }
  }
};

template <class T>
__global__ void __launch_bounds__(kWarps* kWarp, 2)
    attend_to_pages_kernel(const __grid_constant__ Args a) {
  const int program = blockIdx.x * kWarps + warp();
  const int split = program % a.splits, kv_head = program / a.splits % a.kv_heads;
  Walk<T> walk(a, program / a.splits / a.kv_heads * kQueries, kv_head);
  const Query(&queries)[2] = walk.queries;
  const int furthest = warp_reduce(max(queries[0].position, queries[1].position), Larger{});
  ROLLED for (int index = split; index * kPagePositions <= furthest; index += a.splits) {
    int pages[] = {queries[0].page(index), queries[1].page(index)};
    ROLLED for (int page; (page = warp_reduce(max(pages[0], pages[1]), Larger{})) >= 0;) {
      int last[2];
      UNROLL for (int r = 0; r < 2; ++r) {
        last[r] = pages[r] == page ? queries[r].position : -1;
        if (pages[r] == page) pages[r] = -1;
      }
      const int reach = warp_reduce(max(last[0], last[1]), Larger{});
      const int64_t stored = (int64_t(page) * a.kv_heads + kv_head) * kPagePositions;
      const int start = index * kPagePositions, count = min(reach + 1 - start, kPagePositions);
      ROLLED for (int first = 0; first < count; first += kKeysAtOnce)
        walk.absorb(stored + first, start + first, last, reach);
    }
  }
  walk.write(split);
}

}  // namespace

void attend_to_pages(Stream stream, const Tensor& q, const Tensor& keys, const Tensor& values,
                     const Tensor& tables, Indices slots, Indices positions,
                     const AttentionShape& shape, Out parts, const Tensor& log_sums) {
  const int tokens = q.size[0], splits = log_sums.size[0];
  if (q.item_size != 2 || shape.head_dim % 8 || shape.head_dim > kMostHeadDim || splits % kWarps ||
      keys.size[2] != kPagePositions) {
    throw std::invalid_argument("the paged kernel does not take these heads, pages or splits");
  }
  const Args args{q.data,
                  keys.data,
                  values.data,
                  reinterpret_cast<const int64_t*>(tables.data),
                  slots,
                  positions,
                  parts,
                  reinterpret_cast<float*>(log_sums.data),
                  tables.stride[0],
                  tokens,
                  int(shape.kv_heads),
                  int(shape.group),
                  int(shape.head_dim),
                  int(shape.window),
                  splits,
                  shape.scale,
                  shape.softcap};
  const int64_t warps = ceil_div(tokens * shape.group, kQueries) * shape.kv_heads * splits;
  const auto kernel = q.dtype == DType::kFloat16 ? attend_to_pages_kernel<Float16>
                                                 : attend_to_pages_kernel<BFloat16>;
  launch(kernel, warps / kWarps, kWarps * kWarp, stream, args);
}

}  // namespace fastppo::gpu
