// Usage: selftest [PATH]...
// Runs every case on every path that works here, and fails if a named path is not among them.
// The digest of all results is the same on every platform.
#include <algorithm>
#include <cstdio>
#include <string>

#include "cpu.h"
#include "dispatch.h"
#include "trial.h"

namespace qtool::selftest {
namespace {

struct Case {
  const char* name;
  void (*run)(Trial&);
  unsigned seeds;
};

const Case kCases[] = {
    {"gemm", gemm, 200},
    {"conv", conv, 100},
    {"conv_3x3", conv_3x3, 12},
    {"depthwise", depthwise, 80},
    {"block_gemm", block_gemm, 120},
    {"convert", convert, 80},
    {"planar", planar, 30},
    {"dynamic_quantize", dynamic_quantize, 40},
    {"quantize_rows", quantize_rows, 40},
    {"binary", binary, 40},
    {"lookup", lookup, 10},
    {"pooling", pooling, 60},
    {"embedding", embedding, 20},
    {"activation", activation, 45},
    {"layer_norm", layer_norm, 40},
    {"softmax", softmax, 30},
    {"attention", attention, 30},
    {"cached_attention", cached_attention, 30},
    {"float_gemm", float_gemm, 20},
    {"recurrent", recurrent, 20},
    {"arithmetic", arithmetic, 30},
    {"pointwise", pointwise, 40},
    {"float_conv", float_conv, 40},
};

std::vector<Path> runnable_paths() {
  std::vector<Path> paths;
  for (Path path : compiled_paths()) {
#ifdef QTOOL_EMULATE
    path.supported |= detect_cpu().avx2;
#endif
    if (path.supported) paths.push_back(path);
  }
  return paths;
}

int run(const std::vector<std::string>& required) {
  const std::vector<Path> paths = runnable_paths();
  size_t failures = 0;
  for (const std::string& name : required) {
    if (std::any_of(paths.begin(), paths.end(), [&](Path p) { return name == p.name; })) continue;
    std::printf("FAILED: the %s path cannot run here\n", name.c_str());
    ++failures;
  }
  Pool alone(1), three(3);
  uint64_t digest = 14695981039346656037u;
  for (const Case& test : kCases) {
    for (unsigned seed = 0; seed < test.seeds; ++seed) {
      std::vector<uint32_t> expected;
      for (size_t i = 0; i < paths.size(); ++i) {
        Trial trial(*paths[i].isa, (seed + i) % 2 ? three : alone, seed, i == 0);
        test.run(trial);
        const std::vector<uint32_t> results = trial.results();
        if (i == 0) expected = results;
        if (results == expected && trial.mistakes() == 0) continue;
        std::printf("FAILED: %s, seed %u, on %s: differs from %s\n", test.name, seed, paths[i].name,
                    results == expected ? "the plain loops" : "the scalar path");
        ++failures;
      }
      for (const uint32_t value : expected) digest = (digest ^ value) * 1099511628211u;
    }
  }
  for (const Path& path : paths) std::printf("%s ", path.name);
  std::printf("- %u failures\ndigest %016llx\n", unsigned(failures), (unsigned long long)digest);
  return failures != 0;
}

}  // namespace
}  // namespace qtool::selftest

int main(int count, char** arguments) {
  return qtool::selftest::run({arguments + 1, arguments + count});
}
