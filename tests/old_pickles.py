"""Pickles in deep_q_rl's layout, written without Python 2 or Theano, and what they compute.

A `Layer` holds its weights as the original stored them. `forward` works on those with NumPy
alone, so it shares nothing with the reader.
"""

import dataclasses
import pickle
import struct

import numpy as np

from support import ROOT

CPU = "lasagne.layers.conv.Conv2DLayer"
CUDNN = "lasagne.layers.dnn.Conv2DDNNLayer"
CUDA_CONVNET = "lasagne.layers.cuda_convnet.Conv2DCCLayer"
FIRST_GPU = "cc_layers.CudaConvnetConv2DLayer"
FIRST_CPU = "layers.StridedConv2DLayer"


def theano_file(name):
    """A file that the real Theano and Lasagne wrote, by `write.py` in the same folder."""
    return ROOT / "tests" / "data" / "theano" / name


@dataclasses.dataclass(eq=False)
class Reference:
    name: str


@dataclasses.dataclass(eq=False)
class Call:
    name: str
    arguments: tuple = ()
    state: object = None


@dataclasses.dataclass(eq=False)
class Instance:
    name: str
    state: dict
    old_style: bool = False


@dataclasses.dataclass(eq=False)
class Layer(Instance):
    weights: np.ndarray | None = None
    biases: np.ndarray | None = None


def dumps(root):
    """Protocol 2, as Python 2 wrote it: text is bytes, and instances may form cycles."""
    out, memo = [pickle.PROTO + b"\x02"], {}

    def name(dotted):
        out.append(pickle.GLOBAL + "{}\n{}\n".format(*dotted.rsplit(".", 1)).encode())

    def build(state):
        if state is not None:
            write(state)
            out.append(pickle.BUILD)

    def write(value):
        match value:
            case Instance() if value in memo:
                out.append(pickle.LONG_BINGET + memo[value])
            case Instance():
                out.append(pickle.MARK * value.old_style)
                name(value.name)
                out.append(pickle.OBJ if value.old_style else pickle.EMPTY_TUPLE + pickle.NEWOBJ)
                memo[value] = struct.pack("<I", len(memo))
                out.append(pickle.LONG_BINPUT + memo[value])
                build(value.state)
            case Reference():
                name(value.name)
            case Call():
                name(value.name)
                write(value.arguments)
                out.append(pickle.REDUCE)
                build(value.state)
            case np.ndarray():
                state = (1, value.shape, _dtype(value), value.flags.fnc, value.tobytes("A"))
                empty = (Reference("numpy.ndarray"), (0,), "b")
                write(Call("numpy.core.multiarray._reconstruct", empty, state))
            case np.generic():
                write(Call("numpy.core.multiarray.scalar", (_dtype(value), value.tobytes())))
            case str() | bytes():
                data = value.encode() if isinstance(value, str) else value
                out.append(pickle.BINSTRING + struct.pack("<i", len(data)) + data)
            case dict() | list() | tuple():
                is_dict = isinstance(value, dict)
                out.append(pickle.MARK)
                for item in [each for pair in value.items() for each in pair] if is_dict else value:
                    write(item)
                out.append({dict: pickle.DICT, list: pickle.LIST, tuple: pickle.TUPLE}[type(value)])
            case _:
                out.append(pickle.dumps(value, 2)[2:-1])

    write(root)
    return b"".join([*out, pickle.STOP])


def _dtype(value):
    order, code = value.dtype.str[0], value.dtype.str[1:]
    return Call("numpy.dtype", (code, 0, 1), (3, order, None, None, None, -1, -1, 0))


def shared(array, on_gpu=False):
    name = "theano.tensor.sharedvar.TensorSharedVariable"
    if on_gpu:
        name = "theano.sandbox.cuda.var.CudaNdarraySharedVariable"
        array = Call("theano.sandbox.cuda.type.CudaNdarray_unpickler", (array,))
    container = Instance("theano.gof.link.Container", {"storage": [array]})
    return Instance(name, {"container": container})


