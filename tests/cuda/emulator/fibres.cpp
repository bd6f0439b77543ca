// Runs a block's threads as fibres, on the schedule most likely to show a missing barrier: a warp
// runs alone until it reaches one. Blocks, warps and lanes go in ascending or in descending order.
#include "fibres.h"

#include <sys/mman.h>
#include <ucontext.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <vector>

Index threadIdx, blockIdx, blockDim, gridDim;

// The tests reach these through ctypes.
extern "C" {
__attribute__((visibility("default"))) int emulator_descending = 0, emulator_launches = 0;
int64_t emulator_loaded = 0;
}

namespace emulator {
namespace {

constexpr int kWarp = 32, kMaxThreads = 1024;
constexpr size_t kStackBytes = 256 * 1024, kSharedBytes = 48 * 1024;

enum class State { kReady, kAtWarpStep, kAtBarrier, kDone };

struct Copy {
  void* to;
  char bytes[16];
  size_t group;
};

struct Fibre {
  void* jump[5];
  bool started;
  State state;
  void* brought;
  void (*step)(void* const*);
  std::vector<Copy> copies;
  size_t groups;
};

Fibre fibres[kMaxThreads];
void* scheduler[5];
void (*kernel)(void*);
void* kernel_argument;
bool votes, verdict;
std::map<const void*, void*> shared;
size_t shared_bytes;

Fibre& self() { return fibres[threadIdx.x]; }

int64_t in_order(int64_t i, int64_t count) { return emulator_descending ? count - 1 - i : i; }

// The compiler's own jumps: swapcontext makes a system call, and the sanitizer intercepts longjmp.
// `noipa` keeps callers from assuming that any register survives one.
[[gnu::noipa]] void jump_to(void** target) { __builtin_longjmp(target, 1); }

[[gnu::noipa]] void pause(State state) {
  self().state = state;
  if (!__builtin_setjmp(self().jump)) jump_to(scheduler);
}

void fibre_main() {
  for (;;) {
    kernel(kernel_argument);
    require(self().copies.empty(), "a thread ended with copies under way");
    pause(State::kDone);
  }
}

[[gnu::noipa]] void start_fibre() {
  static ucontext_t context;
  getcontext(&context);
  void* stack = mmap(nullptr, kStackBytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANON, -1, 0);
  context.uc_stack = {stack, 0, kStackBytes};
  makecontext(&context, fibre_main, 0);
  self().started = true;
  setcontext(&context);
}

[[gnu::noipa]] void resume(int thread) {
  threadIdx.x = thread;
  if (__builtin_setjmp(scheduler)) return;
  self().started ? jump_to(self().jump) : start_fibre();
}

// Until every lane has ended or reached a barrier.
void run_warp(int first) {
  Fibre* lanes = fibres + first;
  for (;;) {
    int waiting = 0;
    void* brought[kWarp];
    for (int i = 0; i < kWarp; ++i) {
      const int lane = in_order(i, kWarp);
      if (lanes[lane].state == State::kReady) resume(first + lane);
      waiting += lanes[lane].state == State::kAtWarpStep;
      brought[lane] = lanes[lane].brought;
    }
    if (waiting == 0) return;
    for (int lane = 0; lane < kWarp; ++lane) {
      require(waiting == kWarp && lanes[lane].step == lanes->step,
              "a lane missed a warp-wide step");
      lanes[lane].state = State::kReady;
    }
    lanes->step(brought);
  }
}

void run_block(int threads) {
  for (int waiting = threads; waiting;) {
    for (int i = 0; i < threads; ++i) fibres[i].state = State::kReady;
    verdict = votes, votes = false;
    for (int i = 0; i < threads / kWarp; ++i) run_warp(kWarp * in_order(i, threads / kWarp));
    waiting = 0;
    for (int i = 0; i < threads; ++i) waiting += fibres[i].state == State::kAtBarrier;
    require(waiting == 0 || waiting == threads, "a thread missed a barrier");
  }
  for (const auto& entry : shared) std::free(entry.second);
  shared.clear(), shared_bytes = 0;
}

}  // namespace

void fail(const char* what) {
  std::fprintf(stderr, "emulator: %s, in block %u\n", what, blockIdx.x);
  std::_Exit(1);
}

void run_grid(int64_t blocks, int threads, void (*function)(void*), void* argument) {
  require(threads > 0 && threads <= kMaxThreads && threads % kWarp == 0, "bad block size");
  emulator_launches += blocks > 0;
  kernel = function, kernel_argument = argument;
  gridDim.x = blocks, blockDim.x = threads;
  for (int64_t i = 0; i < blocks; ++i) {
    blockIdx.x = in_order(i, blocks);
    run_block(threads);
  }
}

bool block_barrier(bool vote) {
  votes |= vote;
  pause(State::kAtBarrier);
  return verdict;
}

void across_warp(void* own, void (*step)(void* const*)) {
  self().brought = own, self().step = step;
  pause(State::kAtWarpStep);
}

void shuffle(void* value, size_t bytes, unsigned source_lane) {
  struct Offer {
    uint64_t sent, received;
    unsigned source;
  } own{0, 0, source_lane};
  require(bytes <= sizeof(own.sent), "a shuffle moves at most 8 bytes");
  std::memcpy(&own.sent, value, bytes);
  across_warp(&own, [](void* const* lanes) {
    const auto offer = [&](int lane) { return static_cast<Offer*>(lanes[lane]); };
    for (int lane = 0; lane < kWarp; ++lane)
      offer(lane)->received = offer(offer(lane)->source)->sent;
  });
  std::memcpy(value, &own.received, bytes);
}

void* shared_memory(const void* key, size_t bytes) {
  void*& memory = shared[key];
  if (!memory) {
    require((shared_bytes += bytes) <= kSharedBytes, "too much shared memory");
    memory = std::memset(std::malloc(bytes), 0xff, bytes);
  }
  return memory;
}

void defer_copy(void* to, const void* sixteen_bytes) {
  self().copies.push_back({to, {}, self().groups});
  std::memcpy(self().copies.back().bytes, sixteen_bytes, 16);
}

void commit_copies() { ++self().groups; }

void wait_copies(size_t pending_groups) {
  std::vector<Copy>& copies = self().copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + pending_groups < self().groups; ++copy) {
    std::memcpy(copy->to, copy->bytes, 16);
  }
  copies.erase(copies.begin(), copy);
}

}  // namespace emulator
