"""Which layers of a network the native kernels can run. The rest run on torch."""

import itertools

import numpy as np

from glueq.storage.architecture import Architecture, Convolution, Dense, Layer

_LEAST_DENSE_INPUTS = 16  # one vector of the widest instruction set
_LEAST_OUTPUT_WEIGHTS = 2**15


def covered_layers(architecture: Architecture, index: int) -> list[Layer]:
    """A branch's convolutions of bytes, and the plain ReLU layers that follow them alone."""
    branch = architecture.branches[index]
    taps = [each.kernel / each.stride for each in branch.convolutions if type(each) is Convolution]
    if not taps or len(taps) < len(branch.convolutions) or branch.frame_dtype != np.uint8:
        return []
    if not taps[0].is_integer() or not set(taps[1:]) <= {2, 3}:
        return []
    layers = architecture.branch_layers(index)[0]
    has_additions = architecture.noisy or architecture.dropout or architecture.action_input
    if len(architecture.branches) == 1 and not has_additions:
        layers += architecture.joint_layers()[:-1]
    return list(itertools.takewhile(_is_plain, layers))


def covers_output(architecture: Architecture) -> bool:
    """Whether the output layer is plain, and so wide that the kernels repay their call."""
    if not architecture.has_own_layers or architecture.noisy or architecture.action_input:
        return False
    units, inputs = architecture.joint_layers()[-1].weight_shape
    is_plain = architecture.output_bias and not architecture.dropout
    return is_plain and inputs >= _LEAST_DENSE_INPUTS and units * inputs >= _LEAST_OUTPUT_WEIGHTS


def covered_multiplications(architecture: Architecture) -> int:
    """That part of `Architecture.multiplications`."""
    indices = range(len(architecture.branches))
    return sum(layer.multiplications for i in indices for layer in covered_layers(architecture, i))


def _is_plain(layer: Layer) -> bool:
    if not isinstance(layer.spec, Dense):
        return True
    is_wide = layer.weight_shape[1] >= _LEAST_DENSE_INPUTS
    return is_wide and layer.spec.activation == "relu" and layer.spec.bias
