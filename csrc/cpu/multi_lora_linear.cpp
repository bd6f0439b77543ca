// y = x @ W^T + bias + LoRA + residual, for x [rows, in]; `transposed` gives backward's x @ W.
//
// First, by tiles of rows: quantise x and shrink it through the adapters. Then, by strips of
// outputs: the base product, with the scales, bias, residual and LoRA expansion applied to each
// tile while it is in L1. Few rows are bound by the weights' bandwidth, many by the dot products.
#include "products.h"

#if defined(__AVX2__) && !defined(__AVX512F__) && !defined(__AVXVNNI__)
#define FASTPPO_SIGN_TABLES
#include "table_product.h"
#endif

namespace fastppo {
namespace {

constexpr int64_t kTilesPerTask = 6;      // a decode step's rows, so one thread reads each weight
constexpr int64_t kTilesAtOnce = 96;      // rows that share one read, or transposition, of a panel
constexpr int64_t kStripBytes = 200'000;  // weights that each tile crosses; they stay in L2
constexpr int64_t kTransposedStrip = 3;
// Inputs in one pass. A float product's sums break here, so this must not depend on the rows.
constexpr int64_t kDepth = 768;

// y[first : last, the panels from `panel`]
template <class Product>
void multiply(const Problem& p, const Product& product, int64_t panel, int64_t panels,
              int64_t first, int64_t last) {
  constexpr int64_t kRows = Product::kRows, kTile = kRows * kPanel;
  const bool whole = p.depth <= kDepth;
  thread_local Scratch scratch;
  float* sums = scratch.get(whole ? kTile : ceil_div(last - first, kRows) * panels * kTile);
  const int64_t left = panel * kPanel, right = std::min(p.columns, left + panels * kPanel);
  // Rows whose outputs stay in L1 until their expansion, which costs less in larger pieces.
  const int64_t batch = panels == 1 ? kTilesPerTask * kRows : kRows;
  for (int64_t start = 0; start < p.depth; start += kDepth) {
    const int64_t depth = std::min(kDepth, p.depth - start);
    const bool done = start + depth == p.depth;
    if (done) prefetch_expansion(p, {first, last, left, right});
    auto add_tile = product.with_strip({panel, panels, start, depth}, last - first);
    float* tile = sums;
    for (int64_t row = first, expanded = first; row < last; row += kRows) {
      const int64_t rows = std::min(kRows, last - row);
      for (int64_t i = 0; i < panels; ++i, tile += whole ? 0 : kTile) {
        if (done) prefetch_outputs(p, row, rows, (panel + i) * kPanel);
        add_tile(i, row, rows, tile);
        if (done) finish(p, row, rows, (panel + i) * kPanel, tile);
      }
      if (done && (row + rows - expanded == batch || row + rows == last)) {
        expand(p, {expanded, row + rows, left, right});
        expanded = row + rows;
      }
    }
  }
}

template <class Product>
void run(const Problem& p) {
  constexpr int64_t kRows = Product::kRows;
  const Product product(p);
  read_inputs(p, product);
  if (!p.y) return;

  // A wide strip writes y in long runs, which the hardware fetches ahead. Backward transposes a
  // strip for each run of tasks, so its tasks are narrower and much taller.
  const int64_t task_rows = kRows * (p.transposed ? kTilesAtOnce / 2 : kTilesPerTask);
  const int64_t run_rows = kRows * kTilesAtOnce * (p.transposed ? 2 : 1);
  const int64_t panels = ceil_div(p.columns, kPanel), tasks = ceil_div(p.rows, task_rows);
  const int64_t panel_bytes = std::min(kDepth, p.depth) * Product::kStepBytes;
  const int64_t fitting =
      std::min(p.transposed ? kTransposedStrip : kMaxStrip, kStripBytes / panel_bytes);
  const int64_t widest = p.rows <= kTilesPerTask * kRows ? 1 : fitting;
  const int64_t width = ceil_div(panels, ceil_div(panels, widest)),
                strips = ceil_div(panels, width);
  const int64_t cost = std::min(p.rows, task_rows) * p.depth * width;
  parallel_runs(strips * tasks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t count; begin < end; begin += count) {
      const int64_t panel = begin / tasks * width, task = begin % tasks;
      count = std::min({end - begin, tasks - task, run_rows / task_rows});
      multiply(p, product, panel, std::min(width, panels - panel), task * task_rows,
               std::min(p.rows, (task + count) * task_rows));
    }
  });
}

}  // namespace

void linear(const Tensor& x, const Weight& weight, bool transposed, bool integer, In bias,
            In residual, std::vector<Lora> loras, Out y) {
  if (x.size[0] == 0) return;
  auto size = [](const Lora& lora) { return (lora.row_end - lora.row_begin) * lora.rank; };
  int64_t unkept = 0;
  for (const Lora& lora : loras) unkept += lora.low ? 0 : size(lora);
  thread_local Scratch scratch;
  float* spare = scratch.get(unkept);
  for (Lora& lora : loras) {
    if (!lora.low) lora.low = spare, spare += size(lora);
  }
  const int64_t columns = transposed ? weight.in : weight.out;
  const Problem problem{x.floats(0), x.stride[0], x.size[0], x.size[1], columns, weight,
                        transposed,  bias,        residual,  loras,     y};
  if (!integer) return run<FloatProduct>(problem);
  if (weight.data.item_size == 2) return run<IntProduct<Int16>>(problem);
#if defined(FASTPPO_SIGN_TABLES)
  if (y && problem.rows >= TableProduct::kFewestRows) {
    return TableProduct(problem).run();
  }
#endif
  run<IntProduct<Int8>>(problem);
}

}  // namespace fastppo
