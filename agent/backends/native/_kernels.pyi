"""The C++ extension. Its arrays are contiguous float32 unless said otherwise.

A wrong type raises TypeError, a wrong shape or layout ValueError, and a wrong index IndexError.
"""

from collections.abc import Sequence

import numpy as np

def instruction_sets() -> list[str]:
    """Those that this processor has, the fastest last."""

class Kernels:
    """An instruction set and a pool of threads. Several Python threads may use it at once."""

    def __init__(self, instruction_set: str, threads: int) -> None: ...
    @property
    def multiply_adds(self) -> int:
        """The arithmetic in its matrix products so far."""

    def adam(
        self,
        parameters: Sequence[np.ndarray],
        gradients: Sequence[np.ndarray],
        means: Sequence[np.ndarray],
        mean_squares: Sequence[np.ndarray],
        count: float,
        learning_rate: float,
        beta1: float,
        beta2: float,
        epsilon: float,
        weight_decay: float,
    ) -> None:
        """Step number `count` of AdamW, in place. Only arrays of two or more axes decay."""

    def convolve(
        self,
        frames: np.ndarray,
        mean: np.ndarray | None,
        divisor: float,
        layers: Sequence[tuple[np.ndarray, np.ndarray, int, bool]],
        for_backward: bool,
        jitters: np.ndarray | None = None,
    ) -> ConvolutionPass:
        """Convolutions, each with an optional LayerNorm and a ReLU, of (frames − mean) / divisor.

        `frames` is bytes [B, history, rows, columns, channels], with any strides on the first two
        axes. A layer is its weight [filters, kernel, kernel, channels], bias, stride and LayerNorm.
        `jitters` is [B, 3], as `glueq.agent.networks.jitter` has them.
        """

    def dense(
        self,
        input: np.ndarray,
        weight: np.ndarray,
        bias: np.ndarray,
        layer_norm: bool,
        is_output: bool = False,
    ) -> DensePass:
        """A dense layer of [B, features], with an optional LayerNorm and a ReLU.

        An output layer has neither, and is in fp32 whatever the instruction set.
        """

class ConvolutionPass:
    output: np.ndarray
    """[B, filters × rows × columns]"""

    def backward(self, gradient: np.ndarray, lowest: int) -> list[np.ndarray]:
        """The gradients of the weight and bias of each layer from number `lowest` on."""

class DensePass:
    output: np.ndarray
    """[B, units]"""

    def backward(
        self, gradient: np.ndarray, to_input: bool
    ) -> tuple[np.ndarray | None, np.ndarray, np.ndarray]:
        """The gradients of the input, the weight and the bias."""
