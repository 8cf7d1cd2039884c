// LayerNorm, without weights of its own, and the gradient through it and the ReLU that follows.
//
// Each takes one sample's `size` values, of which `count` are real. The rest pad its channels to
// whole vectors: they arrive as zeros, and whatever they become meets only weights of zero.

constexpr float kLayerNormEpsilon = 1e-5f;  // torch's default

// `term(i, zero)` gives the terms at i, as a vector or a float like `zero`.
template <class Term>
GLUEQ_INLINE float sum(Index size, Term term) {
  Vector sums[4] = {};  // several, so that no addition waits for the last
  Index i = 0;
  for (; i + 4 * kLanes <= size; i += 4 * kLanes) {
    GLUEQ_UNROLL for (int v = 0; v < 4; v++) sums[v] += term(i + v * kLanes, Vector{});
  }
  const Vector lanes = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  float total = 0;
  for (int lane = 0; lane < kLanes; lane++) total += lanes[lane];
  for (; i < size; i++) total += term(i, 0.0f);
  return total;
}

// In place. Returns the inverse of the standard deviation.
inline float layer_norm(float* values, Index size, Index count) {
  const auto value = [&](Index i, auto zero) { return load<decltype(zero)>(values + i); };
  const float mean = sum(size, value) / count;
  const auto square = [&](Index i, auto zero) {
    const auto offset = value(i, zero) - mean;
    return offset * offset;
  };
  const float squares = sum(size, square) - (size - count) * mean * mean;
  // An overflow must stop the run, not silence the layer.
  const float variance = std::isinf(squares) ? NAN : relu(squares) / count;
  const float inverse_deviation = 1 / std::sqrt(variance + kLayerNormEpsilon);
  for (Index i = 0; i < size; i++) values[i] = (values[i] - mean) * inverse_deviation;
  return inverse_deviation;
}

// In place: from the gradient of the ReLU's output to that of the layer's affine part.
inline void activation_backward(float* __restrict gradient, const float* __restrict preactivations,
                                Index size, Index count, bool has_layer_norm,
                                float inverse_deviation) {
  const auto pass = [=](Index i, auto zero) {
    using Value = decltype(zero);
    const Value arriving = load<Value>(gradient + i);
    const Value passed = load<Value>(preactivations + i) <= zero ? zero : arriving;
    store(gradient + i, passed);
    return passed;
  };
  const float mean = sum(size, pass) / count;
  if (!has_layer_norm) return;
  const auto product = [=](Index i, auto zero) {
    return load<decltype(zero)>(gradient + i) * load<decltype(zero)>(preactivations + i);
  };
  const float slope = sum(size, product) / count;
  for (Index i = 0; i < size; i++) {
    gradient[i] = (gradient[i] - mean - slope * preactivations[i]) * inverse_deviation;
  }
}
