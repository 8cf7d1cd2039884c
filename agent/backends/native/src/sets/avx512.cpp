#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>
#define GLUEQ_HAS_AVX

GLUEQ_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl")
namespace glueq::avx512 {
constexpr Index kLanes = 16, kRegisters = 32;
#include "../all_kernels.h"
}  // namespace glueq::avx512
GLUEQ_END_TARGET
#endif
