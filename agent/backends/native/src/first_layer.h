// The convolution that reads the frames.
//
// A frame is cut into blocks of stride × stride pixels. A block times the weights gives its share
// of each output that it lies under, one for each *tap*. In the dense form that is done for every
// block. The sparse form uses conv(x) = conv(background) + conv(x − background), and likewise for
// the weights' gradient, and so visits only the blocks that changed.

// A copy of one frame, or of its mean, moved as `jitter` says.
template <class Value>
void shift_frame(const Frames& frames, const Jitter& jitter, const Value* from, Value* to) {
  const Index down = jitter.down, right = jitter.right, channels = frames.channels;
  const Index width = frames.columns * channels, lost = std::abs(right) * channels;
  const Index first = std::max<Index>(-down, 0), last = frames.rows - std::max<Index>(down, 0);
  // As one run. What that carries over from the neighbouring rows is then replaced by the edge.
  std::copy_n(from + (first + down) * width + (right > 0 ? lost : 0), (last - first) * width - lost,
              to + first * width + (right < 0 ? lost : 0));
  const Index edge = right > 0 ? width - channels : 0, gap = right > 0 ? width - lost : 0;
  for (Index i = 0; i < lost; i++) {
    const Value* source = from + edge + i % channels;
    for (Index y = first; y < last; y++) to[y * width + gap + i] = source[(y + down) * width];
  }
  for (Index y = 0; y < first; y++) std::copy_n(to + first * width, width, to + y * width);
  for (Index y = last; y < frames.rows; y++) {
    std::copy_n(to + (last - 1) * width, width, to + y * width);
  }
}

class FirstLayer {
  using Block = Background::Block;

 public:
  FirstLayer(const Frames& frames, const Convolution& layer, const Context& context)
      : frames_(frames),
        layer_(layer),
        multiply_(context.multiply),
        filters_(round_up(layer.filters, kLanes)),
        taps_(layer.kernel / layer.stride),
        block_rows_(layer.rows() + taps_ - 1),
        block_columns_(layer.columns() + taps_ - 1),
        block_size_(layer.stride * layer.stride * frames.channels),
        shares_(taps_ * taps_ * filters_),
        weights_(weights_size() + frame_weights_size()),
        background_output_(map_size()) {
    if (Background::suits(frames, layer.stride)) background_ = std::make_unique<Background>(frames);
    if (frames.jitters) jitters_.assign(frames.jitters, frames.jitters + frames.batch);
    const Index shifted_size = frames.jitters ? frames.frame_size() : 0;
    for (Index thread = 0; thread < context.pool.threads(); thread++) {
      const Index run = std::max(block_columns_, kRunBlocks);
      scratch_.push_back({Buffer(run * frames.history * block_size_), Buffer(run * shares_),
                          Buffer(frames.columns * frames.channels),
                          std::vector<Block>(frames.history * block_rows_ * block_columns_),
                          std::vector<Index>(frames.history + 1),
                          std::vector<uint8_t>((frames.history + 1) * shifted_size),
                          Buffer(shifted_size)});
    }
  }

  // Lays the weights out as [history][block][taps][filters], and convolves the background.
  void prepare(const float* bias, Worker& worker) {
    float* weights = weights_.get();
    std::fill_n(weights, weights_size() + frame_weights_size(), 0.0f);
    for_each_weight(
        [&](Index own, Index stored) { weights[own] = layer_.weight[stored] * frames_.scale; });
    bias_ = bias;
    if (!background_) return;
    fill_with_bias(background_output_.get());
    if (!jitters_.empty()) return background_->take_mean();
    // The background is the same in every frame of a stack, so it takes their weights' sum.
    float* summed = weights + weights_size();
    for (Index age = 0; age < frames_.history; age++) {
      add(weights + age * frame_weights_size(), frame_weights_size(), summed);
    }
    background_->vote();
    for_each_dense_run(background_sample(), worker, [&](const Run& run) {
      add_shares(run, summed, background_output_.get(), worker);
    });
  }

  void forward(Index index, float* output, Worker& worker) {
    const Sample sample = read_sample(index, worker);
    if (sample.background) {
      std::copy_n(background_output_.get(), map_size(), output);
    } else {
      fill_with_bias(output);
    }
    for_each_run(sample, worker,
                 [&](const Run& run) { add_shares(run, weights_.get(), output, worker); });
  }

  // What `accumulate` adds to: the weights' gradient, then that of the background's output.
  Index sums_size() const { return weights_size() + map_size(); }

  void accumulate(Index index, const float* gradient, float* sums, Worker& worker) {
    const Sample sample = read_sample(index, worker);
    if (sample.background && jitters_.empty()) add(gradient, map_size(), sums + weights_size());
    for_each_run(sample, worker,
                 [&](const Run& run) { add_weight_gradient(run, gradient, sums, worker); });
  }

