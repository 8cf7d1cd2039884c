// What the Python module asks of the kernels. Each file in sets/ implements it for one
// instruction set, from the same source. Nothing below checks its arguments: module.cpp has.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <memory>
#include <new>
#include <vector>

#include "thread_pool.h"

// These enclose code for one instruction set. Compiler flags would also reach the standard
// library's inline functions, of which the linker keeps one copy for every set.
#define GLUEQ_PRAGMA(text) _Pragma(#text)
#if defined(GLUEQ_EMULATE)  // for tests: every set's code runs on any processor
#define GLUEQ_BEGIN_TARGET(features)
#define GLUEQ_END_TARGET
#elif defined(__clang__)
#define GLUEQ_BEGIN_TARGET(features) \
  GLUEQ_PRAGMA(clang attribute push(__attribute__((target(features))), apply_to = function))
#define GLUEQ_END_TARGET GLUEQ_PRAGMA(clang attribute pop)
#else
#define GLUEQ_BEGIN_TARGET(features) \
  GLUEQ_PRAGMA(GCC push_options) GLUEQ_PRAGMA(GCC target(features))
#define GLUEQ_END_TARGET GLUEQ_PRAGMA(GCC pop_options)
#endif

namespace glueq {

constexpr Index kLineFloats = 16;  // in a cache line, and in the widest vector

constexpr Index ceil_div(Index count, Index unit) { return (count + unit - 1) / unit; }
constexpr Index round_up(Index count, Index unit) { return ceil_div(count, unit) * unit; }

// Uninitialised floats that start on a cache line.
class Buffer {
 public:
  Buffer() = default;
  explicit Buffer(Index size) : data_(new (kAlignment) float[size]) {}
  float* get() const { return data_.get(); }

  static Buffer zeros(Index size) {
    Buffer buffer(size);
    std::fill_n(buffer.get(), size, 0.0f);
    return buffer;
  }

 private:
  static constexpr std::align_val_t kAlignment{kLineFloats * sizeof(float)};
  struct Release {
    void operator()(float* data) const { ::operator delete[](data, kAlignment); }
  };
  std::unique_ptr<float[], Release> data_;
};

// out[rows][columns] = left[rows][depth] × right[depth][columns]. A pitch is the distance between
// rows. `columns` is at least one vector, and whole vectors where the product is accumulated.
struct Product {
  Index rows, columns, depth;
  const float* left;
  Index left_pitch;
  const float* right;
  Index right_pitch;
  float* out;
  Index out_pitch;
  bool left_is_transposed = false;  // stored as [depth][rows]
  bool accumulates = false;
};

using Multiply = void (*)(const Product&);

// A sample's pixel (y, x) is read at (y + down, x + right), or at the nearest edge. Once the mean
// has been subtracted, it is multiplied by `gain`.
struct Jitter {
  float down, right, gain;
};

// Bytes [batch][history][rows][columns][channels]. Each frame is contiguous.
struct Frames {
  const uint8_t* data;
  Index batch, history, rows, columns, channels;
  Index sample_stride, frame_stride;
  const float* mean;      // one frame's worth to subtract, or null
  float scale;            // what the difference is then multiplied by
  const Jitter* jitters;  // one for each sample, or null

  Index frame_size() const { return rows * columns * channels; }
  const uint8_t* frame(Index sample, Index age) const {
    return data + sample * sample_stride + age * frame_stride;
  }
};

// A convolution without padding, then an optional LayerNorm over its whole output, then ReLU.
// The kernel is a multiple of the stride: after the first layer, 2 or 3 times it.
struct Convolution {
  const float* weight;  // [filters][kernel][kernel][channels]
  const float* bias;
  Index filters, kernel, stride;
  bool layer_norm;
  Index channels, input_rows, input_columns;

  Index rows() const { return (input_rows - kernel) / stride + 1; }
  Index columns() const { return (input_columns - kernel) / stride + 1; }
  Index pixels() const { return rows() * columns(); }
};

// A dense layer on a batch, then an optional LayerNorm, then ReLU. An output layer has neither,
// and is computed in fp32.
struct Dense {
  const float* weight;  // [units][features]
  const float* bias;
  Index units, features;
  bool layer_norm, is_output;
  const float* input;  // [batch][features]
  Index batch;
  // The forward pass writes these for the backward pass.
  float* preactivations;      // [batch][units]
  float* inverse_deviations;  // [batch]
};

// Laid out as the layer's own arrays are.
struct LayerGradient {
  float* weight;
  float* bias;
};

struct AdamTensor {
  float* parameter;
  const float* gradient;
  float* mean;
  float* mean_square;
  Index size;
  bool decays;
};

struct AdamStep {
  double count, learning_rate, beta1, beta2, epsilon, weight_decay;
};

// One batch's way through the convolutions. Features are [batch][filters][rows][columns].
class ConvolutionPass {
 public:
  virtual ~ConvolutionPass() = default;
  virtual void forward(float* features) = 0;
  // Writes the gradients of layer `lowest` and of those after it.
  virtual void backward(const float* of_features, Index lowest,
                        const std::vector<LayerGradient>& gradients) = 0;
};

// Where and how kernels run. `multiply` is for the products that can bear bf16.
struct Context {
  ThreadPool& pool;
  Multiply multiply;
};

struct InstructionSet {
  Multiply multiply;
  std::unique_ptr<ConvolutionPass> (*convolution_pass)(const Context&, const Frames&,
                                                       const std::vector<Convolution>&,
                                                       bool for_backward);
  void (*dense_forward)(const Context&, const Dense&, float* output);
  // Without `of_input`, only the layer's own gradients.
  void (*dense_backward)(const Context&, const Dense&, const float* of_output, float* of_input,
                         const LayerGradient&);
  void (*adam)(const Context&, const std::vector<AdamTensor>&, const AdamStep&);
};

namespace generic {
extern const InstructionSet kSet;
}
namespace avx2 {
extern const InstructionSet kSet;
}
namespace avx512 {
extern const InstructionSet kSet;
}
namespace avx512_bf16 {
void multiply_in_bf16(const Product&);
}

}  // namespace glueq
