// A convolution after the first, by Winograd's method.
//
// Feature maps are [rows][columns][channels, padded to whole vectors]. A stride is turned into
// depth: each *cell* of stride × stride pixels is one input, with all their channels.

// For each point of a tile, a matrix with a row for each tile.
struct PointMatrices {
  float* data;
  Index pitch;  // between points

  float* at(Index point) const { return data + point * pitch; }
};

class InnerLayer {
 public:
  InnerLayer(const Convolution& layer, const Context& context)
      : layer_(layer),
        has_two_taps_(layer.kernel == 2 * layer.stride),
        channels_(round_up(layer.channels, kLanes)) {
    filters = round_up(layer.filters, kLanes);
    depth = layer.stride * layer.stride * channels_;
    with_method([&](auto method) {
      points = method.kPoints * method.kPoints;
      tiles = ceil_div(layer.rows(), method.kOutputs) * ceil_div(layer.columns(), method.kOutputs);
      multiply = method.kBearsBf16 ? context.multiply : multiply_in_fp32;
    });
  }

  Index filters, depth, points, tiles;  // the tiles of one sample
  Multiply multiply;

  // For each point, out = left × weights, on the tiles of this many samples.
  void multiply_points(Index samples, PointMatrices left, Index left_width, PointMatrices weights,
                       Index out_width, PointMatrices out, Worker& worker) const {
    for (Index point = 0; point < points; point++) {
      run_product(multiply, worker,
                  {samples * tiles, out_width, left_width, left.at(point), left_width,
                   weights.at(point), out_width, out.at(point), out_width});
    }
  }

  // Each point's [depth][filters], or [filters][depth] for the backward pass.
  void transform_weights(bool for_backward, PointMatrices to) const {
    const Index size = depth * filters, row = layer_.kernel * layer_.kernel * layer_.channels;
    // The taps are laid out in the first points' places, and each vector is read before it is lost.
    for (Index tap = 0; tap < taps() * taps(); tap++) std::fill_n(to.at(tap), size, 0.0f);
    for_each_kernel_pixel([&](Index tap, Index first_depth, Index offset) {
      const float* from = layer_.weight + offset;
      if (!for_backward) {
        return transpose(from, row, layer_.filters, layer_.channels,
                         to.at(tap) + first_depth * filters, filters);
      }
      for (Index f = 0; f < layer_.filters; f++) {
        std::copy_n(from + f * row, layer_.channels, to.at(tap) + f * depth + first_depth);
      }
    });
    with_method([=](auto method) {
      using M = decltype(method);
      for (Index n = 0; n < size; n += kLanes) {
        transform<false>(
            M::kWeight, [=](int i, int j) { return load(to.at(i * M::kTaps + j) + n); },
            [=](int i, int j, Vector value) { store(to.at(i * M::kPoints + j) + n, value); });
      }
    });
  }

  // From each point's [filters][depth], which this overwrites.
  void write_weight_gradient(PointMatrices from, float* gradient) const {
    const Index size = depth * filters, row = layer_.kernel * layer_.kernel * layer_.channels;
    with_method([=](auto method) {
      using M = decltype(method);
      for (Index n = 0; n < size; n += kLanes) {
        transform<true>(
            M::kWeight, [=](int i, int j) { return load(from.at(i * M::kPoints + j) + n); },
            [=](int i, int j, Vector value) { store(from.at(i * M::kTaps + j) + n, value); });
      }
    });
    for_each_kernel_pixel([&](Index tap, Index first_depth, Index offset) {
      for (Index f = 0; f < layer_.filters; f++) {
        std::copy_n(from.at(tap) + f * depth + first_depth, layer_.channels,
                    gradient + offset + f * row);
      }
    });
  }

  // One sample's [tiles][depth] for each point, from the layer below before its ReLU.
  GLUEQ_WHOLE void transform_input(const float* preactivations, PointMatrices to) const {
    for_each_input_vector([=](auto method, Tile tile) {
      using M = decltype(method);
      transform<false>(
          M::kInput,
          [=](int i, int j) {
            return tile.has(i, j) ? relu(load(preactivations + tile.at(i, j))) : Vector{};
          },
          [=](int i, int j, Vector value) {
            store(to.at(i * M::kPoints + j) + tile.place, value);
          });
    });
  }

  GLUEQ_WHOLE void write_input_gradient(PointMatrices from, float* gradient) const {
    std::fill_n(gradient, layer_.input_rows * layer_.input_columns * channels_, 0.0f);
    for_each_input_vector([=](auto method, Tile tile) {
      using M = decltype(method);
      transform<true>(
          M::kInput, [=](int i, int j) { return load(from.at(i * M::kPoints + j) + tile.place); },
          [=](int i, int j, Vector value) {
            if (tile.has(i, j)) add_to(gradient + tile.at(i, j), value);
          });
    });
  }

