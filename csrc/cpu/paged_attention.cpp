// Attention over the KV cache, for chunks of prompts and for decoding: qkv [tokens, width] ->
// [tokens, heads * head_dim]. Bound by memory where pages are not shared.
//
// New keys and values are written first. A task is then one key head of a few neighbouring tokens,
// and reads each page once for all of them that lie on it.
#include "attention.h"

namespace fastppo {
namespace {

constexpr int64_t kQueries = 48;  // query rows in flight, unless one token has more

struct Run {
  int64_t begin, end;
};

// Splits the tokens wherever `goes_on(first token of the run, next token)` is false.
template <class GoesOn>
std::vector<Run> runs_of(int64_t tokens, GoesOn goes_on) {
  std::vector<Run> runs;
  for (int64_t token = 0; token < tokens; ++token) {
    if (runs.empty() || !goes_on(runs.back().begin, token)) runs.push_back({token, token});
    runs.back().end = token + 1;
  }
  return runs;
}

// A page as a right factor. No page follows another in memory, so while one is read, the same
// places of the one that lies `ahead` bytes on are fetched.
template <class T>
struct Streamed {
  const T* data;
  int64_t stride, ahead;

  INLINE Streamed copy() const { return {data, stride, ahead}; }

  template <class At>
  INLINE Vec vector(At at, int v) const {
    const T* from = data + at.i + v * kLanes;
    if (v * kLanes * sizeof(T) % 64 == 0) {
      __builtin_prefetch(reinterpret_cast<const char*>(from) + ahead, 0, 2);
    }
    if constexpr (sizeof(T) == 4) {
      return at.load(data + v * kLanes);
    } else if constexpr (std::is_same_v<At, Full>) {
      return from_float16(load<HalfVec>(from));
    } else {
      HalfVec some{};
      std::memcpy(&some, from, at.count * sizeof(T));
      return from_float16(some);
    }
  }
};

// One key head's part of a page of keys or values: float32, or float16 with `half_kv`.
class Page {
 public:
  Page(const Tensor& pages, int64_t page, int64_t head)
      : data_(pages.data + (page * pages.stride[0] + head * pages.stride[1]) * pages.item_size),
        size_(pages.stride[1]),
        half_(pages.item_size == 2) {}

  void clear() const { std::memset(data_, 0, size_ * (half_ ? 2 : 4)); }

  void write(const float* x, int64_t n, int64_t start, int64_t step) const {
    if (!half_) {
      for (int64_t i = 0; i < n; ++i) reinterpret_cast<float*>(data_)[start + i * step] = x[i];
      return;
    }
    for_lanes(n, [&](auto at) {
      const HalfVec rounded = to_float16(at.load(x));
      if (step == 1 && at.i + kLanes <= n) return store(data_ + 2 * (start + at.i), rounded);
      for (int64_t i = at.i; i < std::min(n, at.i + kLanes); ++i) {
        reinterpret_cast<uint16_t*>(data_)[start + i * step] = rounded[i - at.i];
      }
    });
  }

  // out (+)= left @ this page, as [depth, columns] from row `first` of rows `stride` long.
  void multiply(int64_t rows, int64_t columns, int64_t first, int64_t depth, int64_t stride,
                const Left& left, const Page& next, const Strided<float>& out, Mode mode) const {
    auto as = [&](auto* data) {
      using T = std::remove_pointer_t<decltype(data)>;
      matmul(rows, columns, depth, left,
             Streamed<T>{data + first * stride, stride, next.data_ - data_}, out, mode);
    };
    half_ ? as(reinterpret_cast<uint16_t*>(data_)) : as(reinterpret_cast<float*>(data_));
  }

 private:
  char* data_;
  int64_t size_;
  bool half_;
};

struct Cache {
  const Tensor &tables, &keys, &values;
  const int64_t *slots, *positions;

  int64_t page(int64_t token, int64_t index) const {
    return reinterpret_cast<const int64_t*>(tables.data)[slots[token] * tables.stride[0] + index];
  }

  // The tokens of `run` lie on one page.
  void append(const Head& head, const float* qkv, Run run) const {
    const int64_t dim = head.shape.head_dim, at = page(run.begin, positions[run.begin] / kPage);
    const Page k(keys, at, head.index), v(values, at, head.index);
    // Columns past the last key are multiplied, never used. Stale denormals there would be slow.
    if (positions[run.begin] % kPage == 0) k.clear();
    float* rotated = Pieces(dim).take(dim);
    for (int64_t token = run.begin; token < run.end; ++token) {
      head.rotate(qkv + head.k_at(token), token, 1, 1, rotated);
      k.write(rotated, dim, positions[token] % kPage, kPage);
      v.write(qkv + head.v_at(token), dim, positions[token] % kPage * dim, 1);
    }
  }

  // A run of tokens that see the same page, with the positions on it that any of them sees.
  struct Visit {
    int64_t page;
    Run tokens, seen;
  };

