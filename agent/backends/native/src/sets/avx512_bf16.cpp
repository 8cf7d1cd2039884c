// AVX-512's kernels with another matrix product: its operands are rounded to bf16, its sums fp32.
#include "../kernels.h"

#if defined(__x86_64__)
#include <immintrin.h>

GLUEQ_BEGIN_TARGET("avx2,fma,avx512f,avx512bw,avx512dq,avx512vl,avx512bf16")
namespace glueq::avx512_bf16 {
constexpr Index kLanes = 16, kRegisters = 32;
#include "../vectors.h"
#include "../matmul.h"

using Pairs = uint32_t __attribute__((vector_size(sizeof(Vector))));

// The most that is converted at once, to stay in the first-level cache.
constexpr Index kBlockRows = 48, kBlockColumns = kTileVectors * kLanes, kBlockPairs = 64;

struct Bf16 {
  static GLUEQ_INLINE Vector multiply_add(Vector sums, const float* left, const float* right) {
    const Pairs lefts = Pairs{} + load<uint32_t>(left), rights = load<Pairs>(right);
#if defined(GLUEQ_EMULATE)
    const Pairs halves[] = {lefts << 16, rights << 16, lefts & 0xFFFF0000, rights & 0xFFFF0000};
    return sums + load(halves) * load(halves + 1) + load(halves + 2) * load(halves + 3);
#else
    return _mm512_dpbf16_ps(sums, load<__m512bh>(&lefts), load<__m512bh>(&rights));
#endif
  }
};

// In the upper half of the result, to the nearest. A NaN's bits could carry over into zero's.
template <class Bits, class Value>
GLUEQ_INLINE Bits rounded(Value value) {
  return value == value ? load<Bits>(&value) + 0x8000 : Bits{} + 0x7FC00000;
}

template <class Bits, class Value>
GLUEQ_INLINE void pair_at(Index i, const float* first, const float* second, float* pairs) {
  const Bits upper = second ? rounded<Bits>(load<Value>(second + i)) & 0xFFFF0000 : Bits{};
  store(pairs + i, upper | rounded<Bits>(load<Value>(first + i)) >> 16);
}

// Without `second`, each is paired with zero.
inline void pair(const float* first, const float* second, Index count, float* pairs) {
  if (count < kLanes) {
    for (Index i = 0; i < count; i++) pair_at<uint32_t, float>(i, first, second, pairs);
    return;
  }
  for (Index i = 0; i < count; i += kLanes) {
    pair_at<Pairs, Vector>(std::min(i, count - kLanes), first, second, pairs);
  }
}

// [depth][count] -> [half][count]. The instruction sums two products at once, and any two will do:
// pairing k with k + half, not with its neighbour, needs no shuffles.
inline void pair_rows(const float* from, Index pitch, Index depth, Index count, float* pairs) {
  for (Index k = 0, half = ceil_div(depth, 2); k < half; k++) {
    const float* second = k + half < depth ? from + (k + half) * pitch : nullptr;
    pair(from + k * pitch, second, count, pairs + k * count);
  }
}

// [count][depth] -> [count][half]
inline void pair_columns(const float* from, Index pitch, Index depth, Index count, float* pairs) {
  for (Index i = 0, half = ceil_div(depth, 2); i < count; i++) {
    const float* row = from + i * pitch;
    pair(row, row + half, depth / 2, pairs + i * half);
    if (depth % 2) pair(row + half - 1, nullptr, 1, pairs + i * half + half - 1);
  }
}

inline void multiply_blocks(const Product& whole) {
  alignas(64) float left[kBlockRows * kBlockPairs], right[kBlockPairs * kBlockColumns];
  const bool is_transposed = whole.left_is_transposed;
  const Index pitch = whole.left_pitch;
  for (Index row = 0; row < whole.rows; row += kBlockRows) {
    const Index rows = std::min(kBlockRows, whole.rows - row);
    for (Index k = 0; k < whole.depth; k += 2 * kBlockPairs) {
      const Index depth = std::min(2 * kBlockPairs, whole.depth - k), half = ceil_div(depth, 2);
      if (is_transposed) {
        pair_rows(whole.left + k * pitch + row, pitch, depth, rows, left);
      } else {
        pair_columns(whole.left + row * pitch + k, pitch, depth, rows, left);
      }
      for (Index column = 0; column < whole.columns; column += kBlockColumns) {
        const Index columns = std::min(kBlockColumns, whole.columns - column);
        pair_rows(whole.right + k * whole.right_pitch + column, whole.right_pitch, depth, columns,
                  right);
        multiply_panels<Bf16>({rows, columns, half, left, is_transposed ? rows : half, right,
                               columns, whole.out + row * whole.out_pitch + column, whole.out_pitch,
                               is_transposed, whole.accumulates || k > 0});
      }
    }
  }
}

void multiply_in_bf16(const Product& product) { in_whole_vectors(product, multiply_blocks); }

}  // namespace glueq::avx512_bf16
GLUEQ_END_TARGET
#endif
