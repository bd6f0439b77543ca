// Work sharing on torch's own threads, through the C functions of its stable ABI.
// A second pool would fight the first for the cores.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <memory>
#include <new>
#include <stdexcept>

#include "vec.h"

namespace fastppo {

struct TorchThreads {
  using Callback = void (*)(int64_t begin, int64_t end, void* context);
  int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Callback, void*) = nullptr;
  int32_t (*count)(uint32_t*) = nullptr;
};

inline TorchThreads torch_threads;

inline int64_t thread_count() {
  uint32_t available = 1;
  if (torch_threads.count) torch_threads.count(&available);
  return available;
}

// Below this many elements' worth of work, waking another thread costs more than it saves.
constexpr int64_t kWorkPerThread = 8192;
constexpr int64_t kMostThreads = 256;

// Calls `body(begin, end)` over `tasks` tasks of about `cost` elements each. A thread goes through
// a share of its own in order, so what it fetches ahead is its own, and what it wrote in the last
// call is likely what it reads. Then it helps the others, so uneven tasks and uneven cores finish
// together. The runs differ from call to call: a task's result must not depend on them.
template <class Body>
void parallel_runs(int64_t tasks, int64_t cost, Body body) {
  if (tasks <= 0) return;
  const int64_t most = std::min({tasks, tasks * cost / kWorkPerThread, kMostThreads});
  const int64_t threads = most <= 1 ? 1 : std::min(thread_count(), most);
  if (threads <= 1) return body(0, tasks);

  struct alignas(64) Share {
    std::atomic<int64_t> next;
  } shares[kMostThreads];
  for (int64_t i = 0; i < threads; ++i)
    shares[i].next.store(i * tasks / threads, std::memory_order_relaxed);
  const int64_t shortest = ceil_div(kWorkPerThread / 2, cost);
  auto worker = [&](int64_t own) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t share = (own + turn) % threads, last = (share + 1) * tasks / threads;
      std::atomic<int64_t>& next = shares[share].next;
      for (int64_t begin = next.load(); begin < last;) {
        const int64_t end = std::min(last, begin + std::max(shortest, (last - begin) / 3));
        if (!next.compare_exchange_weak(begin, end)) continue;
        body(begin, end);
        begin = next.load();
      }
    }
  };
  auto call = [](int64_t own, int64_t, void* context) {
    (*static_cast<decltype(worker)*>(context))(own);
  };
  if (torch_threads.parallel_for(0, threads, 1, call, &worker) != 0) {
    throw std::runtime_error("a CPU kernel could not allocate its scratch memory");
  }
}

template <class Body>
void parallel_for(int64_t tasks, int64_t cost, Body body) {
  parallel_runs(tasks, cost, [&](int64_t begin, int64_t end) {
    for (int64_t task = begin; task < end; ++task) body(task);
  });
}

// Uninitialised memory that only grows. Declared thread_local, it spares each call its page faults.
class Scratch {
 public:
  template <class T = float>
  T* get(int64_t count) {
    const size_t lines = ceil_div(count * sizeof(T), sizeof(Line));
    if (lines > capacity_) {
      capacity_ = 0;
      lines_.reset();
      lines_.reset(new Line[lines]);
      capacity_ = lines;
    }
    return reinterpret_cast<T*>(lines_.get());
  }

 private:
  struct alignas(64) Line {
    char bytes[64];
  };
  std::unique_ptr<Line[]> lines_;
  size_t capacity_ = 0;
};

}  // namespace fastppo
