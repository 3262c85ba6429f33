#include "pool.h"

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <thread>
#include <vector>

#include "cpu.h"

#ifndef _WIN32
#include <pthread.h>
#endif

namespace qtool {
namespace {

// Long enough to bridge the interpreter's work between two kernels or two runs.
constexpr std::chrono::microseconds kSpinTime{500};
constexpr unsigned kSpinsPerYield = 256;

std::atomic<unsigned> forks{0};

void count_forks() {
#ifndef _WIN32
  [[maybe_unused]] static const int once = pthread_atfork(nullptr, nullptr, [] { ++forks; });
#endif
}

// One thread's share of a job.
struct Share {
  std::atomic<uint64_t> range{0};  // first task in the low half, end in the high half
  Buffer scratch;
  char keep_apart[128];  // from the next share's cache line

  bool take(bool from_front, size_t& task) {
    uint64_t seen = range.load(std::memory_order_relaxed);
    for (;;) {
      const uint64_t first = seen & UINT32_MAX, end = seen >> 32;
      if (first >= end) return false;
      const uint64_t rest = from_front ? seen + 1 : seen - (uint64_t{1} << 32);
      task = size_t(from_front ? first : end - 1);
      if (range.compare_exchange_weak(seen, rest, std::memory_order_relaxed)) return true;
    }
  }
};

}  // namespace

// The threads of one process. A forked child abandons its copy, whose locks may be held.
class Pool::Team {
 public:
  explicit Team(size_t threads) : shares_(threads) {}

  ~Team() {
    stopping_ = true;
    announce();
    for (std::thread& thread : threads_) thread.join();
  }

  bool inherited() const { return born_ != forks.load(std::memory_order_relaxed); }

  void run(size_t count, size_t scratch_bytes, Task task, const void* context) {
    if (count == 1 || shares_.size() == 1 || busy_.exchange(true, std::memory_order_acquire)) {
      return run_alone(count, scratch_bytes, task, context);
    }
    const auto release = [](std::atomic<bool>* busy) { busy->store(false); };
    const std::unique_ptr<std::atomic<bool>, decltype(release)> owner(&busy_, release);
    if (!started_) start();
    task_ = task;
    context_ = context;
    sharers_ = std::min(count, threads_.size() + 1);
    for (size_t i = 0; i < sharers_; ++i) {
      shares_[i].scratch.reserve(scratch_bytes);
      const uint64_t first = uint64_t{count} * i / sharers_;
      const uint64_t end = uint64_t{count} * (i + 1) / sharers_;
      shares_[i].range.store(first | end << 32, std::memory_order_relaxed);
    }
    door_.fetch_add(kOpen);
    announce();
    work(0);
    // Only workers that came in are waited for, so one that is not scheduled delays nothing.
    door_.fetch_sub(kOpen);
    for (unsigned spins = 1; door_.load() != 0; ++spins) wait_a_little(spins);
  }

 private:
  static constexpr unsigned kOpen = 1u << 30;

  static void wait_a_little(unsigned spins) {
    if (spins % kSpinsPerYield == 0) std::this_thread::yield();
    relax_cpu();
  }

  void start() {
    started_ = true;
    try {
      for (size_t i = 1; i < shares_.size(); ++i) threads_.emplace_back([this, i] { serve(i); });
    } catch (const std::system_error&) {
      // The system has no more threads to give: work with those there are.
    }
  }

  void announce() {
    ++jobs_;
    if (sleepers_.load() == 0) return;
    const std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }

  void await_job(unsigned seen) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    for (unsigned spins = 1; jobs_.load() == seen; ++spins) {
      wait_a_little(spins);
      if (spins % kSpinsPerYield == 0 && std::chrono::steady_clock::now() > deadline) {
        std::unique_lock<std::mutex> lock(mutex_);
        ++sleepers_;
        wake_.wait(lock, [&] { return jobs_.load() != seen; });
        --sleepers_;
      }
    }
  }

  void serve(size_t index) {
    for (;;) {
      const unsigned seen = jobs_.load();
      if (stopping_) return;
      if ((door_.fetch_add(1) & kOpen) && index < sharers_) work(index);
      door_.fetch_sub(1);
      await_job(seen);
    }
  }

  void work(size_t index) {
    Worker worker{index, shares_[index].scratch.as(), kNothing};
    for (size_t i = 0; i < sharers_; ++i) {
      Share& share = shares_[(index + i) % sharers_];
      for (size_t task; share.take(i == 0, task);) task_(context_, task, worker);
    }
  }

  void run_alone(size_t count, size_t scratch_bytes, Task task, const void* context) {
    if (scratch_bytes == 0) {  // for a short row, the locks below would cost more than the work
      Worker worker{0, nullptr, kNothing};
      for (size_t i = 0; i < count; ++i) task(context, i, worker);
      return;
    }
    Buffer scratch;
    if (const std::lock_guard<std::mutex> lock(mutex_); !spare_.empty()) {
      scratch = std::move(spare_.back());
      spare_.pop_back();
    }
    scratch.reserve(scratch_bytes);
    Worker worker{0, scratch.as(), kNothing};
    for (size_t i = 0; i < count; ++i) task(context, i, worker);
    const std::lock_guard<std::mutex> lock(mutex_);
    spare_.push_back(std::move(scratch));
  }

  const unsigned born_ = forks.load();
  std::vector<Share> shares_;
  std::vector<std::thread> threads_;
  std::vector<Buffer> spare_;
  std::mutex mutex_;
  std::condition_variable wake_;
  bool started_ = false;
  std::atomic<bool> busy_{false}, stopping_{false};
  std::atomic<unsigned> jobs_{0}, sleepers_{0};
  std::atomic<unsigned> door_{0};  // kOpen while a job takes workers, plus the workers inside
  Task task_ = nullptr;
  const void* context_ = nullptr;
  size_t sharers_ = 0;
};

Pool::Pool(size_t threads) : threads_(std::max<size_t>(threads, 1)), team_(new Team(threads_)) {
  count_forks();
}

Pool::~Pool() {
  if (Team* own = team_.load(); !own->inherited()) delete own;
}

Pool::Team& Pool::team() {
  Team* current = team_.load();
  if (!current->inherited()) return *current;
  auto fresh = std::make_unique<Team>(threads_);
  return team_.compare_exchange_strong(current, fresh.get()) ? *fresh.release() : *current;
}

void Pool::run(size_t count, size_t scratch_bytes, Task task, const void* context) {
  if (count > UINT32_MAX) throw std::length_error("The tensor is too large for the kernels.");
  if (count > 0) team().run(count, scratch_bytes, task, context);
}

size_t thread_count(const Pool& pool) { return pool.threads(); }

void run_tasks(Pool& pool, size_t count, size_t scratch_bytes, Task task, const void* context) {
  pool.run(count, scratch_bytes, task, context);
}

}  // namespace qtool
