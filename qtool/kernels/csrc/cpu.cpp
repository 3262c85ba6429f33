#include "cpu.h"

#include <cstddef>
#include <cstdint>

#if defined(__x86_64__) || (defined(_M_X64) && !defined(_M_ARM64EC))
#define QTOOL_X86_64
#elif defined(__aarch64__) || defined(_M_ARM64)
#define QTOOL_ARM_64
#endif

#if defined(_MSC_VER)
#include <intrin.h>
#elif defined(QTOOL_X86_64)
#include <cpuid.h>
#include <immintrin.h>
#elif defined(QTOOL_ARM_64) && defined(__clang__)
#include <arm_acle.h>
#endif

#if defined(__APPLE__)
#include <sys/sysctl.h>
#elif defined(QTOOL_ARM_64) && defined(_WIN32)
#include <windows.h>
#elif defined(QTOOL_ARM_64) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace qtool {
namespace {

[[maybe_unused]] constexpr bool has_all(uint64_t bits, uint64_t wanted) {
  return (bits & wanted) == wanted;
}

#ifdef __APPLE__
bool system_reports(const char* name) {
  int value = 0;
  size_t size = sizeof value;
  return sysctlbyname(name, &value, &size, nullptr, 0) == 0 && value != 0;
}
#endif

#ifdef QTOOL_X86_64
struct Leaf {
  unsigned eax, ebx, ecx, edx;
};

Leaf cpuid(int leaf, int part = 0) {
#ifdef _MSC_VER
  int r[4];
  __cpuidex(r, leaf, part);
  return {unsigned(r[0]), unsigned(r[1]), unsigned(r[2]), unsigned(r[3])};
#else
  Leaf r;
  __cpuid_count(leaf, part, r.eax, r.ebx, r.ecx, r.edx);
  return r;
#endif
}

// Which registers the system saves when it switches threads.
#if defined(__GNUC__) || defined(__clang__)
__attribute__((target("xsave")))
#endif
uint64_t saved_registers() { return uint64_t(_xgetbv(0)); }

bool system_saves_zmm() {
#ifdef __APPLE__
  return system_reports("hw.optional.avx512f");  // macOS enables them on first use
#else
  return has_all(saved_registers(), 0xE6);
#endif
}
#endif

}  // namespace

CpuFeatures detect_cpu() {
  CpuFeatures cpu{};
#if defined(QTOOL_X86_64)
  constexpr unsigned kFmaOsxsaveAvxF16c = 1u << 12 | 1u << 27 | 1u << 28 | 1u << 29;
  constexpr unsigned kAvx512Parts = 1u << 16 | 1u << 17 | 1u << 28 | 1u << 30 | 1u << 31;
  if (cpuid(0).eax < 7 || !has_all(cpuid(1).ecx, kFmaOsxsaveAvxF16c)) return cpu;
  const Leaf extended = cpuid(7);
  cpu.avx2 = has_all(saved_registers(), 6) && has_all(extended.ebx, 1u << 5);
  cpu.avxvnni = cpu.avx2 && extended.eax >= 1 && has_all(cpuid(7, 1).eax, 1u << 4);
  cpu.avx512 = cpu.avx2 && has_all(extended.ebx, kAvx512Parts) && system_saves_zmm();
  cpu.avx512vnni = cpu.avx512 && has_all(extended.ecx, 1u << 11);
#elif defined(QTOOL_ARM_64)
  cpu.neon = true;
#if defined(__APPLE__)
  cpu.dotprod = system_reports("hw.optional.arm.FEAT_DotProd");
  cpu.i8mm = system_reports("hw.optional.arm.FEAT_I8MM");
#elif defined(_WIN32)
  cpu.dotprod = IsProcessorFeaturePresent(PF_ARM_V82_DP_INSTRUCTIONS_AVAILABLE) != 0;
#ifdef PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE
  cpu.i8mm = IsProcessorFeaturePresent(PF_ARM_V82_I8MM_INSTRUCTIONS_AVAILABLE) != 0;
#endif
#elif defined(__linux__)
  constexpr unsigned kAsimdDp = 1u << 20, kI8mm = 1u << 13;  // older headers lack the names
  cpu.dotprod = has_all(getauxval(AT_HWCAP), kAsimdDp);
  cpu.i8mm = has_all(getauxval(AT_HWCAP2), kI8mm);
#endif
#endif
  return cpu;
}

void relax_cpu() {
#if defined(QTOOL_X86_64)
  _mm_pause();
#elif defined(QTOOL_ARM_64) && (defined(_MSC_VER) || defined(__clang__))
  __yield();
#endif
}

}  // namespace qtool