  void write_weight_gradient(float* sums, float* gradient, Worker& worker) {
    if (background_ && jitters_.empty()) {
      float* spare = weights_.get() + weights_size();  // the summed weights are done with
      std::fill_n(spare, frame_weights_size(), 0.0f);
      for_each_dense_run(background_sample(), worker, [&](const Run& run) {
        add_weight_gradient(run, sums + weights_size(), spare, worker);
      });
      for (Index age = 0; age < frames_.history; age++) {
        add(spare, frame_weights_size(), sums + age * frame_weights_size());
      }
    }
    for_each_weight([&](Index own, Index stored) { gradient[stored] = sums[own] * frames_.scale; });
  }

 private:
  static constexpr Index kRunBlocks = 24;       // whose shares stay in the first-level cache
  static constexpr double kMostChanged = 0.75;  // of the blocks; beyond it the dense form wins

  struct Scratch {
    Buffer values, shares, line;
    std::vector<Block> blocks;
    std::vector<Index> starts;            // of each frame's changed blocks
    std::vector<uint8_t> shifted_frames;  // and then the background
    Buffer shifted_mean;
  };

  // Where a sample's pixels are, once shifted. It has a background if the sparse form suits it.
  struct Sample {
    const uint8_t* oldest;
    Index history, frame_stride;
    const float* mean;
    float gain = 1;
    const uint8_t* background = nullptr;

    const uint8_t* frame(Index age) const { return oldest + age * frame_stride; }
  };

  // Some blocks, whose values [count][depth] meet the weights from `first_weight` on.
  struct Run {
    const Block* blocks;
    Index count, depth, first_weight;
    Multiply multiply;
  };

  Index map_size() const { return layer_.pixels() * filters_; }
  Index frame_weights_size() const { return block_size_ * shares_; }
  Index weights_size() const { return frames_.history * frame_weights_size(); }

  void fill_with_bias(float* output) const {
    for (Index pixel = 0, pixels = layer_.pixels(); pixel < pixels; pixel++) {
      for (Index f = 0; f < filters_; f += kLanes) {
        store(output + pixel * filters_ + f, load(bias_ + f));
      }
    }
  }

  // With each weight's place in our layout and in the layer's.
  template <class Function>
  void for_each_weight(Function function) const {
    const Index stride = layer_.stride, channels = frames_.channels;
    const Index filter_size = layer_.kernel * layer_.kernel * layer_.channels;
    for (Index y = 0, stored = 0; y < layer_.kernel; y++) {
      for (Index x = 0; x < layer_.kernel; x++) {
        const Index tap = y / stride * taps_ + x / stride, pixel = y % stride * stride + x % stride;
        for (Index age = 0; age < frames_.history; age++) {
          for (Index channel = 0; channel < channels; channel++, stored++) {
            const Index row = age * block_size_ + pixel * channels + channel;
            for (Index f = 0; f < layer_.filters; f++) {
              function(row * shares_ + tap * filters_ + f, f * filter_size + stored);
            }
          }
        }
      }
    }
  }

  Sample background_sample() const { return {background_->pixels(), 1, 0, frames_.mean}; }

  // It leaves the changed blocks, and whatever had to be shifted, in the scratch.
  Sample read_sample(Index index, const Worker& worker) {
    Scratch& scratch = scratch_[worker.index];
    Sample sample{frames_.frame(index, 0), frames_.history, frames_.frame_stride, frames_.mean};
    const uint8_t* background = background_ ? background_->pixels() : nullptr;
    const Jitter jitter = jitters_.empty() ? Jitter{0, 0, 1} : jitters_[index];
    const bool is_shifted = jitter.down != 0 || jitter.right != 0;
    sample.gain = jitter.gain;
    if (is_shifted) {
      uint8_t* shifted = scratch.shifted_frames.data();
      for (Index age = 0; age < frames_.history; age++, shifted += frames_.frame_size()) {
        shift_frame(frames_, jitter, sample.frame(age), shifted);
      }
      if (background) {
        shift_frame(frames_, jitter, background, shifted);
        background = shifted;
      }
      sample.oldest = scratch.shifted_frames.data();
      sample.frame_stride = frames_.frame_size();
    }
    if (background && has_few_changes(sample, background, scratch)) {
      sample.background = background;
    } else if (is_shifted && frames_.mean) {
      shift_frame(frames_, jitter, frames_.mean, scratch.shifted_mean.get());
      sample.mean = scratch.shifted_mean.get();
    }
    return sample;
  }

  bool has_few_changes(const Sample& sample, const uint8_t* background, Scratch& scratch) const {
    Index count = 0;
    for (Index age = 0; age < frames_.history; age++) {
      count += background_->find_changes(sample.frame(age), background, block_rows_, block_columns_,
                                         scratch.blocks.data() + count);
      scratch.starts[age + 1] = count;
    }
    return count <= kMostChanged * scratch.blocks.size();
  }