class Builder:
    """Lasagne's layers, or with `first_era` those that `CNNQLearner` was made of."""

    def __init__(self, on_gpu=False, first_era=False):
        self._random = np.random.default_rng(0)
        self._on_gpu, self._first_era = on_gpu, first_era

    def input(self, *shape):
        if self._first_era:
            sizes = dict(zip(("n_features", "width", "height"), shape, strict=True))
            return Layer("layers.Input2DLayer", sizes)
        return Layer("lasagne.layers.input.InputLayer", {"shape": (None, *shape)})

    def convolution(self, name, below, filters, size, step, **state):
        channels = _output_shape(below)[0]
        shape = (filters, channels, size, size)
        if name == FIRST_GPU or state.get("dimshuffle") is False:
            shape = (channels, size, size, filters)
        if name == FIRST_CPU:
            state = {"stride_x": step, "stride_y": step} | state
        elif name in (CUDA_CONVNET, FIRST_GPU):
            state = {"stride": step, "pad": 0} | state
        elif "strides" not in state:
            state = {"stride": (step, step), "pad": (0, 0)} | state
        return self._layer(name, below, shape, filters, "rectify", state)

    def dense(self, below, units, nonlinearity="rectify", bias=True):
        name = "lasagne.layers.dense.DenseLayer"
        if self._first_era:
            name = "layers.DenseLayer" if bias else "layers.DenseLayerNoBias"
        shape = (int(np.prod(_output_shape(below))), units)
        return self._layer(name, below, shape, units * bias, nonlinearity, {})

    def output(self, below, actions, bias=True):
        return self.dense(below, actions, "identity" if self._first_era else "linear", bias)

    def _layer(self, name, below, shape, biases, nonlinearity, state):
        scale = 2 / np.sqrt(np.prod(shape) / max(biases, 1))
        weights = self._random.normal(0, scale, shape).astype("f4")
        values = self._random.normal(0, 0.2, biases).astype("f4") if biases else None
        module = "layers" if self._first_era else "lasagne.nonlinearities"
        state = {
            "input_layer": below,
            "W": shared(weights, self._on_gpu),
            "b": shared(values, self._on_gpu) if biases else None,
            "nonlinearity": Reference(f"{module}.{nonlinearity}"),
        } | state
        return Layer(name, state, weights=weights, biases=values)


def passing(name, below):
    return Layer(name, {"input_layer": below})


def joined(*layers):
    return Layer("lasagne.layers.merge.ConcatLayer", {"input_layers": list(layers), "axis": 1})


def learner(output, **recorded):
    return Instance("q_network.DeepQLearner", {"l_out": output} | recorded, old_style=True)


def first_learner(output, **recorded):
    layers = [passing("layers.OutputLayer", output)]
    while "input_layer" in layers[0].state:
        layers.insert(0, layers[0].state["input_layer"])
    return Instance("cnn_q_learner.CNNQLearner", {"q_layers": layers} | recorded)


def nips_network(actions):
    make = Builder(on_gpu=True)
    layer = make.convolution(CUDNN, make.input(4, 84, 84), 16, 8, 4)
    return make.output(make.dense(make.convolution(CUDNN, layer, 32, 4, 2), 256), actions)


def forward(layer, screens=None, ram=None):
    """Inputs that are already scaled -> the layer's outputs."""
    state = layer.state
    if "input_layers" in state:
        return np.hstack([forward(each, screens, ram) for each in state["input_layers"]])
    if "input_layer" not in state:
        return ram if len(state.get("shape", ())) == 2 else screens
    x = forward(state["input_layer"], screens, ram)
    if layer.weights is None:
        return x
    biases = 0 if layer.biases is None else layer.biases
    if layer.weights.ndim == 2:
        x = x.reshape(len(x), -1) @ layer.weights + biases
    else:
        x = _convolve(layer, x) + biases[:, None, None]
    return np.maximum(x, 0) if state["nonlinearity"].name.endswith("rectify") else x


def _convolve(layer, x):
    state, size = layer.state, layer.weights.shape[2]
    step = np.ravel(state.get("stride") or state.get("strides") or state["stride_x"])[0]
    windows = np.lib.stride_tricks.sliding_window_view(x, (size, size), axis=(2, 3))
    windows = windows[:, :, ::step, ::step]
    if state.get("flip_filters", layer.name in (CPU, FIRST_CPU)):
        windows = windows[..., ::-1, ::-1]
    filters_last = layer.name == FIRST_GPU or state.get("dimshuffle") is False
    return np.einsum(f"bcyxij,{'cijf' if filters_last else 'fcij'}->bfyx", windows, layer.weights)


def _output_shape(layer):
    zeros = {len(shape): np.zeros((1, *shape)) for shape in _input_shapes(layer)}
    return forward(layer, zeros.get(3), zeros.get(1)).shape[1:]


def _input_shapes(layer):
    state = layer.state
    if "input_layer" in state:
        return _input_shapes(state["input_layer"])
    if "input_layers" in state:
        return [shape for each in state["input_layers"] for shape in _input_shapes(each)]
    return [state["shape"][1:] if "shape" in state else tuple(state.values())]
