// One pass of some rows through a `Layer`: its matrices, their gradients and the rows' records.
#pragma once

#include <deque>
#include <functional>
#include <numeric>

#include "layer.h"
#include "parallel.h"

namespace fastppo {

// The experts that the rows have chosen.
struct Choice {
  std::vector<int64_t> chosen, order, bounds;
  std::vector<float> shares;

  // A counting sort.
  void group(int64_t experts) {
    bounds.assign(experts + 1, 0);
    order.resize(chosen.size());
    for (int64_t expert : chosen) ++bounds[expert];
    std::partial_sum(bounds.begin(), bounds.end(), bounds.begin());
    for (int64_t pair = chosen.size(); pair--;) order[--bounds[chosen[pair]]] = pair;
  }

  Groups groups() const {
    return {order.data(), bounds.data(), int64_t(order.size()), int64_t(bounds.size()) - 1};
  }
};

// A thread has one at a time. Each uses the last one's memory again, which keeps that in the
// caches.
struct Frame {
  Frame(int64_t rows, std::vector<Run> runs) : rows(rows), runs(std::move(runs)) {}

  int64_t rows;
  std::vector<Run> runs;
  std::vector<char*> records;  // empty, or one for each row; null where a row has none
  // Attention is over pages or over a forest, which only the caller knows.
  std::function<void(const Tensor& qkv, Out)> attend;
  std::function<void(In upstream, Out grad_qkv)> attend_backward;
  const std::vector<Out>* factor_grads = nullptr;
  Choice choice;

  std::vector<Tensor> values;
  std::vector<const float*> grads;
  std::vector<std::vector<Outer>> waiting;  // for each matrix to be made again

  float* take(int64_t floats) {
    thread_local std::deque<Scratch> memory;
    if (taken_ == memory.size()) memory.emplace_back();
    return memory[taken_++].get(floats);
  }

  // Room for the matrix of that number, unless the caller has given it a place.
  Out make(int matrix, int64_t count, int64_t columns) {
    if (!values[matrix]) values[matrix] = float_matrix(take(count * columns), count, columns);
    return {values[matrix].floats(0)};
  }

  In optional(std::optional<int> matrix) const {
    return {matrix ? values[*matrix].floats(0) : nullptr};
  }

  // Calls `body(row, room for a row of that many floats)` in parallel.
  template <class Body>
  void for_rows(int64_t columns, Body body) const {
    parallel_runs(rows, 2 * columns, [&](int64_t begin, int64_t end) {
      thread_local Scratch scratch;
      float* room = scratch.get(columns);
      for (int64_t i = begin; i < end; ++i) body(i, room);
      finish_records();
    });
  }

  void keep(const Field& field, const Tensor& x) const {
    if (records.empty()) return;
    for_rows(field.columns, [&](int64_t i, float*) { field.write(x.floats(i), records[i]); });
  }

  const float* read(const Field& field, int64_t i, float* room) const {
    if (i + 1 < rows) field.prefetch(records[i + 1]);
    return field.read(records[i], room);
  }

  Tensor restored(const Field& field) {
    const Tensor x = float_matrix(take(rows * field.columns), rows, field.columns);
    for_rows(field.columns, [&](int64_t i, float*) {
      float* to = x.floats(i);
      if (const float* from = read(field, i, to); from != to) copy_row(from, field.columns, to);
    });
    return x;
  }

  // The sum a + scale * b, of which `a` may be null.
  const float* sum(const float* a, const float* b, float scale, int64_t columns, float* to) const {
    for_rows(columns, [=](int64_t i, float*) {
      for_lanes(columns, [=](auto at) {
        at.i += i * columns;
        at.store(to, (a ? at.load(a) : Vec{}) + scale * at.load(b));
      });
    });
    return to;
  }

  void add_grad(int matrix, const float* grad, float scale, int64_t columns) {
    const float* before = grads[matrix];
    const bool as_it_is = !before && scale == 1;
    grads[matrix] = as_it_is ? grad : sum(before, grad, scale, columns, take(rows * columns));
  }

 private:
  size_t taken_ = 0;
};

}  // namespace fastppo
