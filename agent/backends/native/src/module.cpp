// The Python module: it chooses an instruction set, checks arguments, and releases the GIL.
// _kernels.pyi documents what it exports.

#include <pybind11/stl.h>

#include <mutex>
#include <optional>
#include <tuple>

#include "arrays.h"

namespace glueq {
namespace {

constexpr Index kMostThreads = 1024;
constexpr Index kMostElements = Index{1} << 40;  // in a batch, so that no size overflows

using NamedSets = std::vector<std::pair<std::string, InstructionSet>>;

// Those that this processor has, the fastest last.
NamedSets supported_sets() {
  NamedSets sets{{"generic", generic::kSet}};
#if defined(__x86_64__)
#if defined(GLUEQ_EMULATE)
#define GLUEQ_HAS(feature) true
#else
#define GLUEQ_HAS(feature) __builtin_cpu_supports(feature)
#endif
  if (!GLUEQ_HAS("avx2") || !GLUEQ_HAS("fma")) return sets;
  sets.emplace_back("avx2", avx2::kSet);
  if (!GLUEQ_HAS("avx512f") || !GLUEQ_HAS("avx512bw")) return sets;
  if (!GLUEQ_HAS("avx512dq") || !GLUEQ_HAS("avx512vl")) return sets;
  sets.emplace_back("avx512", avx512::kSet);
  if (!GLUEQ_HAS("avx512bf16")) return sets;
  sets.emplace_back("avx512-bf16", avx512::kSet).second.multiply = avx512_bf16::multiply_in_bf16;
#endif
  return sets;
}

std::vector<std::string> instruction_sets() {
  std::vector<std::string> names;
  for (const auto& [name, set] : supported_sets()) names.push_back(name);
  return names;
}

// Held while a kernel runs.
struct Running {
  py::gil_scoped_release released;
  FlushDenormals flush;
};

class Kernels {
 public:
  Kernels(const std::string& name, Index threads) : set(find_set(name)), pool(checked(threads)) {}

  Context context() { return {pool, set.multiply}; }

  const InstructionSet set;
  ThreadPool pool;

 private:
  static InstructionSet find_set(const std::string& name) {
    for (const auto& each : supported_sets()) {
      if (each.first == name) return each.second;
    }
    throw py::value_error("this processor does not have the instruction set " + name);
  }

