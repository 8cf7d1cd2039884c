// Winograd's minimal filtering (Lavin and Gray 2016), in two dimensions.
//
// A tile of outputs is Aᵀ[(G w Gᵀ) ⊙ (Bᵀ x B)]A. The elementwise product, summed over channels, is
// one matrix product for each *point* of the tile. Gradients go through the transposed matrices.

// F(3, 2): 16 multiplications for 36.
struct TwoTaps {
  static constexpr int kTaps = 2, kOutputs = 3, kPoints = 4;
  static constexpr bool kBearsBf16 = true;
  static constexpr float kInput[4][4] = {{1, 0, -1, 0}, {0, 1, 1, 0}, {0, -1, 1, 0}, {0, -1, 0, 1}};
  static constexpr float kWeight[4][2] = {{1, 0}, {0.5f, 0.5f}, {0.5f, -0.5f}, {0, 1}};
  static constexpr float kOutput[3][4] = {{1, 1, 1, 0}, {0, 1, -1, 0}, {0, 1, 1, 1}};
};

// F(4, 3): 36 multiplications for 144. It magnifies rounding about tenfold.
struct ThreeTaps {
  static constexpr int kTaps = 3, kOutputs = 4, kPoints = 6;
  static constexpr bool kBearsBf16 = false;
  static constexpr float kInput[6][6] = {{4, 0, -5, 0, 1, 0},  {0, -4, -4, 1, 1, 0},
                                         {0, 4, -4, -1, 1, 0}, {0, -2, -1, 2, 1, 0},
                                         {0, 2, -1, -2, 1, 0}, {0, 4, 0, -5, 0, 1}};
  static constexpr float kWeight[6][3] = {{1 / 4.f, 0, 0},
                                          {-1 / 6.f, -1 / 6.f, -1 / 6.f},
                                          {-1 / 6.f, 1 / 6.f, -1 / 6.f},
                                          {1 / 24.f, 1 / 12.f, 1 / 6.f},
                                          {1 / 24.f, -1 / 12.f, 1 / 6.f},
                                          {0, 0, 1}};
  static constexpr float kOutput[4][6] = {
      {1, 1, 1, 1, 1, 0}, {0, 1, -1, 2, -2, 0}, {0, 1, 1, 4, 4, 0}, {0, 1, -1, 8, -8, 1}};
};

// One row of the matrix, or one column, times `values`. Unrolled, the zeros and ones cost nothing.
template <bool kTransposed, int kRows, int kColumns, int kSize>
GLUEQ_INLINE Vector combine(const float (&matrix)[kRows][kColumns], int line,
                            const Vector (&values)[kSize]) {
  Vector total = -Vector{};  // adding to -0 changes nothing, so the compiler drops it
  GLUEQ_UNROLL for (int i = 0; i < kSize; i++) {
    const float factor = kTransposed ? matrix[i][line] : matrix[line][i];
    if (factor != 0) total += factor * values[i];
  }
  return total;
}

// M x Mᵀ or Mᵀ x M, where x[i][j] is `read(i, j)`. The result goes to `write(i, j, value)`.
template <bool kTransposed, int kRows, int kColumns, class Read, class Write>
GLUEQ_INLINE void transform(const float (&matrix)[kRows][kColumns], Read read, Write write) {
  constexpr int kFrom = kTransposed ? kRows : kColumns, kTo = kTransposed ? kColumns : kRows;
  Vector halfway[kTo][kFrom];
  GLUEQ_UNROLL for (int j = 0; j < kFrom; j++) {
    Vector column[kFrom];
    GLUEQ_UNROLL for (int i = 0; i < kFrom; i++) column[i] = read(i, j);
    GLUEQ_UNROLL for (int i = 0; i < kTo; i++) {
      halfway[i][j] = combine<kTransposed>(matrix, i, column);
    }
  }
  GLUEQ_UNROLL for (int i = 0; i < kTo; i++) {
    GLUEQ_UNROLL for (int j = 0; j < kTo; j++) {
      write(i, j, combine<kTransposed>(matrix, j, halfway[i]));
    }
  }
}
