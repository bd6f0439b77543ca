// Runs a layer's calls: over a forest, forward and backward, or over the pages of a KV cache.
#include "frame.h"

namespace fastppo {
namespace {

char* record_at(const Tensor& records, int64_t index) {
  return records.data + index * records.stride[0];
}

// Each row's record: the kept one, or else the next of `fresh`, or else null.
std::vector<char*> records_of(int64_t rows, const Kept& kept, const Tensor& fresh) {
  const auto& [store, slots] = kept;
  std::vector<char*> records(rows);
  for (int64_t i = 0, next = 0; i < rows; ++i) {
    if (slots && slots[i] >= 0) {
      records[i] = record_at(store, slots[i]);
    } else if (fresh) {
      records[i] = record_at(fresh, next++);
    }
  }
  return records;
}

// Calls `body(a column of qkv, the same in a row of a past)` for each key head's key and value.
template <class Body>
void for_keys_and_values(const AttentionShape& shape, Body body) {
  for (int64_t head = 0; head < shape.kv_heads; ++head) {
    body(shape.k_start + head * shape.kv_stride, 2 * head * shape.head_dim);
    body(shape.v_start + head * shape.kv_stride, (2 * head + 1) * shape.head_dim);
  }
}

}  // namespace

// No layer's last call reads its input, so y may be x.
void Layer::run(Frame& f, const Tensor& x, const Tensor& y) const {
  f.values.resize(next());
  f.values.front() = x;
  f.values.back() = y;
  for (int call = 1; call < next(); ++call) calls_[call].forward(f);
}

void Layer::forward(const Tensor& x, const Tensor& past, const Trees& trees, std::vector<Run> runs,
                    const Kept& kept, const Tensor& fresh, Out y, Out own_past) const {
  const int64_t all = x.rows(), width = x.columns();
  const int64_t* slots = std::get<1>(kept);
  const std::vector<char*> records = records_of(all, kept, fresh);
  std::vector<int64_t> computed;
  for (int64_t i = 0; i < all; ++i) {
    if (!slots || slots[i] < 0) computed.push_back(i);
  }
  auto among_computed = [&](int64_t row) {
    return std::lower_bound(computed.begin(), computed.end(), row) - computed.begin();
  };
  for (auto& [adapter, begin, end] : runs) begin = among_computed(begin), end = among_computed(end);
  Frame f(computed.size(), std::move(runs));
  for (int64_t row : computed) {
    if (fresh) f.records.push_back(records[row]);
  }

  // Each row's qkv: in its record, until attention learns where the computed ones are.
  std::vector<const float*> qkv_of(all);
  for (int64_t i = 0; i < all; ++i) {
    if (records[i]) qkv_of[i] = qkv_.read(records[i], nullptr);
  }
  auto gather = [&](const float* from, int64_t columns, float* to) {
    f.for_rows(columns, [&](int64_t i, float*) {
      copy_row(from + computed[i] * columns, columns, to + i * columns);
    });
  };
  f.attend = [&](const Tensor& qkv, Out out) {
    for (int64_t i = 0; i < f.rows; ++i) qkv_of[computed[i]] = qkv.floats(i);
    const auto [parents, positions, cos, sin] = trees;
    const int64_t columns = shape_.kv_heads * shape_.group * shape_.head_dim;
    float* spread = f.rows == all ? out : f.take(all * columns);
    attention_of_rows({qkv_of, qkv_.columns, slots}, past, parents, positions, cos, sin, shape_,
                      {spread});
    if (f.rows < all) gather(spread, columns, out);
  };
  if (f.rows == all && all) {
    run(f, x, float_matrix(y, all, width));
  } else if (f.rows) {
    const Tensor own = float_matrix(f.take(f.rows * width), f.rows, width);
    gather(x.floats(0), width, own.floats(0));
    run(f, own, own);
    f.for_rows(width,
               [&](int64_t i, float*) { copy_row(own.floats(i), width, y + computed[i] * width); });
  }

  const int64_t stride = 2 * shape_.kv_heads * shape_.head_dim;
  parallel_for(own_past ? all : 0, stride, [&](int64_t i) {
    for_keys_and_values(shape_, [&](int64_t from, int64_t to) {
      copy_row(qkv_of[i] + from, shape_.head_dim, own_past + i * stride + to);
    });
  });
}

void Layer::backward(const Tensor& grad_y, In grad_own_past, const Tensor& past, const Trees& trees,
                     std::vector<Run> runs, const Kept& kept, const Tensor& fresh, Out grad_x,
                     Out grad_past, const std::vector<Out>& factor_grads) const {
  Frame f(grad_y.rows(), std::move(runs));
  f.records = records_of(f.rows, kept, fresh);
  f.factor_grads = &factor_grads;
  f.attend_backward = [&](In upstream, Out grad) {
    std::vector<const float*> qkv_of;
    for (char* record : f.records) qkv_of.push_back(qkv_.read(record, nullptr));
    const auto [parents, positions, cos, sin] = trees;
    attention_backward_of_rows({qkv_of, qkv_.columns}, past, parents, positions, cos, sin, shape_,
                               rounded_, upstream, grad, grad_past);
    const int64_t stride = 2 * shape_.kv_heads * shape_.head_dim;
    parallel_for(grad_own_past ? f.rows : 0, stride, [&](int64_t i) {
      for_keys_and_values(shape_, [&](int64_t to, int64_t from) {
        add_row(grad_own_past + i * stride + from, shape_.head_dim, grad + i * qkv_.columns + to);
      });
    });
  };
  f.values.resize(next());
  f.grads.resize(next());
  f.waiting.resize(next());
  f.grads.back() = grad_y.floats(0);
  for (int call = next() - 1; call > 0; --call) calls_[call].backward(f);
  if (grad_x) f.sum(nullptr, f.grads[0], 1, grad_y.columns(), grad_x);
}

void Layer::use_cache(const Tensor& keys, const Tensor& values, std::optional<int> rotary,
                      const Tensor& records) {
  keys_ = keys;
  values_ = values;
  rotary_ = rotary;
  records_ = records;
}

void Layer::append(const std::vector<const Layer*>& layers, const Tensor& x, const Tensor& tables,
                   Indices slots, Indices positions, const std::vector<std::pair<In, In>>& angles,
                   const std::vector<Run>& runs, Indices kept) {
  for (const Layer* layer : layers) {
    Frame f(x.rows(), runs);
    if (kept) f.records = records_of(f.rows, {layer->records_, kept}, {});
    f.attend = [&](const Tensor& qkv, Out out) {
      const auto [cos, sin] = layer->rotary_ ? angles[*layer->rotary_] : std::pair<In, In>{};
      paged_attention(qkv, tables, slots, positions, cos, sin, layer->shape_, layer->keys_,
                      layer->values_, out);
    };
    layer->run(f, x, x);
  }
}

}  // namespace fastppo
