// The compiler's vector types, kLanes wide, and moving data with them.

#if defined(GLUEQ_EMULATE)  // unrolled and instrumented, the code takes minutes to compile
#define GLUEQ_UNROLL
#define GLUEQ_WHOLE
#else
#define GLUEQ_UNROLL _Pragma("GCC unroll 8")
// Compiled alone, with all that it calls inlined, so that its loops keep their values in registers.
#define GLUEQ_WHOLE __attribute__((noinline, flatten))
#endif
#define GLUEQ_INLINE inline __attribute__((always_inline))

using Vector = float __attribute__((vector_size(kLanes * sizeof(float))));
using Quad = float __attribute__((vector_size(4 * sizeof(float))));

// Unlike memcpy, this takes no value's address, so GCC keeps arrays of vectors in registers.
template <class Value>
struct __attribute__((packed, may_alias)) Unaligned {
  Value value;
};

template <class Value = Vector>
GLUEQ_INLINE Value load(const void* from) {
  return static_cast<const Unaligned<Value>*>(from)->value;
}

template <class Value>
GLUEQ_INLINE void store(void* to, Value value) {
  static_cast<Unaligned<Value>*>(to)->value = value;
}

GLUEQ_INLINE void add_to(float* to, Vector value) { store(to, load(to) + value); }

// NaN passes through, so that it reaches the loss.
template <class Value>
GLUEQ_INLINE Value relu(Value value) {
  return Value{} > value ? Value{} : value;
}

// `count` is whole vectors.
GLUEQ_INLINE void add(const float* from, Index count, float* to) {
  for (Index i = 0; i < count; i += kLanes) add_to(to + i, load(from + i));
}

// to[column][row] = from[row][column]
inline void transpose(const float* from, Index from_pitch, Index rows, Index columns, float* to,
                      Index to_pitch) {
  const Index whole_rows = rows / 4 * 4, whole_columns = columns / 4 * 4;
  for (Index column = 0; column < whole_columns; column += 4) {
    for (Index row = 0; row < whole_rows; row += 4) {
      Quad quads[4];
      GLUEQ_UNROLL for (int i = 0; i < 4; i++) {
        quads[i] = load<Quad>(from + (row + i) * from_pitch + column);
      }
      GLUEQ_UNROLL for (int twice = 0; twice < 2; twice++) {
        const Quad a = quads[0], b = quads[1], c = quads[2], d = quads[3];
        quads[0] = Quad{a[0], c[0], a[1], c[1]};
        quads[1] = Quad{a[2], c[2], a[3], c[3]};
        quads[2] = Quad{b[0], d[0], b[1], d[1]};
        quads[3] = Quad{b[2], d[2], b[3], d[3]};
      }
      GLUEQ_UNROLL for (int i = 0; i < 4; i++) store(to + (column + i) * to_pitch + row, quads[i]);
    }
  }
  for (Index row = 0; row < rows; row++) {
    for (Index column = row < whole_rows ? whole_columns : 0; column < columns; column++) {
      to[column * to_pitch + row] = from[row * from_pitch + column];
    }
  }
}