  template <class Function>
  void for_each_run(const Sample& sample, const Worker& worker, Function function) {
    if (!sample.background) return for_each_dense_run(sample, worker, function);
    Scratch& scratch = scratch_[worker.index];
    for (Index age = 0; age < frames_.history; age++) {
      for (Index i = scratch.starts[age]; i < scratch.starts[age + 1]; i += kRunBlocks) {
        const Index count = std::min(kRunBlocks, scratch.starts[age + 1] - i);
        const Block* blocks = scratch.blocks.data() + i;
        background_->write_differences(sample.frame(age), sample.background, sample.gain, blocks,
                                       count, scratch.values.get());
        // Too shallow a product to repay the conversion to bf16.
        function(Run{blocks, count, block_size_, age * frame_weights_size(), multiply_in_fp32});
      }
    }
  }

  // A run for each row of blocks, with the values of all the frames less the mean.
  template <class Function>
  void for_each_dense_run(const Sample& sample, const Worker& worker, Function function) {
    Scratch& scratch = scratch_[worker.index];
    const Index history = sample.history;
    const Index width = layer_.stride * frames_.channels, depth = history * block_size_;
    for (Index row = 0; row < block_rows_; row++) {
      for (Index age = 0; age < history; age++) {
        for (Index y = 0; y < layer_.stride; y++) {
          const float* line = read_line(sample, age, row * layer_.stride + y, scratch.line.get());
          float* values = scratch.values.get() + age * block_size_ + y * width;
          for (Index column = 0; column < block_columns_; column++) {
            copy_few(line + column * width, width, values + column * depth);
          }
        }
      }
      for (Index column = 0; column < block_columns_; column++) {
        scratch.blocks[column] = {static_cast<int32_t>(row), static_cast<int32_t>(column)};
      }
      function(Run{scratch.blocks.data(), block_columns_, depth, 0, multiply_});
    }
  }

  const float* read_line(const Sample& sample, Index age, Index y, float* __restrict line) const {
    const uint8_t* frame = sample.frame(age);
    const Index size = frames_.columns * frames_.channels;
    for (Index i = 0; i < size; i++) line[i] = frame[y * size + i];
    if (const float* mean = sample.mean) {
      for (Index i = 0; i < size; i++) line[i] -= mean[y * size + i];
    }
    if (const float gain = sample.gain; gain != 1) {
      for (Index i = 0; i < size; i++) line[i] *= gain;
    }
    return line;
  }

  static GLUEQ_INLINE void copy_few(const float* from, Index count, float* to) {
    if (count == 4) return store(to, load<Quad>(from));
    std::copy_n(from, count, to);
  }

  // With each vector's place in [count][taps][filters] and, if it has one, in the feature map.
  template <class OnMap, class OffMap>
  GLUEQ_INLINE void for_each_share(const Run& run, OnMap on_map, OffMap off_map) const {
    // Copies, which the compiler need not read again after every store.
    const uint32_t rows = layer_.rows(), columns = layer_.columns();
    const Index filters = filters_, taps = taps_, shares = shares_, count = run.count;
    const Block* const blocks = run.blocks;
    for (Index first = 0, y = 0; y < taps; y++) {
      for (Index x = 0; x < taps; x++) {
        for (Index f = 0; f < filters; f += kLanes, first += kLanes) {
          for (Index i = 0; i < count; i++) {
            // Before the first row or column, these wrap round to beyond the last.
            const uint32_t row = blocks[i].row - y, column = blocks[i].column - x;
            if (row < rows && column < columns) {
              on_map(i * shares + first, Index{row * columns + column} * filters + f);
            } else {
              off_map(i * shares + first);
            }
          }
        }
      }
    }
  }

  GLUEQ_WHOLE void add_shares(const Run& run, const float* weights, float* output,
                              Worker& worker) const {
    const Scratch& scratch = scratch_[worker.index];
    float* shares = scratch.shares.get();
    run_product(run.multiply, worker,
                {run.count, shares_, run.depth, scratch.values.get(), run.depth,
                 weights + run.first_weight, shares_, shares, shares_});
    for_each_share(
        run, [=](Index share, Index place) { add_to(output + place, load(shares + share)); },
        [](Index) {});
  }

  GLUEQ_WHOLE void add_weight_gradient(const Run& run, const float* gradient, float* sums,
                                       Worker& worker) const {
    const Scratch& scratch = scratch_[worker.index];
    float* shares = scratch.shares.get();
    for_each_share(
        run, [=](Index share, Index place) { store(shares + share, load(gradient + place)); },
        [=](Index share) { store(shares + share, Vector{}); });
    run_product(run.multiply, worker,
                {run.depth, shares_, run.count, scratch.values.get(), run.depth, shares, shares_,
                 sums + run.first_weight, shares_, /*left_is_transposed=*/true,
                 /*accumulates=*/true});
  }

  Frames frames_;
  Convolution layer_;
  Multiply multiply_;
  Index filters_, taps_, block_rows_, block_columns_, block_size_, shares_;
  Buffer weights_, background_output_;
  const float* bias_ = nullptr;
  std::vector<Jitter> jitters_;  // a copy, so that they stay as they were checked
  std::unique_ptr<Background> background_;
  std::vector<Scratch> scratch_;  // by thread
};
