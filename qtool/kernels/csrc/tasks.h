// What drivers see of the thread pool. Declarations only, like jobs.h.
#pragma once

#include <cstddef>
#include <cstdint>

namespace qtool {

class Pool;

struct Worker {
  size_t index;      // below thread_count()
  uint8_t* scratch;  // aligned to 64 bytes; keeps its contents from one task of a job to the next
  size_t holds;      // for the job to note what the scratch holds; kNothing at first
};

constexpr size_t kNothing = ~size_t{0};

using Task = void (*)(const void* context, size_t task, Worker& worker);

size_t thread_count(const Pool& pool);

// Runs tasks 0 to count - 1. Each thread starts on its own run of consecutive tasks, then helps
// the others from their far ends. Tasks must not throw.
void run_tasks(Pool& pool, size_t count, size_t scratch_bytes, Task task, const void* context);

}  // namespace qtool
