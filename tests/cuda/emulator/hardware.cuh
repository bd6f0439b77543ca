// Stands in for csrc/cuda/hardware.cuh and CUDA's built-ins, so that the kernels compile as C++.
#pragma once

#include <math.h>

#include <cstdint>
#include <cstring>

#include "fibres.h"

#define DEVICE inline
#define UNROLL
#define ROLLED
#define __host__
#define __device__
#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct alignas(8) float2 {
  float x, y;
};
struct alignas(8) uint2 {
  uint32_t x, y;
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};

inline float __uint_as_float(uint32_t bits) { return __builtin_bit_cast(float, bits); }
inline uint32_t __float_as_uint(float x) { return __builtin_bit_cast(uint32_t, x); }
inline int min(int a, int b) { return a < b ? a : b; }
inline int max(int a, int b) { return a > b ? a : b; }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }

inline uint32_t __byte_perm(uint32_t a, uint32_t b, uint32_t choice) {
  const uint64_t bytes = uint64_t(b) << 32 | a;
  uint32_t result = 0;
  for (int i = 0; i < 4; ++i) result |= (bytes >> 8 * (choice >> 4 * i & 7) & 0xff) << 8 * i;
  return result;
}

inline bool __syncthreads_or(bool vote) { return emulator::block_barrier(vote); }
inline void __syncthreads() { emulator::block_barrier(false); }

// Blocks run one after another, so these have nothing to order.
inline void __threadfence() {}
inline double __ldcg(const double* from) { return *from; }
inline unsigned atomicInc(unsigned* counter, unsigned limit) {
  const unsigned old = *counter;
  *counter = old >= limit ? 0 : old + 1;
  return old;
}

template <class T>
T __shfl_sync(unsigned lanes, T value, unsigned source) {
  emulator::require(lanes == 0xffffffff, "only whole warps are emulated");
  emulator::shuffle(&value, sizeof(T), source);
  return value;
}

template <class T>
T __shfl_xor_sync(unsigned lanes, T value, unsigned bits) {
  return __shfl_sync(lanes, value, threadIdx.x % 32 ^ bits);
}

template <class T>
T __shfl_down_sync(unsigned lanes, T value, unsigned distance) {
  const unsigned lane = threadIdx.x % 32;
  return __shfl_sync(lanes, value, lane + distance < 32 ? lane + distance : lane);
}

namespace fastppo::gpu {

template <class T>
T& shared() {
  static char key;
  return *static_cast<T*>(emulator::shared_memory(&key, sizeof(T)));
}

inline void require_aligned(const void* address, size_t bytes) {
  emulator::require(reinterpret_cast<uintptr_t>(address) % bytes == 0, "misaligned address");
}

template <class Vector>
Vector load(const void* from) {
  require_aligned(from, sizeof(Vector));
  emulator_loaded += sizeof(Vector);
  return *static_cast<const Vector*>(from);
}

template <class Vector>
void store(void* to, Vector value) {
  require_aligned(to, sizeof(Vector));
  *static_cast<Vector*>(to) = value;
}

// A copy lands at some time between its start and its wait, so until then its target is poison.
inline void copy_async(uint4* to, const void* from, int bytes) {
  require_aligned(to, 16), require_aligned(from, 16);
  emulator::require(bytes >= 0 && bytes <= 16, "cp.async takes 0 to 16 bytes");
  uint4 value{};
  std::memcpy(&value, from, bytes);
  *to = {~0u, ~0u, ~0u, ~0u};
  emulator::defer_copy(to, &value);
}

using emulator::commit_copies;

template <int kPending>
void wait_copies() {
  emulator::wait_copies(kPending);
}

inline float fast_exp2(float x) { return x < -126 ? 0 : exp2f(x); }

template <emulator::Format kFormat>
struct Half {
  uint16_t bits;

  static float2 unpack(uint32_t pair) {
    return {emulator::decode(kFormat, pair), emulator::decode(kFormat, pair >> 16)};
  }

  static uint32_t pack(float first, float second) {
    return emulator::encode(kFormat, first) | uint32_t(emulator::encode(kFormat, second)) << 16;
  }

  static uint32_t subtract(uint32_t a, uint32_t b) {
    return emulator::subtract_pairs(kFormat, a, b);
  }

  static void mma(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
    emulator::mma(kFormat, c, a, b.x, b.y);
  }
};

using BFloat16 = Half<emulator::Format::kBFloat16>;
using Float16 = Half<emulator::Format::kFloat16>;

template <class Args>
void launch(void (*kernel)(Args), int64_t blocks, int threads, uintptr_t, Args args) {
  static_assert(sizeof(Args) <= 4096, "a kernel takes 4 KB of parameters");
  auto run = [&] { kernel(args); };
  emulator::run_grid(blocks, threads, [](void* f) { (*static_cast<decltype(run)*>(f))(); }, &run);
}

template <class Args>
void check_loads(void (*)(Args)) {}

inline uint64_t capture_id(uintptr_t) { return 0; }

}  // namespace fastppo::gpu
