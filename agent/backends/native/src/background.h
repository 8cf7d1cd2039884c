// The background of a batch of screens, and the 4 × 4 blocks in which a screen differs from it.
//
// The background is voted from the batch itself. So it needs no place in a checkpoint, it follows
// a game from level to level, and a poor one costs only time. For jittered frames it is the mean
// that the network subtracts: only that one leaves zeros, wherever it is shifted to.

class Background {
 public:
  static constexpr Index kSide = 4, kBlockSize = kSide * kSide;

  // Grey frames whose rows of blocks fill a vector of words, and fit a 64-bit mask.
  static bool suits(const Frames& frames, Index stride) {
    const Index block_columns = frames.columns / kSide;
    return stride == kSide && frames.channels == 1 && block_columns >= kWords &&
           block_columns <= 64 && (!frames.jitters || mean_is_bytes(frames));
  }

  explicit Background(const Frames& frames) : frames_(frames), pixels_(frames.frame_size()) {}

  const uint8_t* pixels() const { return pixels_.data(); }

  void take_mean() { std::copy_n(frames_.mean, frames_.frame_size(), pixels_.data()); }

  // Each pixel's majority value in some of the frames, by Boyer and Moore's vote.
  void vote() {
    const Index voters = std::min(frames_.batch * frames_.history, kMostVoters);
    const uint8_t* ballots[kMostVoters];
    for (Index i = 0; i < voters; i++) {
      ballots[i] = frames_.frame(i % frames_.batch, i / frames_.batch);
    }
    const Index last = frames_.frame_size() - sizeof(Bytes);
    for (Index start = 0; start < frames_.frame_size(); start += sizeof(Bytes)) {
      const Index at = std::min(start, last);
      Bytes leader{}, lead{};
      for (Index i = 0; i < voters; i++) {
        const Bytes ballot = load<Bytes>(ballots[i] + at);
        leader = lead == 0 ? ballot : leader;
        lead = leader == ballot ? lead + 1 : lead - 1;
      }
      store(pixels_.data() + at, leader);
    }
  }

  struct Block {
    int32_t row, column;
  };

  // Lists the changed ones among the first `rows` × `columns` blocks, and returns their number.
  GLUEQ_WHOLE Index find_changes(const uint8_t* frame, const uint8_t* background, Index rows,
                                 Index columns, Block* changed) const {
    const Index pitch = frames_.columns, last = pitch / kSide - kWords;
    Index count = 0;
    for (Index row = 0; row < rows; row++) {
      uint64_t mask = 0;
      for (Index start = 0; start < columns; start += kWords) {
        const Index column = std::min(start, last), at = (row * pitch + column) * kSide;
        Words differences{};
        GLUEQ_UNROLL for (int y = 0; y < kSide; y++) {
          differences |=
              load<Words>(frame + at + y * pitch) ^ load<Words>(background + at + y * pitch);
        }
        mask |= nonzero_lanes(differences) << column;
      }
      for (mask &= ~uint64_t{0} >> (64 - columns); mask; mask &= mask - 1) {
        changed[count++] = {static_cast<int32_t>(row), __builtin_ctzll(mask)};
      }
    }
    return count;
  }

  // [count][kBlockSize]: the frame less the background, times `gain`.
  GLUEQ_WHOLE void write_differences(const uint8_t* frame, const uint8_t* background, float gain,
                                     const Block* blocks, Index count,
                                     float* __restrict values) const {
    const Index pitch = frames_.columns;
    for (Index i = 0; i < count; i++) {
      const Index at = (blocks[i].row * pitch + blocks[i].column) * kSide;
      uint8_t ours[kBlockSize], theirs[kBlockSize];
      read_block(frame + at, pitch, ours);
      read_block(background + at, pitch, theirs);
      GLUEQ_UNROLL for (Index n = 0; n < kBlockSize; n += kLanes) {
        const Integers differences = widened(ours + n) - widened(theirs + n);
        store(values + i * kBlockSize + n, gain * __builtin_convertvector(differences, Vector));
      }
    }
  }

 private:
  static constexpr Index kMostVoters = 16;
  static constexpr Index kWords = kLanes > 4 ? 8 : 4;
  using Words = int32_t __attribute__((vector_size(kWords * 4)));
  using Bytes = uint8_t __attribute__((vector_size(kWords * 4)));

  using Integers = int32_t __attribute__((vector_size(sizeof(Vector))));

  static GLUEQ_INLINE Integers widened(const uint8_t* bytes) {
    Integers lanes;
#if defined(GLUEQ_HAS_AVX) && !defined(GLUEQ_EMULATE)
    if constexpr (kLanes == 16) {
      const auto wide = _mm512_maskz_cvtepu8_epi32(0xffff, load<__m128i>(bytes));
      return load<Integers>(&wide);
    } else if constexpr (kLanes == 8) {
      const auto wide = _mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(bytes)));
      return load<Integers>(&wide);
    }
#endif
    for (int lane = 0; lane < kLanes; lane++) lanes[lane] = bytes[lane];
    return lanes;
  }

  static bool mean_is_bytes(const Frames& frames) {
    const auto is_byte = [](float x) { return x >= 0 && x <= 255 && x == static_cast<int>(x); };
    return frames.mean && std::all_of(frames.mean, frames.mean + frames.frame_size(), is_byte);
  }

  static GLUEQ_INLINE void read_block(const uint8_t* corner, Index pitch, uint8_t* block) {
    using Rows = int32_t __attribute__((vector_size(kBlockSize)));
    store(block, Rows{load<int32_t>(corner), load<int32_t>(corner + pitch),
                      load<int32_t>(corner + 2 * pitch), load<int32_t>(corner + 3 * pitch)});
  }

  static GLUEQ_INLINE uint64_t nonzero_lanes(Words words) {
#if defined(GLUEQ_HAS_AVX) && !defined(GLUEQ_EMULATE)
    return _mm256_movemask_ps(reinterpret_cast<__m256>(words != 0));
#else
    uint64_t mask = 0;
    GLUEQ_UNROLL for (int lane = 0; lane < kWords; lane++) mask |= (words[lane] != 0) << lane;
    return mask;
#endif
  }

  Frames frames_;
  std::vector<uint8_t> pixels_;
};
