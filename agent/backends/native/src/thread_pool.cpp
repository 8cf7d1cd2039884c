#include "thread_pool.h"

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace glueq {
namespace {

// Waking a sleeping thread takes as long as a task, so a thread first polls for this long.
constexpr std::chrono::microseconds kPollTime{200};

#if defined(__x86_64__)
constexpr uint64_t kFlushModes = 0x8040;
uint64_t float_modes() { return _mm_getcsr(); }
void set_float_modes(uint64_t modes) { _mm_setcsr(static_cast<unsigned>(modes)); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushModes = 1 << 24;
uint64_t float_modes() {
  uint64_t modes;
  asm volatile("mrs %0, fpcr" : "=r"(modes));
  return modes;
}
void set_float_modes(uint64_t modes) { asm volatile("msr fpcr, %0" : : "r"(modes)); }
#else
constexpr uint64_t kFlushModes = 0;
uint64_t float_modes() { return 0; }
void set_float_modes(uint64_t) {}
#endif

}  // namespace

FlushDenormals::FlushDenormals() : modes_before_(float_modes()) {
  set_float_modes(modes_before_ | kFlushModes);
}

FlushDenormals::~FlushDenormals() { set_float_modes(modes_before_); }

struct ThreadPool::Shared {
  std::atomic<bool> in_use{false}, closed{false};
  std::atomic<Index> unclaimed{0}, unfinished{0};
  std::atomic<uint64_t> multiply_adds{0};
  const Task* task = nullptr;  // this and the count hold while any task is unfinished
  Index count = 0;
  std::mutex mutex;
  std::condition_variable posted, finished;

  template <class Condition>
  void wait(std::condition_variable& signal, Condition holds) {
    const auto deadline = std::chrono::steady_clock::now() + kPollTime;
    while (!holds()) {
      if (std::chrono::steady_clock::now() > deadline) {
        std::unique_lock lock(mutex);
        return signal.wait(lock, holds);
      }
      std::this_thread::yield();
    }
  }

  void notify(std::condition_variable& signal) {
    // Or a waiter could miss the signal between its check and its sleep.
    mutex.lock();
    mutex.unlock();
    signal.notify_all();
  }

  void work(Index thread) {
    for (Index left = unclaimed; left > 0; left = unclaimed) {
      if (!unclaimed.compare_exchange_weak(left, left - 1)) continue;
      Worker worker{thread};
      (*task)(count - left, worker);
      multiply_adds += worker.multiply_adds;
      if (--unfinished == 0) notify(finished);
    }
  }

  void serve(Index thread) {
    FlushDenormals flush;
    while (!closed) {
      work(thread);
      wait(posted, [this] { return closed || unclaimed > 0; });
    }
  }
};

ThreadPool::ThreadPool(Index threads) : threads_(threads), shared_(std::make_shared<Shared>()) {
  // Detached, since a forked child has none of them to join.
  for (Index thread = 1; thread < threads; thread++) {
    std::thread(&Shared::serve, shared_, thread).detach();
  }
}

ThreadPool::~ThreadPool() {
  shared_->closed = true;
  shared_->notify(shared_->posted);
}

void ThreadPool::run(Index count, const Task& task) {
  Shared& shared = *shared_;
  if (threads_ == 1 || count <= 1 || shared.in_use.exchange(true)) {
    Worker worker{0};
    for (Index number = 0; number < count; number++) task(number, worker);
    shared.multiply_adds += worker.multiply_adds;
    return;
  }
  shared.task = &task;
  shared.count = count;
  shared.unfinished = count;
  shared.unclaimed = count;
  shared.notify(shared.posted);
  shared.work(0);
  shared.wait(shared.finished, [&] { return shared.unfinished == 0; });
  shared.in_use = false;
}

uint64_t ThreadPool::multiply_adds() const { return shared_->multiply_adds; }

}  // namespace glueq
