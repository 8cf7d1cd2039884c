"""The named networks, fitted to an observation space."""

import math
from typing import Any, NamedTuple

import msgspec
import numpy as np

from glueq.agent.config import CoreSettings, NetworkSettings
from glueq.agent.networks.listed_layers import read_layers
from glueq.agent.registry import AGENTS
from glueq.common.errors import BadInputError
from glueq.common.frames import FRAME_SIZE
from glueq.glue.messages import Task
from glueq.glue.spaces import (
    LONGEST_KEPT_SIDE,
    MIN_LARGE_SIDE,
    Box,
    ImageLayout,
    Leaf,
    Space,
    as_image,
    describe,
    leaves,
)
from glueq.storage.action_layout import ActionLayout, actor_outputs
from glueq.storage.architecture import (
    Architecture,
    Branch,
    Convolution,
    Core,
    Dense,
    ImageSpec,
    ResidualStage,
)

_LONGEST_TABLE_SIDE = 256  # an array of two axes with sides up to this may be a table or a map
_LONGEST_TINY_SIDE = 12  # an image with a side up to this gets only one layer
_MIN_FULL_STRIDE_SIDE = 60  # below it, the named networks' strides would leave too few features


class ImagePlan(NamedTuple):
    """The frames that an image becomes, and the convolutions that read them."""

    rows: int
    columns: int
    convolutions: tuple[ImageSpec, ...]
    block: tuple[int, int]  # as in `Branch`


