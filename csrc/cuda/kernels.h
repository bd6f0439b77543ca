// The CUDA kernels' entry points: those of csrc/cpu/kernels.h, after a stream of the current
// device and, for some, uninitialised scratch memory. None allocates, copies or waits.
#pragma once

#include "../cpu/kernels.h"

namespace fastppo::gpu {

using Stream = uintptr_t;

// Throws unless the driver can run these kernels on the current device.
void probe();

void logprobs(Stream stream, const Tensor& logits, Indices targets, RowMask mask, float temperature,
              float softcap, Out logp, Out entropy, Out stats);
void logprobs_backward(Stream stream, const Tensor& logits, Indices targets, RowMask mask,
                       float temperature, float softcap, In entropy, In stats, In grad_logp,
                       In grad_entropy, const Tensor& grad_logits);

void kl_estimate(Stream stream, const Tensor& logp, const Tensor& ref_logp, const Tensor& mask,
                 int kind, Out kl, Out slope);

void gae(Stream stream, const Tensor& rewards, const Tensor& values, const Tensor& mask,
         float gamma, float lam, Out advantages, Out returns);

// `parts` has room for three doubles from each of this many blocks.
constexpr int kMaxParts = 1024;

void moments(Stream stream, Array<double> parts, const Tensor& x, const Tensor& mask,
             Array<double> moments);
void whiten(Stream stream, const Tensor& x, const Tensor& mask, Array<const double> moments,
            bool keep_mean, bool unbiased, Out out);

void advantages(Stream stream, Array<double> parts, In scores, const Tensor& logp,
                const Tensor& ref_logp, const Tensor& values, const Tensor& mask, float kl_coef,
                int kind, float gamma, float lam, Out advantages, Out returns, Out kl,
                Array<double> moments);

// The updates travel among the kernel's parameters, which are limited to 4 KB.
constexpr int kMaxLoras = 32;

// Floats of scratch for each row of x. Every `Lora` without a `low` needs room for one too.
int64_t linear_scratch(int64_t out, int64_t in);

// The forward product with a plain int8 matrix.
void linear(Stream stream, Out scratch, const Tensor& x, const Weight& weight, In bias,
            const Tensor& residual, const std::vector<Lora>& loras, const Tensor& y);

constexpr int kMostHeadDim = 128;

// q [tokens, heads, head_dim] is rotated, in half precision, and its tokens are in the cache.
// Writes `parts` [splits, tokens, heads, head_dim] and their `log_sums` [splits, heads, tokens].
void attend_to_pages(Stream stream, const Tensor& q, const Tensor& keys, const Tensor& values,
                     const Tensor& tables, Indices slots, Indices positions,
                     const AttentionShape& shape, Out parts, const Tensor& log_sums);

}  // namespace fastppo::gpu
