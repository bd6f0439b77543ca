// All the inline PTX and every call into the CUDA runtime. The tests put an emulator in this one
// file's place, which is why the others include it with angle brackets.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <stdexcept>
#include <string>

#define DEVICE __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define ROLLED _Pragma("unroll 1")

// sm_75 has no asynchronous copy, no bfloat16 instruction, and a product of half the depth.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
#define TURING 1
#else
#define TURING 0
#endif

namespace fastppo::gpu {

// The block's one T in shared memory.
template <class T>
DEVICE T& shared() {
  __shared__ T value;
  return value;
}

// One instruction each, so the address must be a multiple of the vector's size.
template <class Vector>
DEVICE Vector load(const void* from) {
  return *static_cast<const Vector*>(from);
}

// In PTX, because the compiler splits a plain vector store to share code with the tail's.
DEVICE void store(void* to, uint2 v) {
  asm volatile("st.global.v2.b32 [%0], {%1, %2};" ::"l"(__cvta_generic_to_global(to)), "r"(v.x),
               "r"(v.y)
               : "memory");
}

DEVICE void store(void* to, uint4 v) {
  asm volatile("st.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(__cvta_generic_to_global(to)),
               "r"(v.x), "r"(v.y), "r"(v.z), "r"(v.w)
               : "memory");
}

#if TURING
// The same copy, which has ended when this returns.
DEVICE void copy_async(uint4* to, const void* from, int bytes) {
  if (bytes == 16) {
    *to = load<uint4>(from);
    return;
  }
  ROLLED for (int i = 0; i < 16; ++i) {
    reinterpret_cast<char*>(to)[i] = i < bytes ? static_cast<const char*>(from)[i] : 0;
  }
}

DEVICE void commit_copies() {}

template <int kPending>
DEVICE void wait_copies() {}
#else
// Starts copying `bytes` of 16 to shared memory; the rest become zeros.
DEVICE void copy_async(uint4* to, const void* from, int bytes) {
  const uint32_t address = __cvta_generic_to_shared(to);
  asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address),
               "l"(__cvta_generic_to_global(from)), "r"(bytes)
               : "memory");
}

DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for this thread's copies, except for the kPending groups that were committed last.
template <int kPending>
DEVICE void wait_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}
#endif

DEVICE float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// The 16-bit floats. Arithmetic is on pairs in a word, the first in the low half.
struct BFloat16 {
  uint16_t bits;

  static DEVICE float2 unpack(uint32_t pair) {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000)};
  }

#if TURING
  static DEVICE uint32_t nearest(float x) {
    const uint32_t bits = __float_as_uint(x);
    return x == x ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
  }

  static DEVICE uint32_t pack(float first, float second) {
    return nearest(first) | nearest(second) << 16;
  }

  // Only products need these two, and on such a card they are given float16 alone.
  static DEVICE uint32_t subtract(uint32_t a, uint32_t) { return a; }
  static DEVICE void mma(float (&)[4], const uint32_t (&)[4], uint2) { __trap(); }
#else
  static DEVICE uint32_t pack(float first, float second) {
    uint32_t pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
    return pair;
  }

  // As b * -1 + a: sm_80 has no bfloat16 subtraction.
  static DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(a) : "r"(b), "r"(0xbf80bf80));
    return a;
  }

  // c[16, 8] += a[16, 16] @ b[16, 8], across the warp.
  static DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
  }
#endif
};

struct Float16 {
  uint16_t bits;

  static DEVICE float2 unpack(uint32_t pair) {
    float2 both;
    asm("{.reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b;}"
        : "=f"(both.x), "=f"(both.y)
        : "r"(pair));
    return both;
  }

  static DEVICE uint32_t pack(float first, float second) {
    uint32_t pair;
#if TURING
    asm("{.reg .f16 a, b; cvt.rn.f16.f32 a, %1; cvt.rn.f16.f32 b, %2; mov.b32 %0, {a, b};}"
        : "=r"(pair)
        : "f"(first), "f"(second));
#else
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(second), "f"(first));
#endif
    return pair;
  }

  static DEVICE uint32_t subtract(uint32_t a, uint32_t b) {
    asm("sub.rn.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  }

  static DEVICE void mma(float (&c)[4], const uint32_t (&a)[4], uint2 b) {
#if TURING
    // a[0], a[1] and b.x hold the first 8 of the depth, laid out as this instruction takes them.
    UNROLL for (int half = 0; half < 2; ++half) {
      asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 "
          "{%0, %1, %2, %3}, {%4, %5}, {%6}, {%0, %1, %2, %3};"
          : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
          : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half ? b.y : b.x));
    }
#else
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 "
        "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b.x), "r"(b.y));
#endif
  }
};

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  throw std::runtime_error("CUDA error " + std::to_string(error) + " (" +
                           cudaGetErrorString(error) + ")");
}

template <class Args>
void launch(void (*kernel)(Args), int64_t blocks, int threads, uintptr_t stream, Args args) {
  if (blocks == 0) return;
  if (blocks > INT32_MAX) check(cudaErrorInvalidConfiguration);
  void* pointers[] = {&args};
  check(cudaLaunchKernel(reinterpret_cast<const void*>(kernel), dim3(blocks), dim3(threads),
                         pointers, 0, reinterpret_cast<cudaStream_t>(stream)));
}

// Throws unless the driver can run `kernel` on the current device.
template <class Args>
void check_loads(void (*kernel)(Args)) {
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)));
}

// Names the CUDA graph that `stream` is recording; 0 if there is none.
inline uint64_t capture_id(uintptr_t stream) {
  cudaStreamCaptureStatus status;
  unsigned long long id = 0;
  check(cudaStreamGetCaptureInfo(reinterpret_cast<cudaStream_t>(stream), &status, &id));
  return status == cudaStreamCaptureStatusActive ? id + 1 : 0;
}

}  // namespace fastppo::gpu
