// The one table of instruction sets.
#pragma once

#include <vector>

#include "jobs.h"

namespace qtool {

struct Path {
  const char* name;
  const Isa* isa;
  bool supported;  // by this CPU and operating system
};

// Every path that was compiled, slowest first.
std::vector<Path> compiled_paths();

}  // namespace qtool
