// A batch's way through all the convolutions, and back.
//
// A task takes a group of samples through every layer while they are in its core's cache. The
// groups, and the order in which anything is summed, depend on the batch alone, so any number of
// threads gives the same bits.

class Convolutions final : public ConvolutionPass {
 public:
  Convolutions(const Context& context, const Frames& frames, const std::vector<Convolution>& layers,
               bool for_backward)
      : pool_(context.pool),
        batch_(frames.batch),
        for_backward_(for_backward),
        first_(frames, layers[0], context) {
    // Without a backward pass, a thread's next group reuses the memory of its last.
    const Index slots = for_backward ? batch_ : pool_.threads() * kGroupSamples;
    for (const Convolution& shape : layers) {
      Layer& layer = layers_.emplace_back(shape);
      layer.bias = Buffer::zeros(layer.filters);
      std::copy_n(shape.bias, shape.filters, layer.bias.get());
      layer.preactivations = Buffer(slots * layer.map_size);
      layer.inverse_deviations = Buffer::zeros(slots);
      largest_map_ = std::max(largest_map_, layer.map_size);
      if (layers_.size() == 1) continue;
      layer.inner = std::make_unique<InnerLayer>(shape, context);
      layer.inputs = Tiles(*layer.inner, slots, layer.inner->depth);
    }
  }

  void forward(float* features) override {
    const Index depth = layers_.size();
    std::vector<Tiles> weights(depth), outputs(depth);
    for (Index l = 1; l < depth; l++) {
      weights[l] = Tiles::for_weights(*layers_[l].inner);
      outputs[l] = Tiles(*layers_[l].inner, pool_.threads() * kGroupSamples, layers_[l].filters);
    }
    pool_.run(depth, [&](Index l, Worker& worker) {
      if (l == 0) return first_.prepare(layers_[0].bias.get(), worker);
      layers_[l].inner->transform_weights(false, weights[l].from(0));
    });
    pool_.run(groups(), [&](Index group, Worker& worker) {
      forward_group(group, weights, outputs, features, worker);
    });
  }

  void backward(const float* of_features, Index lowest,
                const std::vector<LayerGradient>& gradients) override {
    const Index depth = layers_.size(), lowest_inner = std::max<Index>(lowest, 1);
    Backward pass{of_features, lowest, std::vector<LayerBackward>(depth),
                  Buffer(pool_.threads() * largest_map_), Buffer(groups() * first_.sums_size())};
    std::vector<std::pair<Index, Index>> points;  // of every layer
    for (Index l = lowest; l < depth; l++) {
      LayerBackward& own = pass.layers[l];
      own.of_bias = Buffer::zeros(groups() * layers_[l].filters);
      if (l == 0) continue;
      const InnerLayer& inner = *layers_[l].inner;
      own.weights = Tiles::for_weights(inner);
      own.of_outputs = Tiles(inner, batch_, inner.filters);
      own.of_inputs = Tiles(inner, pool_.threads() * kGroupSamples, inner.depth);
      for (Index point = 0; point < inner.points; point++) points.emplace_back(l, point);
    }

    pool_.run(depth - lowest - 1, [&](Index number, Worker&) {
      const Index l = lowest + 1 + number;
      layers_[l].inner->transform_weights(true, pass.layers[l].weights.from(0));
    });
    pool_.run(groups(), [&](Index group, Worker& worker) { backward_group(group, pass, worker); });
    pool_.run(1 + points.size(), [&](Index number, Worker& worker) {
      if (number > 0) {
        const auto [l, point] = points[number - 1];
        multiply_weight_gradient(layers_[l], point, pass.layers[l], worker);
      } else if (lowest == 0) {
        float* sums = sum_groups(pass.first_sums.get(), first_.sums_size());
        first_.write_weight_gradient(sums, gradients[0].weight, worker);
      }
    });
    pool_.run(depth - lowest_inner, [&](Index number, Worker&) {
      const Index l = lowest_inner + number;
      layers_[l].inner->write_weight_gradient(pass.layers[l].weights.from(0), gradients[l].weight);
    });
    for (Index l = lowest; l < depth; l++) {
      std::copy_n(sum_groups(pass.layers[l].of_bias.get(), layers_[l].filters),
                  layers_[l].shape.filters, gradients[l].bias);
    }
  }

 private:
  static constexpr Index kGroupSamples = 4;

  struct Layer {
    explicit Layer(const Convolution& of)
        : shape(of), filters(round_up(of.filters, kLanes)), map_size(of.pixels() * filters) {}

    Index outputs() const { return shape.pixels() * shape.filters; }
    float* map(Index slot) const { return preactivations.get() + slot * map_size; }

    Convolution shape;
    Index filters, map_size;  // padded
    Buffer bias, preactivations, inverse_deviations;
    std::unique_ptr<InnerLayer> inner;  // this and its inputs, unless it is the first
    Tiles inputs;
  };

  struct LayerBackward {
    Tiles weights;  // which their gradient then replaces
    Tiles of_outputs, of_inputs;
    Buffer of_bias;  // by group
  };

  struct Backward {
    const float* of_features;
    Index lowest;
    std::vector<LayerBackward> layers;
    Buffer maps;        // by thread
    Buffer first_sums;  // by group
  };

  Index groups() const { return ceil_div(batch_, kGroupSamples); }