  static Index checked(Index threads) {
    require(threads >= 1 && threads <= kMostThreads, "threads must be from 1 to 1024");
    return threads;
  }
};

using ConvolutionArguments = std::tuple<py::array, py::array, Index, bool>;

bool covers_convolution(Index kernel, Index stride, bool is_first) {
  if (stride < 1 || kernel < 1 || kernel % stride) return false;
  return is_first || kernel / stride == 2 || kernel / stride == 3;
}

const Jitter* checked_jitters(const py::array& array, const Shape& frames) {
  const auto* jitters = reinterpret_cast<const Jitter*>(floats(array, {frames[0], 3}, "jitters"));
  const auto fits = [](float by, Index side) {
    return std::abs(by) < side && by == std::floor(by);
  };
  for (Index i = 0; i < frames[0]; i++) {
    require(fits(jitters[i].down, frames[2]) && fits(jitters[i].right, frames[3]),
            "a shift must be whole pixels, and fewer than the frame has");
  }
  return jitters;
}

Frames checked_frames(const py::array& array, const std::optional<py::array>& mean, float divisor,
                      const std::optional<py::array>& jitters) {
  check_type_and_shape<uint8_t>(array, Shape(5, kAnySize), "frames");
  require(is_contiguous(array, 2), "each frame must be contiguous");
  require(array.size() <= kMostElements, "there are too many frames");
  const Shape shape = shape_of(array);
  return {static_cast<const uint8_t*>(array.data()),
          shape[0],
          shape[1],
          shape[2],
          shape[3],
          shape[4],
          array.strides(0),
          array.strides(1),
          mean ? floats(*mean, {shape[2], shape[3], shape[4]}, "mean") : nullptr,
          1 / divisor,
          jitters ? checked_jitters(*jitters, shape) : nullptr};
}

std::vector<Convolution> checked_layers(const Frames& frames,
                                        const std::vector<ConvolutionArguments>& arguments) {
  require(!arguments.empty(), "there must be at least one convolution");
  std::vector<Convolution> layers;
  Index channels = frames.history * frames.channels, rows = frames.rows, columns = frames.columns;
  for (const auto& [weight, bias, stride, layer_norm] : arguments) {
    const std::string name = "convolution " + std::to_string(layers.size() + 1);
    const float* weights =
        floats(weight, {kAnySize, kAnySize, kAnySize, channels}, name + "'s weight");
    const Index filters = weight.shape(0), kernel = weight.shape(1);
    require(weight.shape(2) == kernel, name + "'s kernel must be square");
    require(kernel <= rows && kernel <= columns, name + "'s kernel is larger than its input");
    require(covers_convolution(kernel, stride, layers.empty()),
            name + "'s kernel and stride are not covered");
    layers.push_back({weights, floats(bias, {filters}, name + "'s bias"), filters, kernel, stride,
                      layer_norm, channels, rows, columns});
    channels = filters, rows = layers.back().rows(), columns = layers.back().columns();
    require(rows * columns * channels <= kMostElements / frames.batch, name + " is too large");
  }
  return layers;
}

// Each pass keeps alive the kernels and the arrays that the backward pass reads again.
class BoundConvolutions {
 public:
  BoundConvolutions(Kernels& kernels, const py::array& frames, const std::optional<py::array>& mean,
                    float divisor, const std::vector<ConvolutionArguments>& layers,
                    bool for_backward, const std::optional<py::array>& jitters)
      : kept_(py::cast(&kernels), frames, mean, layers) {
    const Frames input = checked_frames(frames, mean, divisor, jitters);
    layers_ = checked_layers(input, layers);
    features_shape_ = {input.batch, layers_.back().filters * layers_.back().pixels()};
    output = new_floats(features_shape_);
    float* features = output.mutable_data();
    Running running;
    pass_ = kernels.set.convolution_pass(kernels.context(), input, layers_, for_backward);
    pass_->forward(features);
    if (!for_backward) pass_.reset();
  }

  std::vector<py::array> backward(const py::array& gradient, Index lowest) {
    require(pass_ != nullptr, "this pass was not made for_backward");
    const Index depth = layers_.size();
    if (lowest < 0 || lowest >= depth) throw py::index_error("there is no such convolution");
    const float* of_features = floats(gradient, features_shape_, "the gradient");
    std::vector<py::array> arrays;
    std::vector<LayerGradient> gradients(depth);
    for (Index l = lowest; l < depth; l++) {
      const Convolution& layer = layers_[l];
      auto weight = new_floats({layer.filters, layer.kernel, layer.kernel, layer.channels});
      auto bias = new_floats({layer.filters});
      gradients[l] = {weight.mutable_data(), bias.mutable_data()};
      arrays.insert(arrays.end(), {weight, bias});
    }
    {
      Running running;
      const std::lock_guard lock(scratch_in_use_);
      pass_->backward(of_features, lowest, gradients);
    }
    return arrays;
  }

  py::array_t<float> output;

 private:
  std::tuple<py::object, py::array, std::optional<py::array>, std::vector<ConvolutionArguments>>
      kept_;
  std::vector<Convolution> layers_;
  Shape features_shape_;
  std::unique_ptr<ConvolutionPass> pass_;
  std::mutex scratch_in_use_;
};

class BoundDense {
 public:
  BoundDense(Kernels& kernels, const py::array& input, const py::array& weight,
             const py::array& bias, bool layer_norm, bool is_output)
      : kernels_(kernels), kept_(py::cast(&kernels), input, weight) {
    const float* weights = floats(weight, {kAnySize, kAnySize}, "the weight");
    const Index units = weight.shape(0), features = weight.shape(1);
    require(features >= kLineFloats, "a dense layer needs at least 16 inputs");
    require(!(is_output && layer_norm), "an output layer has no LayerNorm");
    const float* inputs = floats(input, {kAnySize, features}, "the input");
    const Index batch = input.shape(0);
    require(units <= kMostElements / batch, "the dense layer is too large");
    saved_ = Buffer(batch * units + batch);
    layer_ = {weights,      floats(bias, {units}, "the bias"),
              units,        features,
              layer_norm,   is_output,
              inputs,       batch,
              saved_.get(), saved_.get() + batch * units};
    output = new_floats({batch, units});
    float* outputs = output.mutable_data();
    Running running;
    kernels.set.dense_forward(kernels.context(), layer_, outputs);
  }

