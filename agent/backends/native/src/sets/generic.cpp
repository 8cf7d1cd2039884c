// For any processor: NEON on Arm, and SSE2 on an x86 without AVX2.
#include "../kernels.h"

namespace glueq::generic {
#if defined(__aarch64__)
constexpr Index kLanes = 4, kRegisters = 32;
#else
constexpr Index kLanes = 4, kRegisters = 16;
#endif
#include "../all_kernels.h"
}  // namespace glueq::generic
