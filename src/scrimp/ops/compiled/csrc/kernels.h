// All the kernels. Each .cpp file beside this one builds them for one instruction set.
#include "attention.h"
#include "packing.h"
#include "search.h"

// These are called before the CPU is known, so they use only what every x86-64 has.
#define ON_ANY_CPU __attribute__((target("arch=x86-64")))

EXPORT ON_ANY_CPU Size sources_checksum() { return SOURCES_CHECKSUM; }

EXPORT ON_ANY_CPU Size is_supported() {
  __builtin_cpu_init();
  const bool has_avx2 = __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma") &&
                        __builtin_cpu_supports("bmi2");
  const bool has_avx512 = __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx2 && (LANES == 8 || has_avx512);
}

EXPORT Size usual_threads() { return omp_get_max_threads(); }
