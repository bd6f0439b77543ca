// What the emulated hardware does. This part is compiled without the sanitizers, for speed.
#pragma once

#include <cstddef>
#include <cstdint>

struct Index {
  unsigned x;
};

extern Index threadIdx, blockIdx, blockDim, gridDim;
// The bytes of all vector loads so far.
extern "C" __attribute__((visibility("default"))) int64_t emulator_loaded;

namespace emulator {

[[noreturn]] void fail(const char* what);

inline void require(bool holds, const char* otherwise) {
  if (!holds) fail(otherwise);
}

void run_grid(int64_t blocks, int threads, void (*kernel)(void*), void* argument);

// Returns whether any thread voted.
bool block_barrier(bool vote);

// Waits for all 32 lanes, runs `step` once on what they brought, and lets them go on.
void across_warp(void* own, void (*step)(void* const* lanes));

void shuffle(void* value, size_t bytes, unsigned source_lane);

// The block's memory under `key`: a heap allocation, at first filled with NaNs.
void* shared_memory(const void* key, size_t bytes);

void defer_copy(void* to, const void* sixteen_bytes);
void commit_copies();
void wait_copies(size_t pending_groups);

enum class Format { kBFloat16, kFloat16 };

float decode(Format format, uint16_t bits);
uint16_t encode(Format format, float x);
uint32_t subtract_pairs(Format format, uint32_t a, uint32_t b);
void mma(Format format, float* c, const uint32_t* a, uint32_t b0, uint32_t b1);

}  // namespace emulator
