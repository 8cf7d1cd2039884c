// A dense layer. Its weights are far larger than a batch, so each product reads them where they
// lie.

constexpr Index kSlabSamples = 32;  // that one sweep of the weights serves
constexpr Index kTaskUnits = 24, kTaskFeatures = 128;

inline Multiply multiply_for(const Context& context, const Dense& layer) {
  return layer.is_output ? multiply_in_fp32 : context.multiply;
}

// outputᵀ = weight × inputᵀ
inline void dense_forward(const Context& context, const Dense& layer, float* output) {
  const Index units = layer.units, features = layer.features;
  const Index slabs = ceil_div(layer.batch, kSlabSamples), tasks = ceil_div(units, kTaskUnits);
  const Index width = round_up(std::min(layer.batch, kSlabSamples), kLanes);
  const auto samples_in = [&](Index slab) { return std::min(width, layer.batch - slab * width); };
  const Buffer inputs(slabs * features * width);
  context.pool.run(slabs, [&](Index slab, Worker&) {
    float* transposed = inputs.get() + slab * features * width;
    if (samples_in(slab) < width) std::fill_n(transposed, features * width, 0.0f);
    transpose(layer.input + slab * width * features, features, samples_in(slab), features,
              transposed, width);
  });
  context.pool.run(slabs * tasks, [&](Index number, Worker& worker) {
    const Index slab = number / tasks, unit = number % tasks * kTaskUnits;
    const Index count = std::min(kTaskUnits, units - unit);
    constexpr Index kFeaturesAtOnce = 128;  // their inputs then stay in the first-level cache
    alignas(64) float sums[kTaskUnits * kSlabSamples];
    for (Index i = 0; i < count; i++) std::fill_n(sums + i * width, width, layer.bias[unit + i]);
    for (Index feature = 0; feature < features; feature += kFeaturesAtOnce) {
      run_product(multiply_for(context, layer), worker,
                  {count, width, std::min(kFeaturesAtOnce, features - feature),
                   layer.weight + unit * features + feature, features,
                   inputs.get() + (slab * features + feature) * width, width, sums, width,
                   /*left_is_transposed=*/false, /*accumulates=*/true});
    }
    transpose(sums, width, count, samples_in(slab),
              layer.preactivations + slab * width * units + unit, units);
  });
  if (layer.is_output) {
    std::copy_n(layer.preactivations, layer.batch * units, output);
    return;
  }
  for (Index sample = 0; sample < layer.batch; sample++) {
    float* values = layer.preactivations + sample * units;
    layer.inverse_deviations[sample] = layer.layer_norm ? layer_norm(values, units, units) : 1;
    for (Index i = 0; i < units; i++) output[sample * units + i] = relu(values[i]);
  }
}

inline void dense_backward(const Context& context, const Dense& layer, const float* of_output,
                           float* of_input, const LayerGradient& gradient) {
  const Index units = layer.units, features = layer.features, batch = layer.batch;
  // Rows a power of two apart would compete for one set of the cache.
  const Index pitch = units + kLineFloats;
  const Buffer of_affine(batch * pitch);
  std::fill_n(gradient.bias, units, 0.0f);
  for (Index sample = 0; sample < batch; sample++) {
    float* row = of_affine.get() + sample * pitch;
    std::copy_n(of_output + sample * units, units, row);
    if (!layer.is_output) {
      activation_backward(row, layer.preactivations + sample * units, units, units,
                          layer.layer_norm, layer.inverse_deviations[sample]);
    }
    for (Index i = 0; i < units; i++) gradient.bias[i] += row[i];
  }

  // The last of these takes the odd features too, so that it has at least a vector of them.
  const Index input_tasks = of_input ? std::max<Index>(features / kTaskFeatures, 1) : 0;
  context.pool.run(input_tasks + ceil_div(units, kTaskUnits), [&](Index number, Worker& worker) {
    if (number < input_tasks) {
      const Index feature = number * kTaskFeatures;
      const Index count = number + 1 < input_tasks ? kTaskFeatures : features - feature;
      run_product(multiply_for(context, layer), worker,
                  {batch, count, units, of_affine.get(), pitch, layer.weight + feature, features,
                   of_input + feature, features});
    } else {
      const Index unit = (number - input_tasks) * kTaskUnits;
      run_product(multiply_for(context, layer), worker,
                  {std::min(kTaskUnits, units - unit), features, batch, of_affine.get() + unit,
                   pitch, layer.input, features, gradient.weight + unit * features, features,
                   /*left_is_transposed=*/true});
    }
  });
}
