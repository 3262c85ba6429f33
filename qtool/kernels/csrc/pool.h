// A thread pool whose caller is worker 0. Workers spin briefly between jobs, then sleep.
// It survives fork, and a caller that finds it busy does its job alone.
#pragma once

#include <atomic>
#include <memory>
#include <new>

#include "tasks.h"

namespace qtool {

// Uninitialised memory on a cache line's boundary.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(size_t bytes) { reserve(bytes); }

  // Growing loses the contents.
  void reserve(size_t bytes) {
    if (bytes <= size_) return;
    if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
    storage_.reset(new uint8_t[bytes + kLine]);
    size_ = bytes;
  }

  template <class T = uint8_t>
  T* as() const {
    const size_t skip = (kLine - reinterpret_cast<uintptr_t>(storage_.get()) % kLine) % kLine;
    return reinterpret_cast<T*>(storage_.get() + skip);
  }

 private:
  static constexpr size_t kLine = 64;
  std::unique_ptr<uint8_t[]> storage_;
  size_t size_ = 0;
};

class Pool {
 public:
  explicit Pool(size_t threads);
  ~Pool();
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;

  size_t threads() const { return threads_; }
  void run(size_t count, size_t scratch_bytes, Task task, const void* context);

 private:
  class Team;
  Team& team();

  const size_t threads_;
  std::atomic<Team*> team_;
};

}  // namespace qtool
