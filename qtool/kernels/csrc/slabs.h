// Memory for packed weights, in slabs that the system may back with huge pages. A single token
// reads every weight once, and with small pages much of its time goes on finding their addresses.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>

namespace qtool {

class Slabs {
 public:
  // Uninitialised, on a cache line's boundary. A slab is freed with the last of its parts.
  // Only one thread may call it at a time.
  std::shared_ptr<uint8_t> take(size_t bytes);

 private:
  struct Slab;
  std::weak_ptr<Slab> open_;
};

}  // namespace qtool
