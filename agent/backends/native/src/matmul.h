// Matrix products, in tiles whose sums stay in registers. Every layer's arithmetic ends up here.
//
// `Arithmetic::multiply_add(sums, left, right)` adds one broadcast element of the left matrix
// times a vector of the right one. Each element is 32 bits: a float, or a pair of bf16.

constexpr Index kTileVectors = kRegisters / 8;

// `tiles` tiles, one below the other.
template <class Arithmetic, int kRows, int kVectors>
void multiply_tiles(const Product& product, Index row, Index column, Index tiles) {
  const Index row_step = product.left_is_transposed ? 1 : product.left_pitch;
  const Index depth_step = product.left_is_transposed ? product.left_pitch : 1;
  const Index depth = product.depth, right_pitch = product.right_pitch,
              out_pitch = product.out_pitch;
  const bool accumulates = product.accumulates;
  const float* left = product.left + row * row_step;
  const float* right = product.right + column;
  float* out = product.out + row * out_pitch + column;

  for (; tiles > 0; tiles--, left += kRows * row_step, out += kRows * out_pitch) {
    Vector sums[kRows][kVectors];
    GLUEQ_UNROLL for (int r = 0; r < kRows; r++) {
      GLUEQ_UNROLL for (int v = 0; v < kVectors; v++) {
        sums[r][v] = accumulates ? load(out + r * out_pitch + v * kLanes) : Vector{};
      }
    }
    Index k = 0;
    do {
      GLUEQ_UNROLL for (int r = 0; r < kRows; r++) {
        GLUEQ_UNROLL for (int v = 0; v < kVectors; v++) {
          sums[r][v] = Arithmetic::multiply_add(sums[r][v], left + k * depth_step + r * row_step,
                                                right + k * right_pitch + v * kLanes);
        }
      }
    } while (++k < depth);
    GLUEQ_UNROLL for (int r = 0; r < kRows; r++) {
      GLUEQ_UNROLL for (int v = 0; v < kVectors; v++) {
        store(out + r * out_pitch + v * kLanes, sums[r][v]);
      }
    }
  }
}

// All the rows of `kVectors` vectors of columns.
template <class Arithmetic, int kVectors>
void multiply_panel(const Product& product, Index column) {
  // Two tiles of four keep the processor busier than one of six and one of two.
  const Index rows = product.rows, sixes = rows / 6 - (rows > 6 && rows % 6 == 2);
  const Index fours = (rows - 6 * sixes) / 4, done = 6 * sixes + 4 * fours;
  if (sixes) multiply_tiles<Arithmetic, 6, kVectors>(product, 0, column, sixes);
  if (fours) multiply_tiles<Arithmetic, 4, kVectors>(product, 6 * sixes, column, fours);
  if (rows - done >= 2) multiply_tiles<Arithmetic, 2, kVectors>(product, done, column, 1);
  if (rows % 2) multiply_tiles<Arithmetic, 1, kVectors>(product, rows - 1, column, 1);
}

// The columns from `column` on, which are whole vectors.
template <class Arithmetic, int kVectors = kTileVectors>
void multiply_panels(const Product& product, Index column = 0) {
  for (; column + kVectors * kLanes <= product.columns; column += kVectors * kLanes) {
    multiply_panel<Arithmetic, kVectors>(product, column);
  }
  if constexpr (kVectors > 1) multiply_panels<Arithmetic, kVectors / 2>(product, column);
}

// Calls `multiply_vectors` on parts whose columns are whole vectors. The last may overlap.
template <class Function>
GLUEQ_INLINE void in_whole_vectors(Product product, Function multiply_vectors) {
  const Index columns = product.columns;
  product.columns = columns / kLanes * kLanes;
  multiply_vectors(product);
  if (product.columns == columns) return;
  product.right += columns - kLanes;
  product.out += columns - kLanes;
  product.columns = kLanes;
  multiply_vectors(product);
}

struct Fp32 {
  static GLUEQ_INLINE Vector multiply_add(Vector sums, const float* left, const float* right) {
    return sums + *left * load(right);
  }
};

inline void multiply_in_fp32(const Product& product) {
  in_whole_vectors(product, [](const Product& part) { multiply_panels<Fp32>(part); });
}

GLUEQ_INLINE void run_product(Multiply multiply, Worker& worker, const Product& product) {
  worker.multiply_adds += product.rows * product.columns * product.depth;
  multiply(product);
}
