// Which of the compiled instruction sets this CPU runs.
#include <vector>

#include "api.h"

#if defined(__x86_64__)
#include <cpuid.h>
#elif defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace snugfit {

extern const Kernels portable, neon, avx2, avx2_vnni, avx512_bw, avx512, avx512_bf16;

static std::vector<Isa> detect() {
  std::vector<Isa> isas{{"portable", &portable}};
#if defined(__x86_64__)
  // The builtin also checks that the system saves the registers. Compilers differ in which
  // extensions it knows by name, so F16C and AVX-VNNI are read from CPUID.
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  const bool has_f16c = __get_cpuid(1, &eax, &ebx, &ecx, &edx) && (ecx >> 29 & 1);
  const bool has_avx_vnni = __get_cpuid_count(7, 1, &eax, &ebx, &ecx, &edx) && (eax >> 4 & 1);
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") && has_f16c;
  const bool has_avx512 = has_avx2 && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  const bool has_vnni = has_avx512 && __builtin_cpu_supports("avx512vnni");
  if (has_avx2) isas.push_back({"avx2", &avx2});
  if (has_avx2 && has_avx_vnni) isas.push_back({"avx2-vnni", &avx2_vnni});
  if (has_avx512) isas.push_back({"avx512-bw", &avx512_bw});
  if (has_vnni) isas.push_back({"avx512", &avx512});
  if (has_vnni && __builtin_cpu_supports("avx512bf16"))
    isas.push_back({"avx512-bf16", &avx512_bf16});
#elif defined(__aarch64__) && defined(__linux__)
  if (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) isas.push_back({"neon", &neon});
#elif defined(__aarch64__) && defined(__APPLE__)
  isas.push_back({"neon", &neon});  // every Apple chip for the Mac has the dot product
#endif
  isas.push_back({nullptr, nullptr});
  return isas;
}

const Isa* supported_isas() {
  static const std::vector<Isa> isas = detect();
  return isas.data();
}

}  // namespace snugfit
