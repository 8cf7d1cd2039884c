#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define GLUEQ_HAS_AVX

GLUEQ_BEGIN_TARGET("avx2,fma")
namespace glueq::avx2 {
constexpr Index kLanes = 8, kRegisters = 16;
#include "../all_kernels.h"
}  // namespace glueq::avx2
GLUEQ_END_TARGET
#endif