  std::tuple<std::optional<py::array>, py::array, py::array> backward(const py::array& gradient,
                                                                      bool to_input) {
    const float* of_output = floats(gradient, {layer_.batch, layer_.units}, "the gradient");
    auto weight = new_floats({layer_.units, layer_.features}), bias = new_floats({layer_.units});
    std::optional<py::array_t<float>> input;
    if (to_input) input = new_floats({layer_.batch, layer_.features});
    float* of_input = input ? input->mutable_data() : nullptr;
    const LayerGradient own{weight.mutable_data(), bias.mutable_data()};
    {
      Running running;
      kernels_.set.dense_backward(kernels_.context(), layer_, of_output, of_input, own);
    }
    return {input, weight, bias};
  }

  py::array_t<float> output;

 private:
  Kernels& kernels_;
  std::tuple<py::object, py::array, py::array> kept_;
  Buffer saved_;
  Dense layer_;
};

using Arrays = std::vector<py::array>;

void adam(Kernels& kernels, const Arrays& parameters, const Arrays& gradients, const Arrays& means,
          const Arrays& mean_squares, double count, double learning_rate, double beta1,
          double beta2, double epsilon, double weight_decay) {
  const size_t size = parameters.size();
  require(gradients.size() == size && means.size() == size && mean_squares.size() == size,
          "each parameter needs a gradient, a mean and a mean square");
  require(count >= 1, "steps are counted from 1");
  std::vector<AdamTensor> tensors;
  for (size_t i = 0; i < size; i++) {
    const Shape shape = shape_of(parameters[i]);
    tensors.push_back({writable_floats(parameters[i], shape, "a parameter"),
                       floats(gradients[i], shape, "a gradient"),
                       writable_floats(means[i], shape, "a mean"),
                       writable_floats(mean_squares[i], shape, "a mean square"),
                       parameters[i].size(), shape.size() > 1});
  }
  Running running;
  kernels.set.adam(kernels.context(), tensors,
                   {count, learning_rate, beta1, beta2, epsilon, weight_decay});
}

template <class Pass, class... Arguments>
std::unique_ptr<Pass> make(Kernels& kernels, const Arguments&... arguments) {
  return std::make_unique<Pass>(kernels, arguments...);
}

}  // namespace

PYBIND11_MODULE(_kernels, module) {
  using namespace py::literals;
  module.def("instruction_sets", instruction_sets);

  py::class_<Kernels>(module, "Kernels")
      .def(py::init<const std::string&, Index>(), "instruction_set"_a, "threads"_a)
      .def_property_readonly("multiply_adds",
                             [](const Kernels& kernels) { return kernels.pool.multiply_adds(); })
      .def("adam", adam, "parameters"_a, "gradients"_a, "means"_a, "mean_squares"_a, "count"_a,
           "learning_rate"_a, "beta1"_a, "beta2"_a, "epsilon"_a, "weight_decay"_a)
      .def("convolve",
           make<BoundConvolutions, py::array, std::optional<py::array>, float,
                std::vector<ConvolutionArguments>, bool, std::optional<py::array>>,
           "frames"_a, "mean"_a, "divisor"_a, "layers"_a, "for_backward"_a,
           "jitters"_a = py::none())
      .def("dense", make<BoundDense, py::array, py::array, py::array, bool, bool>, "input"_a,
           "weight"_a, "bias"_a, "layer_norm"_a, "is_output"_a = false);

  py::class_<BoundConvolutions>(module, "ConvolutionPass")
      .def_readonly("output", &BoundConvolutions::output)
      .def("backward", &BoundConvolutions::backward, "gradient"_a, "lowest"_a);

  py::class_<BoundDense>(module, "DensePass")
      .def_readonly("output", &BoundDense::output)
      .def("backward", &BoundDense::backward, "gradient"_a, "to_input"_a);
}

}  // namespace glueq
