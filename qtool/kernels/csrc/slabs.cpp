#include "slabs.h"

#include <algorithm>

#include "pool.h"

#ifdef __linux__
#include <sys/mman.h>
#endif

namespace qtool {
namespace {

constexpr size_t kLine = 64, kHugePage = size_t{1} << 21, kSlabBytes = 16 * kHugePage;

}  // namespace

// Pages that are never written take no memory.
struct Slabs::Slab {
  explicit Slab(size_t bytes) : size(bytes), memory(bytes + kHugePage), start(memory.as()) {
    start += (kHugePage - reinterpret_cast<uintptr_t>(start) % kHugePage) % kHugePage;
#ifdef MADV_HUGEPAGE
    madvise(start, size, MADV_HUGEPAGE);  // only advice, so a refusal does no harm
#endif
  }

  size_t size, used = 0;
  Buffer memory;
  uint8_t* start;
};

std::shared_ptr<uint8_t> Slabs::take(size_t bytes) {
  if (bytes > PTRDIFF_MAX) throw std::bad_alloc();
  bytes = (bytes + kLine - 1) / kLine * kLine;
  std::shared_ptr<Slab> slab = open_.lock();
  if (!slab || slab->size - slab->used < bytes) {
    open_ = slab = std::make_shared<Slab>(std::max(bytes, kSlabBytes));
  }
  uint8_t* part = slab->start + slab->used;
  slab->used += bytes;
  return {slab, part};
}

}  // namespace qtool
