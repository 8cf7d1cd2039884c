// Threads that share numbered tasks with their caller.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>

namespace glueq {

using Index = std::ptrdiff_t;

// The thread that a task runs on. Its index chooses scratch memory, and never affects a result.
struct Worker {
  Index index;
  uint64_t multiply_adds = 0;
};

class ThreadPool {
 public:
  using Task = std::function<void(Index number, Worker&)>;

  explicit ThreadPool(Index threads);  // the caller's included
  ~ThreadPool();
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  // Runs tasks 0 to count - 1, which must not throw. Whoever is free takes the next, so the pool
  // never waits for a thread that the emulator keeps from starting. A caller that finds the pool
  // in use runs all its tasks itself.
  void run(Index count, const Task& task);

  Index threads() const { return threads_; }
  uint64_t multiply_adds() const;  // in all its tasks' matrix products so far

 private:
  struct Shared;
  Index threads_;
  std::shared_ptr<Shared> shared_;
};

// While it lives, this thread treats denormals as zero. They are many times slower, and Adam's
// moments for an unused weight decay into them.
class FlushDenormals {
 public:
  FlushDenormals();
  ~FlushDenormals();

 private:
  uint64_t modes_before_;
};

}  // namespace glueq
