"""The shape of a network, as plain data that a network file can hold.

Each leaf of the observation feeds one branch. The branches' outputs are joined and pass through
the hidden layers to one output for each action. A layer's spec says what the layer holds and what
shape it gives, so that a file can be checked without torch. `agent/networks/layers.py` runs it.
"""

import math
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, NamedTuple, TypeAlias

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
Shape: TypeAlias = tuple[int, ...]  # in PyTorch's order: channels or outputs first

ACTION_LEAF = "(action)"  # of the branch by which a critic reads the action
CONTEXT_LEAF = "(context)"  # of what a recurrent core reads beside the observation

_USUAL_DTYPES = {"picture": "uint8", "vector": "float32", "one_hot": "int32"}


def _pooled(sides: Shape) -> Shape:
    return tuple((side + 1) // 2 for side in sides)


class Convolution(msgspec.Struct, frozen=True, tag_field="kind", tag="convolution"):
    """A square convolution, followed by any pooling, any LayerNorm and a ReLU."""

    label: ClassVar[str] = "conv"  # in the layer's name

    filters: Positive
    kernel: Positive
    stride: Positive
    layer_norm: bool = False
    padding: Annotated[int, msgspec.Meta(ge=0, le=1)] = 0
    pools: bool = False  # by the maximum of 3×3 windows, which halves the sides
    # As a first layer, it reads the newest frame and the differences between consecutive frames.
    reads_differences: bool = False

    def output_shape(self, inputs: Shape) -> Shape:
        sides = self._convolved(inputs)
        return self.filters, *(_pooled(sides) if self.pools else sides)

    def weight_shapes(self, inputs: Shape) -> dict[str, Shape]:
        weight = self.filters, inputs[0], self.kernel, self.kernel
        return {"weight": weight, "bias": (self.filters,)}

    def multiplications(self, inputs: Shape) -> int:
        return self.filters * math.prod(self._convolved(inputs)) * inputs[0] * self.kernel**2

    def describe(self, inputs: Shape) -> str:
        size = f"{inputs[0]}×{self.kernel}×{self.kernel}"
        traits = ", pooled" * self.pools + ", on frame differences" * self.reads_differences
        return f"a convolution ({self.filters} filters of {size}, stride {self.stride}{traits})"

    def _convolved(self, inputs: Shape) -> Shape:
        reach = self.kernel - 2 * self.padding
        return tuple(max((side - reach) // self.stride + 1, 0) for side in inputs[1:])


class ResidualStage(msgspec.Struct, frozen=True, tag_field="kind", tag="residual_stage"):
    """A stage of Impala's encoder: a convolution, pooling, and two residual blocks of two more."""

    label: ClassVar[str] = "stage"
    layer_norm: ClassVar[bool] = False
    reads_differences: ClassVar[bool] = False

    filters: Positive
    activation: Activation = "linear"

    def output_shape(self, inputs: Shape) -> Shape:
        return self.filters, *_pooled(inputs[1:])

    def weight_shapes(self, inputs: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {}
        for number, channels in enumerate([inputs[0]] + [self.filters] * 4, 1):
            shapes[f"conv{number}.weight"] = self.filters, channels, 3, 3
            shapes[f"conv{number}.bias"] = (self.filters,)
        return shapes

    def multiplications(self, inputs: Shape) -> int:
        return 9 * self.filters * (math.prod(inputs) + 4 * math.prod(self.output_shape(inputs)))

    def describe(self, inputs: Shape) -> str:
        return f"a residual stage (from {inputs[0]} channels to {self.filters})"


ImageSpec: TypeAlias = Convolution | ResidualStage
"""The layers that read feature maps. A file tells them apart by their `kind`."""


class Dense(msgspec.Struct, frozen=True):
    """A fully connected layer."""

    label: ClassVar[str] = "dense"
    reads_differences: ClassVar[bool] = False

    units: Positive
    activation: Activation = "relu"
    layer_norm: bool = False
    bias: bool = True

    def output_shape(self, inputs: Shape) -> Shape:
        return (self.units,)

    def weight_shapes(self, inputs: Shape) -> dict[str, Shape]:
        shapes: dict[str, Shape] = {"weight": (self.units, math.prod(inputs))}
        return shapes | {"bias": (self.units,)} if self.bias else shapes

    def multiplications(self, inputs: Shape) -> int:
        return self.units * math.prod(inputs)

    def describe(self, inputs: Shape) -> str:
        bias = "" if self.bias else ", no bias"
        return f"dense ({math.prod(inputs)} inputs, {self.units} units{bias})"


class Core(msgspec.Struct, frozen=True):
    """A recurrent layer. It reads features and the last action, and passes the features on too.

    Its `inputs` are the numbers of those features, and of the network's actions.
    """

    label: ClassVar[str] = "core"
    layer_norm: ClassVar[bool] = False

    cell: Literal["gru", "lstm"]
    units: Positive
    reads_reward: bool = True

    @property
    def memory_size(self) -> int:
        """Return how many numbers the core carries from step to step."""
        return self.units * (1 if self.cell == "gru" else 2)

    def output_shape(self, inputs: Shape) -> Shape:
        return (inputs[0] + self.units,)

    def weight_shapes(self, inputs: Shape) -> dict[str, Shape]:
        gates = self.units * (3 if self.cell == "gru" else 4)
        weight = gates, sum(inputs) + self.reads_reward
        return {"weight": weight, "bias": (gates,), "memory_weight": (gates, self.units)}

    def multiplications(self, inputs: Shape) -> int:
        shapes = self.weight_shapes(inputs)
        return math.prod(shapes["weight"]) + math.prod(shapes["memory_weight"])

    def describe(self, inputs: Shape) -> str:
        reward = " and the reward" * self.reads_reward
        reads = f"{inputs[0]} inputs, {inputs[1]} actions{reward}"
        return f"a recurrent core ({self.cell}, {reads}, {self.units} units)"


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
        """Return the name of the setting that supplies this module."""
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
    convolutions: tuple[ImageSpec, ...] = ()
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
    def reads_differences(self) -> bool:
        """Whether its first layer reads the differences between frames."""
        return bool(self.convolutions) and self.convolutions[0].reads_differences

    @property
    def frame_size(self) -> int:
        """The number of inputs that one frame gives."""
        return sum(self.counts) if self.kind == "one_hot" else math.prod(self.frame_shape)

    def statistics_shapes(self) -> dict[str, Shape]:
        """Return the shapes of the arrays by which the branch is normalised."""
        if not self.normalised:
            return {}
        # Pixels share one deviation: their own would blow up those that rarely change.
        deviation = () if self.kind == "picture" else self.frame_shape
        shapes = {"mean": self.frame_shape, "deviation": deviation}
        if self.dtype == "float64":  # what the mean lost by being a float32 weight
            shapes["mean_remainder"] = self.frame_shape
        return shapes


class Layer(NamedTuple):
    """A spec at its place in an `Architecture`."""

    name: str
    spec: ImageSpec | Dense | Core
    input_shape: Shape
    noisy: bool = False

    @property
    def output_shape(self) -> Shape:
        return self.spec.output_shape(self.input_shape)

    @property
    def weight_shape(self) -> Shape:
        """The shape of its first array."""
        return next(iter(self.weight_shapes().values()))

    @property
    def multiplications(self) -> int:
        return self.spec.multiplications(self.input_shape)

    def weight_shapes(self) -> dict[str, Shape]:
        """Its arrays, by their names within the layer."""
        own = self.spec.weight_shapes(self.input_shape)
        return own | {f"{name}_noise": shape for name, shape in own.items() if self.noisy}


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
    core: Core | None = None  # it comes just before the head

    @property
    def inputs(self) -> tuple[Branch, ...]:
        """The branches and, with a core, its context: a memory, the last action and its reward."""
        if self.core is None:
            return self.branches
        size = self.core.memory_size + self.actions + 1
        return *self.branches, Branch(CONTEXT_LEAF, "vector", (size,), stacked=False)

    @property
    def observed_branches(self) -> list[Branch]:
        return [branch for branch in self.branches if branch.leaf != ACTION_LEAF]

    @property
    def has_own_layers(self) -> bool:
        """Whether it has layers of glueq's, as it does unless a user's module replaces all."""
        return not self.module or bool(self.module.features)

    def features(self) -> int:
        """Count the features that the head reads.

        The head is the output layer or, with `action_input`, all the joint layers.
        """
        return self._encoded() + (self.core.units if self.core else 0)

    def frames_read(self, branch: Branch) -> int:
        return self.history_frames if branch.stacked else 1

    def branch_layers(self, index: int) -> tuple[list[Layer], int]:
        """The branch's layers, and the number of features that it puts out."""
        branch, prefix = self.branches[index], f"branch{index + 1}_"
        shape: Shape = (self.frames_read(branch) * branch.frame_size,)
        if branch.convolutions:
            rows, columns = branch.frame_shape[:2]
            shape = shape[0] // (rows * columns), rows, columns
        image_layers, shape = _stacked(prefix, branch.convolutions, shape)
        dense_layers, shape = _stacked(prefix, branch.hidden, shape)
        return image_layers + dense_layers, math.prod(shape)

    def joint_layers(self) -> list[Layer]:
        """The hidden layers after the join, then the output layer."""
        if self.action_input:
            hidden, shape = _stacked("", self.hidden, (self.features() + self.actions,))
        else:
            hidden, shape = _stacked("", self.hidden, (self._joined(),))[0], (self.features(),)
        outputs = 1 if self.action_input else self.actions + self.dueling
        units = outputs * (self.support.atoms if self.support else self.quantiles or 1)
        output = Layer("output", Dense(units, "linear", bias=self.output_bias), shape)
        return [layer._replace(noisy=self.noisy) for layer in (*hidden, output)]

    def layers(self) -> list[Layer]:
        if not self.has_own_layers:
            return []
        indices = range(len(self.branches))
        joint = self.joint_layers()
        if self.core:
            core = Layer(self.core.label, self.core, (self._encoded(), self.actions))
            joint.insert(0 if self.action_input else -1, core)
        return [layer for i in indices for layer in self.branch_layers(i)[0]] + joint

    def multiplications(self) -> int:
        """Count the multiplications of a forward pass on one state.

        For a user's module, the count is a guess.
        """
        shapes = self.module.shapes.values() if self.module else ()
        guess = sum(math.prod(shape) * (100 if len(shape) > 2 else 1) for shape in shapes)
        return guess + sum(layer.multiplications for layer in self.layers())

    def weight_shapes(self) -> dict[str, Shape]:
        """Every array that a network of this shape holds, by name."""
        shapes = {
            f"{input_name(index)}.{name}": shape
            for index, branch in enumerate(self.branches)
            for name, shape in branch.statistics_shapes().items()
        }
        if self.module:
            shapes |= {f"module.{name}": shape for name, shape in self.module.shapes.items()}
        for layer in self.layers():
            shapes |= {f"{layer.name}.{name}": each for name, each in layer.weight_shapes().items()}
        return shapes

    def _joined(self) -> int:
        """The number of features that the branches put out together."""
        widths = [self.branch_layers(index)[1] for index in range(len(self.branches))]
        if self.module:
            widths[: len(self.observed_branches)] = [self.module.features]
        return sum(widths)

    def _encoded(self) -> int:
        """The number of features that the encoder puts out."""
        return self.hidden[-1].units if self.hidden and not self.action_input else self._joined()


def input_name(index: int) -> str:
    """The name of the layer that scales a branch's frames. `index` counts from 0."""
    return f"branch{index + 1}_input"


def _stacked(
    prefix: str, specs: tuple[ImageSpec | Dense, ...], shape: Shape
) -> tuple[list[Layer], Shape]:
    """Return layers that each read the one before, and the shape that the last one gives."""
    layers = []
    for number, spec in enumerate(specs, 1):
        layers.append(Layer(f"{prefix}{spec.label}{number}", spec, shape))
        shape = spec.output_shape(shape)
    return layers, shape