def plan_image(leaf: Box, image: ImageLayout, specs: tuple[ImageSpec, ...]) -> ImagePlan:
    """Plan an image's frames and layers.

    The image keeps its size, or shrinks by whole blocks of pixels. `specs` are the layers for an
    84×84 image.
    """
    block = _block(leaf, image)
    rows, columns = math.ceil(image.rows / block[0]), math.ceil(image.columns / block[1])
    if specs and isinstance(specs[-1], ResidualStage):
        return ImagePlan(rows, columns, _stages_for(min(rows, columns), specs), block)
    convolutions = tuple(each for each in specs if isinstance(each, Convolution))
    if convolutions and min(rows, columns) < MIN_LARGE_SIDE:
        convolutions = _small_convolutions(image, convolutions[0].layer_norm)
    elif convolutions and min(rows, columns) < _MIN_FULL_STRIDE_SIDE:
        first, *later = convolutions
        halved = msgspec.structs.replace(first, kernel=first.kernel // 2, stride=first.stride // 2)
        convolutions = (halved, *later)
    rows, columns = (_covered_side(side, convolutions) for side in (rows, columns))
    return ImagePlan(rows, columns, convolutions, block)


def _stages_for(side: int, stages: tuple[ImageSpec, ...]) -> tuple[ImageSpec, ...]:
    """Return the residual stages for an image of this side, with a ReLU after the last.

    Each stage halves the sides, so a small image gets fewer stages.
    """
    if side < MIN_LARGE_SIDE:
        stages = stages[: 1 if side <= _LONGEST_TINY_SIDE else 2]
    return *stages[:-1], msgspec.structs.replace(stages[-1], activation="relu")


def _block(leaf: Box, image: ImageLayout) -> tuple[int, int]:
    """Return the size of the blocks of pixels that are merged to shrink the image.

    Images of small integers are never shrunk, since they hold codes or flags that cannot be mixed.
    """
    is_brightness = image.brightest == 255 or np.dtype(leaf.dtype).kind == "f"
    longest_kept = _LONGEST_TABLE_SIDE if len(leaf.shape) == 2 else LONGEST_KEPT_SIDE
    if not is_brightness or min(image.rows, image.columns) <= longest_kept:
        return 1, 1
    return math.ceil(image.rows / FRAME_SIZE), math.ceil(image.columns / FRAME_SIZE)


def _covered_side(side: int, convolutions: tuple[Convolution, ...]) -> int:
    """Return the smallest side, from `side` up, at which the strides leave no row unread."""
    convolutions = tuple(each for each in convolutions if not each.pools)  # pooling reads every row
    for each in convolutions:
        side = max(math.ceil((side - each.kernel) / each.stride), 0) + 1
    for each in reversed(convolutions):
        side = (side - 1) * each.stride + each.kernel
    return side


def _small_convolutions(image: ImageLayout, layer_norm: bool) -> tuple[Convolution, ...]:
    if min(image.rows, image.columns) <= _LONGEST_TINY_SIDE:
        return (Convolution(16, 3, 1, layer_norm),)
    return Convolution(16, 4, 2, layer_norm), Convolution(32, 3, 1, layer_norm)


MAX_INPUTS = 2**20
MAX_WEIGHTS = 2**26

_RAM_DIVISOR = 256.0


class Layout(NamedTuple):
    """The layers of one `--network-type`."""

    convolutions: tuple[ImageSpec, ...]
    hidden: tuple[Dense, ...]
    # The layers before the branches join, in the networks of Sygnowski and Michalewski (2016).
    ram_hidden: tuple[Dense, ...] | None = None
    screen_hidden: tuple[Dense, ...] = ()
    dropout: float = 0.0


_NIPS = Convolution(16, 8, 4), Convolution(32, 4, 2)
_FAST = Convolution(16, 8, 4, True), Convolution(32, 4, 2, True), Convolution(32, 3, 1, True)
_POOLED = (
    Convolution(16, 8, 4, True, reads_differences=True),
    Convolution(32, 3, 1, True, padding=1, pools=True),
    Convolution(64, 3, 1, True, pools=True),
)
_IMPALA = ResidualStage(16), ResidualStage(32), ResidualStage(32)

LAYOUTS = {
    "nips": Layout(_NIPS, (Dense(256),)),
    "nature": Layout(
        (Convolution(32, 8, 4), Convolution(64, 4, 2), Convolution(64, 3, 1)), (Dense(512),)
    ),
    "linear": Layout((), ()),
    "fast": Layout(_FAST, (Dense(256, layer_norm=True),)),
    "pooled": Layout(_POOLED, (Dense(256, layer_norm=True),)),
    "impala": Layout(_IMPALA, (Dense(256, layer_norm=True),)),
    "dense": Layout((), (Dense(128, layer_norm=True),) * 2),
    "wide": Layout((), (Dense(256, layer_norm=True),) * 2),
    "just_ram": Layout((), (Dense(128),) * 2, ()),
    "big_ram": Layout((), (Dense(128),) * 4, ()),
    "ram_dropout": Layout((), (Dense(128),) * 2, (), dropout=0.5),
    "mixed_ram": Layout(_NIPS, (), (), (Dense(256),)),
    "big_mixed_ram": Layout(_NIPS, (Dense(256),), (Dense(128),) * 2, (Dense(256),)),
}


def plan_architecture(
    observations: Space, actions: int, settings: NetworkSettings, **switches: Any
) -> Architecture:
    """Return the network for these observations and this many outputs, unless it is too large.

    `switches` are further fields of the `Architecture`, such as those of a Q-network's head.
    """
    layout = LAYOUTS[settings.network_type]
    branches = tuple(
        _plan_branch(name, leaf, layout, settings) for name, leaf in leaves(observations).items()
    )
    if not branches or not all(0 < branch.frame_size <= MAX_INPUTS for branch in branches):
        raise BadInputError(
            f"each part of an observation must give 1 to {MAX_INPUTS:,} inputs, but the "
            f"observation space is {describe(observations)}"
        )
    architecture = Architecture(
        branches,
        settings.phi_length,
        tuple(each.dense for each in read_layers(settings.layer)) or layout.hidden,
        actions,
        output_bias=settings.network_type != "linear" or bool(settings.layer),
        dropout=layout.dropout,
        **switches,
    )
    if (weights := sum(map(math.prod, architecture.weight_shapes().values()))) > MAX_WEIGHTS:
        raise BadInputError(
            f"the network would have {weights:,} weights, above the limit of {MAX_WEIGHTS:,}; "
            + _how_to_shrink(architecture)
            + ", or lower the --network-width" * (settings.network_width > 1)
        )
    return architecture


def _how_to_shrink(architecture: Architecture) -> str:
    """Return advice that names the settings which make the largest layer large."""
    *hidden, output = architecture.layers()
    outputs, inputs = output.weight_shape
    largest = max(math.prod(layer.weight_shape) for layer in (*hidden, output))
    if outputs * inputs < largest or (not hidden and inputs > outputs):
        stacks = architecture.history_frames > 1
        advice = "choose smaller layers or observations" + ", or a shorter --phi-length" * stacks
        return advice + ", or fewer --recurrent-units" * bool(architecture.core)
    cause = f"its last layer joins {inputs:,} inputs to {architecture.actions:,} actions"
    if support := architecture.support:
        return f"{cause} × {support.atoms} atoms, so use --atoms 0 or --agent ppo"
    if architecture.quantiles:
        return f"{cause} × {architecture.quantiles} quantiles, so use --quantiles 0 or --agent ppo"
    return f"{cause}, so choose a smaller last --layer or fewer actions"


def plan_core(settings: CoreSettings | None) -> Core | None:
    """Return the recurrent core that the settings ask for, if any."""
    if settings is None or settings.recurrent == "off":
        return None
    return Core(settings.recurrent, settings.recurrent_units, settings.reward_input)


def plan_actor(
    agent: str, task: Task, settings: NetworkSettings, core: Core | None = None
) -> Architecture:
    """Return the architecture of that agent's actor.

    A stochastic actor with convolutions or a core also gives the state's value, to save a pass.
    """
    bare = plan_architecture(task.observations, 1, settings)
    if bare.dropout or any(layer.l1 or layer.l2 for layer in read_layers(settings.layer)):
        what = "--network-type ram_dropout" if bare.dropout else "l1 or l2 in a --layer"
        raise BadInputError(f"{what} and --agent {agent} cannot combine")
    is_stochastic = AGENTS[agent].model == "stochastic_actor"
    is_costly = core or any(branch.convolutions for branch in bare.branches)
    critics = 0 if is_stochastic and is_costly else 1
    outputs = actor_outputs(ActionLayout(task.actions), critics)
    return plan_architecture(task.observations, outputs, settings, core=core)


def summarise(architecture: Architecture) -> str:
    """Describe the network in a few words, as in "convolutional (16, 32 filters; 256 units)"."""
    if core := architecture.core:
        encoder = summarise(msgspec.structs.replace(architecture, core=None))
        return f"{encoder}, with a recurrent core ({core.cell}, {core.units} units)"
    if module := architecture.module:
        return f"on the encoder {module.name}" if module.features else module.name
    specs = [layer.spec for layer in architecture.layers()[:-1]]
    filters = ", ".join(str(each.filters) for each in specs if isinstance(each, ImageSpec))
    units = ", ".join(str(each.units) for each in specs if isinstance(each, Dense))
    if filters:
        kind = "residual" if ResidualStage in map(type, specs) else "convolutional"
        return f"{kind} ({filters} filters; {units or 'no hidden'} units)"
    return f"dense ({units} units)" if units else "linear"


def _plan_branch(name: str, leaf: Leaf, layout: Layout, settings: NetworkSettings) -> Branch:
    if not isinstance(leaf, Box):
        return Branch(name, "one_hot", (len(leaf.counts),), leaf.counts)
    image = as_image(leaf)
    if image is None:
        return _plan_vector_branch(name, leaf, layout, settings)

    is_float = np.dtype(leaf.dtype).kind == "f"
    plan = plan_image(leaf, image, layout.convolutions)
    is_greyed = image.is_colour and image.is_large and not settings.keep_colour
    channels = image.frames * (1 if is_greyed else image.channels)
    return Branch(
        name,
        "picture",
        plan[:2] if channels == 1 else (*plan[:2], channels),
        divisor=float(image.brightest),
        normalised=settings.normalise_observations,
        convolutions=tuple(
            msgspec.structs.replace(each, filters=each.filters * settings.network_width)
            for each in plan.convolutions
        ),
        hidden=layout.screen_hidden,
        block=None if plan[:2] == image[:2] else plan.block,
        dtype="float32" if is_float else None,
    )


def _plan_vector_branch(name: str, leaf: Box, layout: Layout, settings: NetworkSettings) -> Branch:
    is_binary = np.dtype(leaf.dtype).kind != "f" and min(leaf.low) == 0 and max(leaf.high) == 1
    is_bytes = leaf.dtype == "uint8" and max(leaf.high) == 255
    normalised = settings.normalise_observations and not is_binary
    is_wide = normalised and _outgrows_float32(leaf)
    return Branch(
        name,
        "vector",
        (math.prod(leaf.shape),),
        divisor=_RAM_DIVISOR if is_bytes else 1.0,
        normalised=normalised,
        hidden=layout.ram_hidden or (),
        stacked=layout.ram_hidden is None,
        dtype="float64" if is_wide else None,
    )


def _outgrows_float32(leaf: Box) -> bool:
    """Return whether the leaf's values need float64, as a clock or a map coordinate may."""
    if np.dtype(leaf.dtype).kind == "f":
        return np.dtype(leaf.dtype).itemsize > 4
    return np.dtype(leaf.dtype).itemsize > 2 and max(-min(leaf.low), max(leaf.high)) > 2**24