  // One sample's feature map, from each point's [tiles][filters].
  GLUEQ_WHOLE void write_output(PointMatrices from, const float* bias, float* output) const {
    for_each_output_vector([=](auto method, Tile tile, Index filter) {
      using M = decltype(method);
      const Vector offset = load(bias + filter);
      transform<false>(
          M::kOutput, [=](int i, int j) { return load(from.at(i * M::kPoints + j) + tile.place); },
          [=](int i, int j, Vector value) {
            if (tile.has(i, j)) store(output + tile.at(i, j), value + offset);
          });
    });
  }

  GLUEQ_WHOLE void transform_output_gradient(const float* gradient, PointMatrices to) const {
    for_each_output_vector([=](auto method, Tile tile, Index) {
      using M = decltype(method);
      transform<true>(
          M::kOutput,
          [=](int i, int j) { return tile.has(i, j) ? load(gradient + tile.at(i, j)) : Vector{}; },
          [=](int i, int j, Vector value) {
            store(to.at(i * M::kPoints + j) + tile.place, value);
          });
    });
  }

 private:
  // One vector of channels in each cell of a tile, which may overhang its feature map.
  struct Tile {
    Index corner, row_step, column_step, rows, columns;
    Index place;  // in each point's matrix

    bool has(int i, int j) const { return i < rows && j < columns; }
    Index at(int i, int j) const { return corner + i * row_step + j * column_step; }
  };

  Index taps() const { return layer_.kernel / layer_.stride; }

  template <class Function>
  GLUEQ_INLINE void with_method(Function function) const {
    has_two_taps_ ? function(TwoTaps{}) : function(ThreeTaps{});
  }

  // With the pixel's tap, where its channels start in a cell, and where they start in a filter.
  template <class Function>
  void for_each_kernel_pixel(Function function) const {
    const Index stride = layer_.stride;
    for (Index y = 0; y < layer_.kernel; y++) {
      for (Index x = 0; x < layer_.kernel; x++) {
        function(y / stride * taps() + x / stride, (y % stride * stride + x % stride) * channels_,
                 (y * layer_.kernel + x) * layer_.channels);
      }
    }
  }

  template <class Function>
  void for_each_input_vector(Function function) const {
    const Index rows = layer_.rows(), columns = layer_.columns(), stride = layer_.stride;
    const Index pitch = layer_.input_columns * channels_, cell_width = stride * channels_;
    with_method([=](auto method) {
      Index place = 0;
      for (Index row = 0; row < rows; row += method.kOutputs) {
        for (Index column = 0; column < columns; column += method.kOutputs) {
          for (Index y = row * stride; y < (row + 1) * stride; y++) {
            for (Index n = 0; n < cell_width; n += kLanes, place += kLanes) {
              function(method, Tile{y * pitch + column * cell_width + n, stride * pitch, cell_width,
                                    rows + method.kTaps - 1 - row,
                                    columns + method.kTaps - 1 - column, place});
            }
          }
        }
      }
    });
  }

  template <class Function>
  void for_each_output_vector(Function function) const {
    const Index rows = layer_.rows(), columns = layer_.columns(), width = filters;
    with_method([=](auto method) {
      Index place = 0;
      for (Index row = 0; row < rows; row += method.kOutputs) {
        for (Index column = 0; column < columns; column += method.kOutputs) {
          for (Index filter = 0; filter < width; filter += kLanes, place += kLanes) {
            const Index corner = (row * columns + column) * width + filter;
            function(method,
                     Tile{corner, columns * width, width, rows - row, columns - column, place},
                     filter);
          }
        }
      }
    });
  }

  Convolution layer_;
  bool has_two_taps_;
  Index channels_;
};

// Memory for `PointMatrices` whose rows are `width` wide, with a slot for each of some samples.
class Tiles {
 public:
  Tiles() = default;
  Tiles(const InnerLayer& layer, Index slots, Index width)
      : Tiles(layer.points, slots, layer.tiles * width) {}
  static Tiles for_weights(const InnerLayer& layer) {
    return Tiles(layer.points, 1, layer.depth * layer.filters);
  }

  PointMatrices from(Index slot) const { return {buffer_.get() + slot * slot_size_, pitch_}; }

 private:
  // An odd number of cache lines between points keeps them in different sets of the cache.
  Tiles(Index points, Index slots, Index slot_size)
      : slot_size_(slot_size),
        pitch_((ceil_div(slots * slot_size, kLineFloats) | 1) * kLineFloats),
        buffer_(points * pitch_) {}

  Index slot_size_ = 0, pitch_ = 0;
  Buffer buffer_;
};
