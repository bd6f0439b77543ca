// Every kernel's entry point. Each writes all of its outputs, which come last.
// `stats` holds what a forward keeps for its backward. A `softcap` of 0 means none.
#pragma once

#include <vector>

#include "tensor.h"

namespace fastppo {

using In = Array<const float>;
using Out = Array<float>;
using Indices = Array<const int64_t>;
using RowMask = Array<const bool>;

void logprobs(const Tensor& logits, Indices targets, RowMask mask, float temperature, float softcap,
              Out logp, Out entropy, Out stats);
void logprobs_backward(const Tensor& logits, Indices targets, RowMask mask, float temperature,
                       float softcap, In entropy, In stats, In grad_logp, In grad_entropy,
                       const Tensor& grad_logits);

void kl_exact(const Tensor& logits, const Tensor& ref_logits, RowMask mask, float temperature,
              float softcap, Out kl, Out stats);
void kl_exact_backward(const Tensor& logits, const Tensor& ref_logits, RowMask mask,
                       float temperature, float softcap, In kl, In stats, In grad_kl,
                       const Tensor& grad_logits, const Tensor& grad_ref_logits);

void sample(const Tensor& logits, Array<const double> uniform, const Tensor& banned,
            int64_t vocab_size, float temperature, float softcap, int64_t top_k, double top_p,
            float min_p, Array<int64_t> tokens, Out logp);

void kl_estimate(const Tensor& logp, const Tensor& ref_logp, const Tensor& mask, int kind, Out kl,
                 Out slope);

void gae(const Tensor& rewards, const Tensor& values, const Tensor& mask, float gamma, float lam,
         Out advantages, Out returns);

void moments(const Tensor& x, const Tensor& mask, Array<double> moments);
void whiten(const Tensor& x, const Tensor& mask, Array<const double> moments, bool keep_mean,
            bool unbiased, Out out);

void advantages(In scores, const Tensor& logp, const Tensor& ref_logp, const Tensor& values,
                const Tensor& mask, float kl_coef, int kind, float gamma, float lam, Out advantages,
                Out returns, Out kl, Array<double> moments);

// The ratio is held to [lowest, highest]. The loss is divided by `divisor` and the statistics by
// `tokens`, where 0 stands for the unmasked tokens. `stats` gets approx_kl, clip_fraction and the
// factor that `slope` still lacks. The slope may be null.
void policy_loss(const Tensor& logp, const Tensor& old_logp, const Tensor& advantages,
                 const Tensor& mask, const Tensor& weights, int kind, float lowest, float highest,
                 bool by_reply, float divisor, float tokens, Out loss, Out stats, Out slope);

// Its divisor and outputs are as above, with an approx_kl of 0.
void value_loss(const Tensor& values, const Tensor& old_values, const Tensor& returns,
                const Tensor& mask, const Tensor& weights, float clip, float divisor, Out loss,
                Out stats, Out slope);

// A frozen [out, in] matrix: a plain float tensor, or the tiles that fastppo/weights.py describes.
struct Weight {
  Tensor data;
  const float* scales;  // one for each output, for integer tiles
  int64_t out, in;
};

// y[rows, expand's columns] += low @ expand, with low = scale * x[rows, shrink's columns] @
// shrink^T. Both factors are [rank, columns], so backward is the same operation with the two
// exchanged.
struct Lora {
  struct Factor {
    const float* data;
    int64_t start, columns;
  };
  int64_t row_begin, row_end, rank;
  float scale;
  Factor shrink, expand;
  float* low;  // [rows, rank], kept for the gradients; null if nobody needs it
};

void linear(const Tensor& x, const Weight& weight, bool transposed, bool integer, In bias,
            In residual, std::vector<Lora> loras, Out y);
void lora_gradient(const Tensor& low, const Tensor& x, Out grad);

// grad[rank, columns] = low[rows, rank]^T @ x[rows, columns]
struct Outer {
  const float *low, *x;
  int64_t rows, rank, columns, x_stride;
  float* grad;
};
void lora_gradients(const std::vector<Outer>& outers);

// A pair is a token and one of its experts, numbered token by token. `order` lists the pairs expert
// by expert, and expert e has those from bounds[e] to bounds[e + 1].
struct Groups {
  const int64_t *order, *bounds;
  int64_t pairs, experts;
};

// `stack` has a leading dimension of experts. Inputs have a row for each pair or for each token.
void grouped_linear(const Tensor& x, const Weight& stack, bool transposed, bool integer,
                    const Groups& groups, Out y);
// grad[expert] = left^T @ right, over that expert's pairs.
void grouped_gradient(const Tensor& left, const Tensor& right, const Groups& groups, Out grad);

void choose_experts(const Tensor& logits, int64_t top_k, bool normalise, Array<int64_t> chosen,
                    Out shares);
void mix_experts(const Tensor& outputs, const Tensor& shares, In residual, Out y);

struct AttentionShape {
  int64_t kv_heads, group, head_dim;   // `group` query heads share each key head
  int64_t q_stride, k_start, v_start;  // columns of qkv; queries start at 0
  int64_t kv_stride;                   // strides run from one key head to the next
  int64_t rotary_dim;                  // 0 for none
  bool interleaved;                    // rotate neighbours (GPT-J) rather than halves
  int64_t window;                      // 0 for none
  float scale, softcap;
  bool half_kv;  // round keys and values to float16, in which the pages then hold them
};

// `past` is [rows, kv_heads, 2, head_dim], or None. Its rows come before qkv's in `parents`,
// `positions`, `cos` and `sin`.
void attention(const Tensor& qkv, const Tensor& past, Indices parents, Indices positions, In cos,
               In sin, const AttentionShape& shape, Out out);
void attention_backward(const Tensor& qkv, const Tensor& past, Indices parents, Indices positions,
                        In cos, In sin, const AttentionShape& shape, In grad_out, Out grad_qkv,
                        Out grad_past);
// The same two, on rows that lie anywhere. Those whose entry in `kept` is 0 or more give their keys
// and values, and get no output. With `rounded`, backward multiplies in 16 bits.
struct QkvRows {
  const std::vector<const float*>& rows;
  int64_t width;
  const int64_t* kept = nullptr;
};
void attention_of_rows(const QkvRows& qkv, const Tensor& past, Indices parents, Indices positions,
                       In cos, In sin, const AttentionShape& shape, Out out);
void attention_backward_of_rows(const QkvRows& qkv, const Tensor& past, Indices parents,
                                Indices positions, In cos, In sin, const AttentionShape& shape,
                                bool rounded, In grad_out, Out grad_qkv, Out grad_past);
void paged_attention(const Tensor& qkv, const Tensor& tables, Indices slots, Indices positions,
                     In cos, In sin, const AttentionShape& shape, const Tensor& keys,
                     const Tensor& values, Out out);

void norm(const Tensor& x, In weight, In bias, float eps, bool center, Out y);
void norm_backward(const Tensor& x, In weight, float eps, bool center, In grad_y, Out grad_x);

void activation(const Tensor& x, int kind, bool gated, Out y);
void activation_backward(const Tensor& x, int kind, bool gated, In grad_y, Out grad_x);

}  // namespace fastppo
