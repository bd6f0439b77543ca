// The calls that a layer is made of. layer_passes.cpp runs them.
#include "layer.h"

#include "frame.h"

namespace fastppo {
namespace {

// The kernels take a const input as a tensor too.
Tensor rows_at(const float* x, int64_t rows, int64_t columns) {
  return float_matrix(const_cast<float*>(x), rows, columns);
}

// A LoRA, with where its low-rank product lies in a record and its gradients among the layer's.
struct Placed {
  Lora lora;
  int64_t low_at, factors;
};

// Those of a linear that the frame's rows use, each with room for its low-rank product.
std::vector<Placed> routed(Frame& f, const std::vector<std::vector<Placed>>& by_adapter) {
  std::vector<Placed> found;
  for (const auto& [adapter, begin, end] : f.runs) {
    for (Placed placed : by_adapter[adapter]) {
      placed.lora.row_begin = begin;
      placed.lora.row_end = end;
      placed.lora.low = f.take((end - begin) * placed.lora.rank);
      found.push_back(placed);
    }
  }
  return found;
}

// Calls `body(a row's low-rank product in its record, the same in lora.low)`.
template <class Body>
void for_lows(const Frame& f, const Placed& placed, int64_t field_bytes, Body body) {
  const Lora& lora = placed.lora;
  for (int64_t i = lora.row_begin; i < lora.row_end && !f.records.empty(); ++i) {
    if (!f.records[i]) continue;
    body(reinterpret_cast<float*>(f.records[i] + field_bytes) + placed.low_at,
         lora.low + (i - lora.row_begin) * lora.rank);
  }
}

}  // namespace

Layer::Layer(int64_t width, int64_t adapters, bool rounded)
    : rounded_(rounded), calls_{{width}}, lows_(adapters) {}

int Layer::then(Call call) {
  calls_.push_back(std::move(call));
  return next() - 1;
}

Field Layer::new_field(int64_t columns, bool compact) {
  if (steps_at_ % kLineBytes == 0) {  // the fields' steps share a line
    steps_at_ = field_bytes_;
    field_bytes_ += kLineBytes;
  }
  const Field field{field_bytes_, columns, compact, steps_at_};
  steps_at_ += sizeof(float);
  field_bytes_ += field.bytes();
  return field;
}

int64_t Layer::record_bytes() const {
  const int64_t most = lows_.empty() ? 0 : *std::max_element(lows_.begin(), lows_.end());
  return field_bytes_ + round_up(4 * most, kLineBytes);
}

// The input is kept, and never leaves L1 on its way from the record to its use.
template <class Forward, class Backward>
int Layer::row_by_row(int x, int64_t columns, Forward forward, Backward backward) {
  const int y = next();
  const int64_t width = calls_[x].columns;
  const Field input = new_field(width, rounded_);
  auto ahead = [=](Frame& f) {
    const Tensor& from = f.values[x];
    float* to = f.make(y, from.rows(), columns);
    parallel_runs(from.rows(), 2 * width, [&](int64_t begin, int64_t end) {
      for (int64_t i = begin; i < end; ++i) {
        forward(from.floats(i), to + i * columns);
        if (!f.records.empty()) input.write(from.floats(i), f.records[i]);
      }
      finish_records();
    });
  };
  // It makes the result again for the LoRAs that have read it, whose gradients wait for that.
  auto back = [=](Frame& f) {
    const float *upstream = f.grads[y], *before = f.grads[x];
    float* again = f.values[y] ? f.values[y].floats(0) : nullptr;
    float* grad = f.take(f.rows * width);
    f.for_rows(width, [&](int64_t i, float* room) {
      const float* row = f.read(input, i, room);
      if (again) forward(row, again + i * columns);
      backward(row, upstream + i * columns, grad + i * width);
      if (before) add_row(before + i * width, width, grad + i * width);
    });
    f.grads[x] = grad;
    lora_gradients(f.waiting[y]);
  };
  return then({columns, ahead, back, true});
}

int Layer::norm(int x, std::vector<Norm> norms, std::vector<int64_t> ends) {
  const int64_t columns = calls_[x].columns, rest = ends.back();
  // Calls `body(norm, first column, runs)`.
  auto for_norms = [=](auto body) {
    for (size_t i = 0; i < norms.size(); ++i) {
      const int64_t begin = i ? ends[i - 1] : 0;
      body(norms[i], begin, (ends[i] - begin) / std::get<4>(norms[i]));
    }
  };
  auto forward = [=](const float* row, float* y) {
    for_norms([=](const Norm& norm, int64_t at, int64_t runs) {
      const auto [weight, bias, eps, center, width] = norm;
      fastppo::norm(rows_at(row + at, runs, width), weight, bias, eps, center, {y + at});
    });
    copy_row(row + rest, columns - rest, y + rest);
  };
  auto backward = [=](const float* row, const float* upstream, float* grad) {
    for_norms([=](const Norm& norm, int64_t at, int64_t runs) {
      const auto [weight, bias, eps, center, width] = norm;
      norm_backward(rows_at(row + at, runs, width), weight, eps, center, {upstream + at},
                    {grad + at});
    });
    copy_row(upstream + rest, columns - rest, grad + rest);
  };
  return row_by_row(x, columns, forward, backward);
}

int Layer::activation(int x, int kind, bool gated) {
  const int64_t width = calls_[x].columns;
  auto forward = [=](const float* row, float* y) {
    fastppo::activation(rows_at(row, 1, width), kind, gated, {y});
  };
  auto backward = [=](const float* row, const float* upstream, float* grad) {
    activation_backward(rows_at(row, 1, width), kind, gated, {upstream}, {grad});
  };
  return row_by_row(x, gated ? width / 2 : width, forward, backward);
}

int Layer::linear(int x, const Weight& weight, bool integer, In bias, std::optional<int> residual,
                  std::vector<std::vector<Lora>> loras) {
  const int y = next();
  const bool remade = calls_[x].remade;
  const Field input = remade ? Field{} : new_field(weight.in, rounded_);
  std::vector<std::vector<Placed>> by_adapter(loras.size());
  for (size_t adapter = 0; adapter < loras.size(); ++adapter) {
    for (const Lora& lora : loras[adapter]) {
      by_adapter[adapter].push_back({lora, lows_[adapter], factors_});
      lows_[adapter] += lora.rank;
      factors_ += 2;
    }
  }
  auto forward = [=](Frame& f) {
    const std::vector<Placed> used = routed(f, by_adapter);
    std::vector<Lora> updates;
    for (const Placed& placed : used) updates.push_back(placed.lora);
    const Out out = f.make(y, f.rows, weight.out);
    fastppo::linear(f.values[x], weight, false, integer, bias, f.optional(residual), updates, out);
    if (!remade) f.keep(input, f.values[x]);
    for (const Placed& placed : used) {
      for_lows(f, placed, field_bytes_,
               [&](float* kept, const float* low) { copy_row(low, placed.lora.rank, kept); });
    }
  };
  auto backward = [=](Frame& f) {
    const Tensor upstream = rows_at(f.grads[y], f.rows, weight.out);
    if (residual) f.add_grad(*residual, f.grads[y], 1, weight.out);
    const std::vector<Placed> used = routed(f, by_adapter);
    std::vector<Lora> updates;
    for (const Placed& placed : used) {
      updates.push_back(placed.lora);
      std::swap(updates.back().shrink, updates.back().expand);
    }
    float* grad = f.take(f.rows * weight.in);
    fastppo::linear(upstream, weight, true, integer, {}, {f.grads[x]}, updates, {grad});
    f.grads[x] = grad;

    std::vector<Outer> outers;
    for (Placed placed : used) {
      Lora& lora = placed.lora;
      const int64_t rows = lora.row_end - lora.row_begin;
      if (float* for_down = (*f.factor_grads)[placed.factors]) {
        if (!remade && !f.values[x]) f.values[x] = f.restored(input);
        const float* inputs = f.make(x, f.rows, weight.in) + lora.row_begin * weight.in;
        (remade ? f.waiting[x] : outers)
            .push_back({lora.low, inputs, rows, lora.rank, weight.in, weight.in, for_down});
      }
      if (float* for_up = (*f.factor_grads)[placed.factors + 1]) {
        lora.low = f.take(rows * lora.rank);
        for_lows(f, placed, field_bytes_,
                 [&](const float* kept, float* low) { copy_row(kept, lora.rank, low); });
        outers.push_back({lora.low, upstream.floats(lora.row_begin) + lora.expand.start, rows,
                          lora.rank, lora.expand.columns, weight.out, for_up});
      }
    }
    lora_gradients(outers);
  };
  return then({weight.out, forward, backward});
}

// Its input is kept whole: a row that is computed later needs the very keys of those before it.
int Layer::attention(int qkv, const AttentionShape& shape) {
  const int y = next();
  const int64_t columns = shape.kv_heads * shape.group * shape.head_dim;
  qkv_ = new_field(calls_[qkv].columns, false);
  shape_ = shape;
  auto forward = [=](Frame& f) {
    f.keep(qkv_, f.values[qkv]);
    f.attend(f.values[qkv], f.make(y, f.rows, columns));
  };
  auto backward = [=](Frame& f) {
    float* grad = f.take(f.rows * qkv_.columns);
    f.attend_backward({f.grads[y]}, {grad});
    f.grads[qkv] = grad;
  };
  return then({columns, forward, backward});
}

int Layer::add(int a, int b, float scale) {
  const int y = next();
  const int64_t columns = calls_[a].columns;
  auto forward = [=](Frame& f) {
    const int64_t rows = f.values[a].rows();
    f.sum(f.optional(a), f.optional(b), scale, rows / f.rows * columns, f.make(y, rows, columns));
  };
  auto backward = [=](Frame& f) {
    f.add_grad(a, f.grads[y], 1, columns);
    f.add_grad(b, f.grads[y], scale, columns);
  };
  return then({columns, forward, backward});
}

void Layer::choose_experts(int logits, int64_t top_k, bool normalise) {
  then({0, [=](Frame& f) {
          Choice& choice = f.choice;
          choice.chosen.resize(f.rows * top_k);
          choice.shares.resize(f.rows * top_k);
          fastppo::choose_experts(f.values[logits], top_k, normalise, {choice.chosen.data()},
                                  {choice.shares.data()});
          choice.group(f.values[logits].columns());
        }});
}

int Layer::grouped_linear(int x, const Weight& stack, bool integer) {
  const int y = next();
  return then({stack.out, [=](Frame& f) {
                 const Groups groups = f.choice.groups();
                 const Out out = f.make(y, groups.pairs, stack.out);
                 fastppo::grouped_linear(f.values[x], stack, false, integer, groups, out);
               }});
}

int Layer::mix_experts(int outputs, std::optional<int> residual) {
  const int y = next();
  return then({calls_[outputs].columns, [=](Frame& f) {
                 const Tensor& input = f.values[outputs];
                 const Tensor shares =
                     float_matrix(f.choice.shares.data(), f.rows, input.rows() / f.rows);
                 const Out out = f.make(y, f.rows, input.columns());
                 fastppo::mix_experts(input, shares, f.optional(residual), out);
               }});
}

}  // namespace fastppo
