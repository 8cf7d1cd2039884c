// Adam (Kingma and Ba 2015) in one pass, with AdamW's weight decay (Loshchilov and Hutter 2019).

inline void adam_part(float* __restrict parameter, const float* __restrict gradient,
                      float* __restrict mean, float* __restrict mean_square, Index size,
                      bool decays, const AdamStep& step) {
  const float step_size = step.learning_rate / (1 - std::pow(step.beta1, step.count));
  const float root_correction = 1 / std::sqrt(1 - std::pow(step.beta2, step.count));
  const float kept = 1 - decays * step.learning_rate * step.weight_decay, epsilon = step.epsilon;
  const float mean_share = 1 - step.beta1, beta2 = step.beta2, square_share = 1 - step.beta2;
  for (Index i = 0; i < size; i++) {
    mean[i] += mean_share * (gradient[i] - mean[i]);
    mean_square[i] = beta2 * mean_square[i] + square_share * gradient[i] * gradient[i];
    const float scale = __builtin_sqrtf(mean_square[i]) * root_correction + epsilon;
    parameter[i] = kept * parameter[i] - step_size * mean[i] / scale;
  }
}

inline void adam(const Context& context, const std::vector<AdamTensor>& tensors,
                 const AdamStep& step) {
  constexpr Index kTaskSize = 1 << 16;
  std::vector<AdamTensor> parts;
  for (const AdamTensor& each : tensors) {
    for (Index i = 0; i < each.size; i += kTaskSize) {
      parts.push_back({each.parameter + i, each.gradient + i, each.mean + i, each.mean_square + i,
                       std::min(kTaskSize, each.size - i), each.decays});
    }
  }
  context.pool.run(parts.size(), [&](Index number, Worker&) {
    const AdamTensor& part = parts[number];
    adam_part(part.parameter, part.gradient, part.mean, part.mean_square, part.size, part.decays,
              step);
  });
}
