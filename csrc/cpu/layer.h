// A decoder's layer as a list of kernel calls, forward and backward. It knows nothing of a layer's
// structure: fastppo/model/native/recorder.py records the calls from the layer's description.
//
// Calls read and write numbered matrices, each float32 [rows, columns], of which 0 is the input.
// Within a mixture of experts, which has no backward, a matrix has a row for each token's each
// expert.
//
// Backward reads nothing of forward but each token's record. So it does not matter which pass wrote
// one: generation's records serve training, and give the same bits.
#pragma once

#include <array>
#include <functional>
#include <optional>
#include <tuple>

#include "kernels.h"
#include "record.h"

namespace fastppo {

struct Frame;
using Run = std::array<int64_t, 3>;  // an adapter's index, and the rows [begin, end) that use it

// What attention needs of a forest, as `attention` takes it.
using Trees = std::tuple<Indices, Indices, In, In>;  // parents, positions, cos, sin
// Bytes [slots, record size] from generation, and each row's slot, or -1. Both may be None.
using Kept = std::tuple<Tensor, Indices>;

class Layer {
 public:
  using Norm = std::tuple<In, In, float, bool, int64_t>;  // weight, bias, eps, center, width

  // A `rounded` layer keeps its records in 16 bits, and multiplies in 16 bits in backward.
  Layer(int64_t width, int64_t adapters, bool rounded);

  // Each of these returns the number of its result. The last one's is the layer's.
  // Each norm takes the runs of its width in the columns up to its end. Later columns are copied.
  int norm(int x, std::vector<Norm> norms, std::vector<int64_t> ends);
  int activation(int x, int kind, bool gated);
  // `loras` has a list for each adapter. Their rows are set by each pass's runs.
  int linear(int x, const Weight& weight, bool integer, In bias, std::optional<int> residual,
             std::vector<std::vector<Lora>> loras);
  int attention(int qkv, const AttentionShape& shape);
  int add(int a, int b, float scale);  // a + scale * b
  // The choice holds for the two calls after it, until the next one is made.
  void choose_experts(int logits, int64_t top_k, bool normalise);
  int grouped_linear(int x, const Weight& stack, bool integer);
  int mix_experts(int outputs, std::optional<int> residual);

  // Enough for a token under any of the adapters.
  int64_t record_bytes() const;

  // Rows that are `kept` are not computed: their x is not read, and their y is not written.
  // The others' records go to `fresh`, in order, if it is given. `own_past` may be null: it gets
  // every row's keys and values, laid out as `past` is.
  void forward(const Tensor& x, const Tensor& past, const Trees& trees, std::vector<Run> runs,
               const Kept& kept, const Tensor& fresh, Out y, Out own_past) const;
  // `factor_grads` has two entries for each LoRA, in the order of recording, null if it is frozen.
  // `grad_own_past` and `grad_x` may be null.
  void backward(const Tensor& grad_y, In grad_own_past, const Tensor& past, const Trees& trees,
                std::vector<Run> runs, const Kept& kept, const Tensor& fresh, Out grad_x,
                Out grad_past, const std::vector<Out>& factor_grads) const;

  // For `append`. `rotary` is an index into its angles, and `records` may be None.
  void use_cache(const Tensor& keys, const Tensor& values, std::optional<int> rotary,
                 const Tensor& records);
  // Takes x through the layers in place, and writes its tokens to their caches.
  static void append(const std::vector<const Layer*>& layers, const Tensor& x, const Tensor& tables,
                     Indices slots, Indices positions, const std::vector<std::pair<In, In>>& angles,
                     const std::vector<Run>& runs, Indices kept);

 private:
  using Step = std::function<void(Frame&)>;
  struct Call {
    int64_t columns;
    Step forward, backward;
    bool remade = false;  // whether its backward can make its result again, which is then not kept
  };

  int then(Call call);
  int next() const { return calls_.size(); }
  Field new_field(int64_t columns, bool compact);
  template <class Forward, class Backward>
  int row_by_row(int x, int64_t columns, Forward forward, Backward backward);
  void run(Frame& frame, const Tensor& x, const Tensor& y) const;

  bool rounded_;
  std::vector<Call> calls_;  // by the number of their result
  // A record has the fields, and then its adapter's low-rank products.
  int64_t field_bytes_ = 0, steps_at_ = 0;
  std::vector<int64_t> lows_;
  int64_t factors_ = 0;
  Field qkv_;
  AttentionShape shape_{};
  Tensor keys_, values_, records_;
  std::optional<int> rotary_;
};

}  // namespace fastppo