  void forward_group(Index group, const std::vector<Tiles>& weights,
                     const std::vector<Tiles>& outputs, float* features, Worker& worker) {
    const Index first = group * kGroupSamples, count = std::min(kGroupSamples, batch_ - first);
    const Index own = worker.index * kGroupSamples, first_slot = for_backward_ ? first : own;
    for (size_t l = 0; l < layers_.size(); l++) {
      const Layer& layer = layers_[l];
      if (const InnerLayer* inner = layer.inner.get()) {
        inner->multiply_points(count, layer.inputs.from(first_slot), inner->depth,
                               weights[l].from(0), inner->filters, outputs[l].from(own), worker);
      }
      for (Index i = 0; i < count; i++) {
        const Index slot = for_backward_ ? first + i : own;
        float* map = layer.map(slot);
        if (layer.inner) {
          layer.inner->write_output(outputs[l].from(own + i), layer.bias.get(), map);
        } else {
          first_.forward(first + i, map, worker);
        }
        if (layer.shape.layer_norm) {
          layer.inverse_deviations.get()[slot] = layer_norm(map, layer.map_size, layer.outputs());
        }
        if (l + 1 < layers_.size()) {
          layers_[l + 1].inner->transform_input(map, layers_[l + 1].inputs.from(first_slot + i));
        } else {
          write_features(map, features + (first + i) * layer.outputs());
        }
      }
    }
  }

  void write_features(const float* map, float* features) const {
    const Layer& last = layers_.back();
    const Index pixels = last.shape.pixels();
    transpose(map, last.filters, pixels, last.shape.filters, features, pixels);
    for (Index i = 0, size = last.outputs(); i < size; i++) features[i] = relu(features[i]);
  }

  void read_features(const float* features, float* map) const {
    const Layer& last = layers_.back();
    const Index pixels = last.shape.pixels();
    std::fill_n(map, last.map_size, 0.0f);
    transpose(features, pixels, last.shape.filters, pixels, map, last.filters);
  }

  void backward_group(Index group, const Backward& pass, Worker& worker) {
    const Index first = group * kGroupSamples, count = std::min(kGroupSamples, batch_ - first);
    const Index own = worker.index * kGroupSamples, last = layers_.size() - 1;
    float* gradient = pass.maps.get() + worker.index * largest_map_;
    float* first_sums = pass.first_sums.get() + group * first_.sums_size();
    for (Index l = last; l >= pass.lowest; l--) {
      const Layer& layer = layers_[l];
      const LayerBackward& back = pass.layers[l];
      if (l == 0) std::fill_n(first_sums, first_.sums_size(), 0.0f);
      for (Index i = 0; i < count; i++) {
        const Index sample = first + i;
        if (l == last) {
          read_features(pass.of_features + sample * layer.outputs(), gradient);
        } else {
          layers_[l + 1].inner->write_input_gradient(pass.layers[l + 1].of_inputs.from(own + i),
                                                     gradient);
        }
        activation_backward(gradient, layer.map(sample), layer.map_size, layer.outputs(),
                            layer.shape.layer_norm, layer.inverse_deviations.get()[sample]);
        add_pixels(gradient, layer, back.of_bias.get() + group * layer.filters);
        if (layer.inner) {
          layer.inner->transform_output_gradient(gradient, back.of_outputs.from(sample));
        } else {
          first_.accumulate(sample, gradient, first_sums, worker);
        }
      }
      if (l > pass.lowest) {
        layer.inner->multiply_points(count, back.of_outputs.from(first), layer.filters,
                                     back.weights.from(0), layer.inner->depth,
                                     back.of_inputs.from(own), worker);
      }
    }
  }

  static void add_pixels(const float* map, const Layer& layer, float* sums) {
    const Index filters = layer.filters, size = layer.map_size;
    for (Index f = 0; f < filters; f += kLanes) {
      Vector even{}, odd{};
      Index i = f;
      for (; i + filters < size; i += 2 * filters) {
        even += load(map + i);
        odd += load(map + i + filters);
      }
      add_to(sums + f, even + odd + (i < size ? load(map + i) : Vector{}));
    }
  }

  // One point's [filters][depth], summed over every tile of the batch.
  void multiply_weight_gradient(const Layer& layer, Index point, const LayerBackward& back,
                                Worker& worker) const {
    constexpr Index kTilesAtOnce = 48;  // both operands then stay in the first-level cache
    const InnerLayer& inner = *layer.inner;
    const float* of_outputs = back.of_outputs.from(0).at(point);
    const float* inputs = layer.inputs.from(0).at(point);
    for (Index tile = 0, tiles = batch_ * inner.tiles; tile < tiles; tile += kTilesAtOnce) {
      run_product(inner.multiply, worker,
                  {inner.filters, inner.depth, std::min(kTilesAtOnce, tiles - tile),
                   of_outputs + tile * inner.filters, inner.filters, inputs + tile * inner.depth,
                   inner.depth, back.weights.from(0).at(point), inner.depth,
                   /*left_is_transposed=*/true, /*accumulates=*/tile > 0});
    }
  }

  // Into the first group's sums.
  float* sum_groups(float* sums, Index size) const {
    for (Index group = 1; group < groups(); group++) add(sums + group * size, size, sums);
    return sums;
  }

  ThreadPool& pool_;
  Index batch_, largest_map_ = 0;
  bool for_backward_;
  FirstLayer first_;
  std::vector<Layer> layers_;
};

inline std::unique_ptr<ConvolutionPass> convolution_pass(const Context& context,
                                                         const Frames& frames,
                                                         const std::vector<Convolution>& layers,
                                                         bool for_backward) {
  return std::make_unique<Convolutions>(context, frames, layers, for_backward);
}
