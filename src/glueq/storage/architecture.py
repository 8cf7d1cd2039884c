"""The shape of a network, as plain data that a network file can hold.

Each leaf of the observation feeds one branch. The branches' outputs are joined and pass through
the hidden layers to one output for each action.
"""

import math
from typing import TYPE_CHECKING, Annotated, Literal, NamedTuple

import msgspec

from glueq.common.errors import BadInputError
from glueq.common.settings import flag
from glueq.common.user_code import EXTERNAL

if TYPE_CHECKING:
    import numpy as np

# For one state. Below it, a GPU, bf16 or more threads cost more than they gain.
LARGE_NETWORK_MULTIPLICATIONS = 1_000_000

Positive = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
Activation = Literal["relu", "linear", "leaky_relu", "elu", "tanh", "sigmoid", "softmax"]

ACTION_LEAF = "(action)"  # of the branch by which a critic reads the action

_USUAL_DTYPES = {"picture": "uint8", "vector": "float32", "one_hot": "int32"}


class Convolution(msgspec.Struct, frozen=True):
    """A square, unpadded convolution, followed by a ReLU."""

    filters: Positive
    kernel: Positive
    stride: Positive
    layer_norm: bool = False


class Dense(msgspec.Struct, frozen=True):
    """A fully connected layer."""

    units: Positive
    activation: Activation = "relu"
    layer_norm: bool = False
    bias: bool = True


class Support(msgspec.Struct, frozen=True):
    """The returns over which a categorical network spreads its belief.

    They are evenly spaced or, with `sinh`, their inverse sinh is: dense near 0, and sparse far out.
    """

    atoms: Annotated[int, msgspec.Meta(ge=2, le=1024)]
    low: Annotated[float, msgspec.Meta(ge=-3e38)]
    high: Annotated[float, msgspec.Meta(le=3e38)]
    spacing: Literal["even", "sinh"] = "even"


class UserModule(msgspec.Struct, frozen=True):
    """A user's own module. The name is a label: it is never loaded.

    With `features` it is an encoder, in place of the branches' layers; else it replaces all layers.
    """

    name: str
    arguments: tuple[str, ...]
    shapes: dict[str, tuple[int, ...]]
    features: Annotated[int, msgspec.Meta(ge=0, le=2**24)] = 0

    @property
    def setting(self) -> str:
        """The one that supplies it."""
        return "encoder" if self.features else "network_module"

    def not_supplied(self) -> BadInputError:
        name = self.name.removeprefix(EXTERNAL)
        return BadInputError(
            f"the network is the module {name}, and glueq loads no code that a file names; "
            f"pass {flag(self.setting)} {name if ':' in name else 'FILE.py:' + name}"
        )


class Branch(msgspec.Struct, frozen=True):
    """How one leaf of the observation is preprocessed, and the layers that read it alone."""

    leaf: str
    kind: Literal["picture", "vector", "one_hot"]
    # One frame, once prepared: rows × columns (× channels) for an image, else a flat length.
    frame_shape: Annotated[tuple[Positive, ...], msgspec.Meta(min_length=1, max_length=3)]
    counts: tuple[Positive, ...] = ()  # how many values each element of a one_hot frame can take
    divisor: Annotated[float, msgspec.Meta(gt=0)] = 1.0
    normalised: bool = False  # by the weights `NAME.mean` and `NAME.deviation`, not by `divisor`
    convolutions: tuple[Convolution, ...] = ()
    hidden: tuple[Dense, ...] = ()
    stacked: bool = True  # else it reads the newest frame alone
    # An image is padded to whole blocks of these rows and columns, each of which becomes a pixel.
    # Without a block, it is resized bilinearly to `frame_shape`.
    block: tuple[Positive, Positive] | None = None
    dtype: Literal["float32", "float64"] | None = None  # of its frames, if not its kind's usual one

    @property
    def frame_dtype(self) -> "np.dtype":
        import numpy as np  # here, since --help imports this module

        return np.dtype(self.dtype or _USUAL_DTYPES[self.kind])

    @property
    def frame_size(self) -> int:
        """The number of inputs that one frame gives."""
        return sum(self.counts) if self.kind == "one_hot" else math.prod(self.frame_shape)


class Layer(NamedTuple):
    """One layer of an `Architecture`, with its name and sizes worked out."""

    name: str
    weight_shape: tuple[int, ...]  # PyTorch's order: outputs first
    stride: int = 0  # 0 for a dense layer
    has_bias: bool = True
    positions: int = 1  # at which a convolution is applied
    activation: Activation = "relu"
    layer_norm: bool = False

    @property
    def multiplications(self) -> int:
        return math.prod(self.weight_shape) * self.positions