  // In order of position.
  void find_visits(const Head& head, Run tile, int64_t longest, std::vector<Visit>& visits) const {
    visits.clear();
    for (int64_t start = 0; start < longest; start += kPage) {
      auto page_of = [&](int64_t token) {
        const bool sees =
            start <= positions[token] && head.oldest(positions[token]) < start + kPage;
        return sees ? page(token, start / kPage) : -1;
      };
      for (int64_t token = tile.begin; token < tile.end;) {
        const int64_t first = token, shared = page_of(token);
        Run seen{longest, 0};
        for (; token < tile.end && page_of(token) == shared; ++token) {
          seen.begin = std::min(seen.begin, std::max(start, head.oldest(positions[token])));
          seen.end = std::max(seen.end, std::min(start + kPage, positions[token] + 1));
        }
        if (shared >= 0) visits.push_back({shared, {first, token}, seen});
      }
    }
  }

  void attend(const Head& head, const float* qkv, Run tile, float* out) const {
    const int64_t dim = head.shape.head_dim, group = head.shape.group;
    const int64_t longest = 1 + *std::max_element(positions + tile.begin, positions + tile.end);
    const int64_t stride = score_stride(longest), first = tile.begin * group;
    const int64_t rows = tile.end * group - first;
    Pieces pieces(rows * (stride + 2 * dim));
    float* probs = pieces.take(rows * stride);
    float *queries = pieces.take(rows * dim), *mixed = pieces.take(rows * dim);

    for (int64_t i = 0; i < rows; ++i) {
      head.rotate(qkv + head.q_at(first + i), (first + i) / group, 1, head.shape.scale,
                  queries + i * dim);
    }
    thread_local std::vector<Visit> visits;
    find_visits(head, tile, longest, visits);
    // All the keys' pages are read, and then all the values'.
    const size_t count = visits.size();
    auto page_at = [&](size_t n) {
      n = std::min(n, 2 * count - 1);
      return n < count ? Page(keys, visits[n].page, head.index)
                       : Page(values, visits[n - count].page, head.index);
    };
    for (size_t n = 0; n < count; ++n) {
      const auto [at, tokens, seen] = visits[n];
      const int64_t i = tokens.begin * group - first, start = seen.begin / kPage * kPage;
      page_at(n).multiply((tokens.end - tokens.begin) * group, round_up(seen.end - start, kLanes),
                          0, dim, kPage, {queries + i * dim, dim}, page_at(n + 1),
                          {probs + i * stride + start, stride}, kAssign);
    }
    for (int64_t i = 0; i < rows; ++i) {
      const int64_t end = positions[(first + i) / group] + 1, begin = head.oldest(end - 1);
      float* p = probs + i * stride;
      head.softmax(p + begin, end - begin);
      zero(p + begin / kPage * kPage, begin % kPage);
      zero(p + end, round_up(end, kPage) - end);
    }
    zero(mixed, rows * dim);
    for (size_t n = count; n < 2 * count; ++n) {
      const auto [at, tokens, seen] = visits[n - count];
      const int64_t i = tokens.begin * group - first;
      page_at(n).multiply((tokens.end - tokens.begin) * group, dim, seen.begin % kPage,
                          seen.end - seen.begin, dim, {probs + i * stride + seen.begin, stride},
                          page_at(n + 1), {mixed + i * dim, dim}, kContinue);
    }
    for (int64_t i = 0; i < rows; ++i) copy_row(mixed + i * dim, dim, out + head.out_at(first + i));
  }
};

}  // namespace

void paged_attention(const Tensor& qkv, const Tensor& tables, Indices slots, Indices positions,
                     In cos, In sin, const AttentionShape& shape, const Tensor& keys,
                     const Tensor& values, Out out) {
  const Cache cache{tables, keys, values, slots, positions};
  const int64_t heads = shape.kv_heads;
  auto head = [&](int64_t task) { return Head{shape, task % heads, qkv.columns(), cos, sin}; };

  const std::vector<Run> on_a_page = runs_of(qkv.rows(), [&](int64_t first, int64_t next) {
    return slots[next] == slots[first] && positions[next] / kPage == positions[first] / kPage;
  });
  parallel_for(on_a_page.size() * heads, kPage * shape.head_dim / 4, [&](int64_t task) {
    cache.append(head(task), qkv.floats(0), on_a_page[task / heads]);
  });

  // A few rows make smaller tiles, or there would be too few to share out.
  const int64_t most = qkv.rows() * shape.group > 2 * kQueries ? kQueries : kQueries / 2;
  const std::vector<Run> tiles = runs_of(qkv.rows(), [&](int64_t first, int64_t next) {
    return (next - first + 1) * shape.group <= most && cache.page(next, 0) == cache.page(first, 0);
  });
  parallel_for(tiles.size() * heads, kWorkPerThread, [&](int64_t task) {
    cache.attend(head(task), qkv.floats(0), tiles[task / heads], out);
  });
}

}  // namespace fastppo