class Architecture(msgspec.Struct, frozen=True):
    """A whole network: branches, the hidden layers after their join, and the head."""

    branches: Annotated[tuple[Branch, ...], msgspec.Meta(min_length=1)]
    history_frames: Positive
    hidden: tuple[Dense, ...]
    actions: Positive
    dueling: bool = False  # the output layer then gives the state's value first
    output_bias: bool = True
    support: Support | None = None  # each output is then a logit for each atom
    action_input: bool = False  # a one-hot action joins the branches, and there is one output
    noisy: bool = False  # the layers after the join also have `NAME.weight_noise` and `.bias_noise`
    dropout: Annotated[float, msgspec.Meta(ge=0, lt=1)] = 0.0  # of those layers' inputs
    module: UserModule | None = None
    # Above 0, each output is this many quantiles of the return, whose mean is its value.
    quantiles: Annotated[int, msgspec.Meta(ge=0, le=1024)] = 0

    @property
    def observed_branches(self) -> list[Branch]:
        return [branch for branch in self.branches if branch.leaf != ACTION_LEAF]

    @property
    def has_own_layers(self) -> bool:
        """Whether it has layers of glueq's, as it does unless a user's module replaces all."""
        return not self.module or bool(self.module.features)

    def features(self) -> int:
        """How many the head reads: the output layer or, with `action_input`, all joint layers."""
        if self.action_input:
            return self.joint_layers()[0].weight_shape[1] - self.actions
        return self.joint_layers()[-1].weight_shape[1]

    def frames_read(self, branch: Branch) -> int:
        return self.history_frames if branch.stacked else 1

    def branch_layers(self, index: int) -> tuple[list[Layer], int]:
        """The branch's layers, and the number of features that it puts out."""
        branch, layers, prefix = self.branches[index], [], f"branch{index + 1}_"
        features = self.frames_read(branch) * branch.frame_size
        if branch.convolutions:
            rows, columns = branch.frame_shape[:2]
            channels = features // (rows * columns)
            for number, convolution in enumerate(branch.convolutions, 1):
                filters, kernel, stride, layer_norm = msgspec.structs.astuple(convolution)
                shape = (filters, channels, kernel, kernel)
                channels = filters
                rows, columns = (max((side - kernel) // stride + 1, 0) for side in (rows, columns))
                name = f"{prefix}conv{number}"
                layers.append(Layer(name, shape, stride, True, rows * columns, "relu", layer_norm))
            features = channels * rows * columns
        dense, features = _dense_layers(prefix, branch.hidden, features)
        return layers + dense, features

    def joint_layers(self) -> list[Layer]:
        """The hidden layers after the join, then the output layer."""
        widths = [self.branch_layers(index)[1] for index in range(len(self.branches))]
        if self.module:
            widths[: len(self.observed_branches)] = [self.module.features]
        features = sum(widths)
        features += self.actions * self.action_input
        hidden, features = _dense_layers("", self.hidden, features)
        outputs = 1 if self.action_input else self.actions + self.dueling
        shape = (outputs * (self.support.atoms if self.support else self.quantiles or 1), features)
        return [*hidden, Layer("output", shape, has_bias=self.output_bias, activation="linear")]

    def layers(self) -> list[Layer]:
        if not self.has_own_layers:
            return []
        indices = range(len(self.branches))
        return [layer for i in indices for layer in self.branch_layers(i)[0]] + self.joint_layers()

    def multiplications(self) -> int:
        """The work of one forward pass on one state. For a user's module, a guess."""
        shapes = self.module.shapes.values() if self.module else ()
        guess = sum(math.prod(shape) * (100 if len(shape) > 2 else 1) for shape in shapes)
        return guess + sum(layer.multiplications for layer in self.layers())

    def weight_shapes(self) -> dict[str, tuple[int, ...]]:
        """Every array that a network of this shape holds, by name."""
        shapes = {}
        for index, branch in enumerate(self.branches):
            if branch.normalised:
                shapes[f"branch{index + 1}_input.mean"] = branch.frame_shape
                # Pixels share one deviation: their own would blow up those that rarely change.
                shared = branch.kind == "picture"
                shapes[f"branch{index + 1}_input.deviation"] = () if shared else branch.frame_shape
                if branch.dtype == "float64":  # what the mean lost by being a float32 weight
                    shapes[f"branch{index + 1}_input.mean_remainder"] = branch.frame_shape
        if self.module:
            shapes |= {f"module.{name}": shape for name, shape in self.module.shapes.items()}
        noisy = self.joint_layers() if self.noisy else []
        for layer in self.layers():
            for suffix in ("", "_noise") if layer in noisy else ("",):
                shapes[f"{layer.name}.weight{suffix}"] = layer.weight_shape
                if layer.has_bias:
                    shapes[f"{layer.name}.bias{suffix}"] = layer.weight_shape[:1]
        return shapes


def _dense_layers(prefix: str, dense: tuple[Dense, ...], features: int) -> tuple[list[Layer], int]:
    layers = []
    for number, each in enumerate(dense, 1):
        name, shape = f"{prefix}dense{number}", (each.units, features)
        layers.append(Layer(name, shape, 0, each.bias, 1, each.activation, each.layer_norm))
        features = each.units
    return layers, features
