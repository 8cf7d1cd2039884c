"""The C++ kernels against torch in float64, on every instruction set that the processor has."""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn import functional

from glueq.agent.backends.native import kernels as native
from glueq.agent.backends.native.coverage import covered_layers
from glueq.agent.backends.native.encoder import NativeEncoder, NativeOutput
from glueq.agent.compute import Compute
from glueq.agent.networks.jitter import draw_jitters, jittered
from glueq.agent.networks.layouts import LAYOUTS
from glueq.environment.atari import AtariGame
from glueq.environment.roms import find_rom
from glueq.environment.settings import AtariSettings
from glueq.storage.architecture import Architecture, Branch, Convolution, Dense

from support import needs_compiler

pytestmark = needs_compiler

SETS = native.instruction_sets()
# The most that an array's error may be, as a share of its norm: of outputs, then of gradients.
FP32_BOUNDS, BF16_BOUNDS = (2e-5, 1e-4), (0.02, 0.02)


@functools.cache
def boxing_screens():
    random = np.random.default_rng(0)
    game = AtariGame(find_rom("boxing"), AtariSettings(), random)
    game.start()
    steps = (game.step({"": random.integers(18, size=())}) for _ in range(100))
    return np.array([step.observation[""] for step in steps])


def draw_frames(random, kind, batch, history, shape):
    """As the replay gives them: a view whose history is outermost in memory."""
    frames = random.integers(256, size=(history, batch, *shape), dtype="u1")
    if kind == "blank":
        frames[:] = random.choice([0, 87])
    elif kind != "noise":
        screens = boxing_screens()[random.integers(100, size=(history, batch))]
        screens = np.tile(screens, (2, 2))[:, :, : shape[0], : shape[1]]
        typical = slice(None, None, 2 if kind == "mixed" else 1)
        frames[:, typical] = screens.reshape(*screens.shape, *[1] * len(shape[2:]))[:, typical]
    return torch.from_numpy(frames.swapaxes(0, 1))


class Case:
    def __init__(self, seed, convolutions, hidden, kind, batch, history=4, shape=(84, 84)):
        random = np.random.default_rng(seed)
        branch = Branch("", "picture", shape, convolutions=convolutions)
        self.layers = covered_layers(Architecture((branch,), history, hidden, 2), 0)
        assert len(self.layers) == len(convolutions) + len(hidden)
        self.frames = draw_frames(random, kind, batch, history, shape)
        self.mean, self.divisor = None, 255.0
        if convolutions[0].layer_norm:
            mean = self.frames.float().mean((0, 1)).numpy() + random.normal(size=shape)
            self.mean, self.divisor = torch.tensor(mean, dtype=torch.float32), 20.0
        self.tensors, self.jitters = {}, None
        for layer in self.layers:
            fan_in = np.prod(layer.weight_shape[1:])
            weight = torch.tensor(random.normal(size=layer.weight_shape) * (2 / fan_in) ** 0.5)
            if isinstance(layer.spec, Convolution):
                weight = weight.contiguous(memory_format=torch.channels_last)
            bias = torch.tensor(random.normal(size=layer.weight_shape[0]) / 10)
            self.tensors[f"{layer.name}.weight"] = weight.float().requires_grad_()
            self.tensors[f"{layer.name}.bias"] = bias.float().requires_grad_()
        features = np.prod(self.layers[-1].output_shape)
        self.upstream = torch.tensor(random.normal(size=(batch, features)), dtype=torch.float32)

    def encode(self, instruction_set=None, threads=1):
        compute = Compute(torch.device("cpu"), threads=threads, kernels=instruction_set or SETS[-1])
        encoder = NativeEncoder(self.layers, self.tensors, compute)
        return encoder(self.frames, self.mean, self.divisor, self.jitters)

    def with_gradients(self, output):
        trained = [each for each in self.tensors.values() if each.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, trained, self.upstream)]

    def expected(self, moves_biases=False):
        """A ReLU within rounding of zero has no one right gradient, so its sample gets none.

        bf16 would flip some in every sample, so for it the biases are moved until none is near.
        """
        x = self.frames.double() - (0 if self.mean is None else self.mean.double())
        x = x if self.jitters is None else jittered(x, self.jitters.double(), row_axis=2)
        x = (x if x.ndim == 4 else x.movedim(4, 2).flatten(1, 2)) / self.divisor
        is_clear = torch.ones(len(x), dtype=torch.bool)
        for layer in self.layers:
            pair = [self.tensors[f"{layer.name}.{part}"].double() for part in ("weight", "bias")]
            if isinstance(layer.spec, Convolution):
                x = functional.conv2d(x, *pair, layer.spec.stride)
            else:
                x = functional.linear(x.flatten(1), *pair)
            if moves_biases:
                moves = (-1) ** torch.arange(x.shape[1]) * 3 * x.detach().abs().max()
                self.tensors[f"{layer.name}.bias"].data += moves
                x = x + moves.view(-1, *[1] * (x.ndim - 2))
            x = functional.layer_norm(x, x.shape[1:]) if layer.spec.layer_norm else x
            is_clear &= x.detach().flatten(1).abs().amin(1) > 3e-6 * x.detach().std()
            x = x.relu()
        assert is_clear.float().mean() > 0.5
        self.upstream *= is_clear[:, None]
        return self.with_gradients(x.flatten(1))

    def check(self):
        expected = self.expected()
        for name in SETS:
            found = self.with_gradients(self.encode(name, threads=2))
            with torch.no_grad():
                assert torch.equal(self.encode(name), found[0])
            if name == native.BF16:
                assert_close(found[:1], expected[:1], BF16_BOUNDS)
                expected = self.expected(moves_biases=True)
                assert_close(self.with_gradients(self.encode(name)), expected, BF16_BOUNDS)
            else:
                assert_close(found, expected, FP32_BOUNDS)


def assert_close(found, expected, bounds):
    for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
        assert (ours - theirs).norm() <= bounds[index > 0] * theirs.norm() + 1e-12, index


def named(network, kind="typical", batch=7):
    return Case(1, LAYOUTS[network].convolutions, LAYOUTS[network].hidden, kind, batch)


@pytest.mark.parametrize("kind", ["blank", "typical", "noise"])
@pytest.mark.parametrize(
    ("network", "batch"), [("fast", 1), ("fast", 32), ("nature", 7), ("nips", 7)]
)
def test_the_named_networks_equal_torchs(network, batch, kind):
    named(network, kind, batch).check()


@pytest.mark.parametrize("mean", ["none", "fractions", "background"])
@pytest.mark.parametrize(("shape", "pixels"), [((84, 84), 4), ((44, 52), 43), ((36, 36, 3), 2)])
def test_jittered_frames_equal_torchs(mean, shape, pixels):
    case = Case(2, LAYOUTS["fast"].convolutions, (), "mixed", 14, shape=shape)
    background = case.frames[::2].flatten(0, 1).median(dim=0).values.float()
    case.mean = {"none": None, "fractions": case.mean, "background": background}[mean]
    case.jitters = torch.from_numpy(draw_jitters(np.random.default_rng(0), 14, pixels, 0.05))
    case.check()


def test_shifted_frames_keep_the_sparse_form_if_the_mean_is_the_background():
    def multiply_adds(mean):
        case.mean, kernels = mean, native.load_kernels(SETS[-1], 1)
        before = kernels.multiply_adds
        case.encode()
        return kernels.multiply_adds - before

    case = Case(2, LAYOUTS["fast"].convolutions[:1], (), "typical", 8)
    case.jitters = torch.from_numpy(draw_jitters(np.random.default_rng(0), 8, 2, 0))
    background = case.frames.flatten(0, 1).median(dim=0).values.float()
    assert multiply_adds(background) < multiply_adds(background + 0.5) / 4


@pytest.mark.parametrize("instruction_set", SETS)
@pytest.mark.parametrize(("batch", "inputs", "units"), [(1, 16, 1), (33, 256, 779), (7, 130, 50)])
def test_the_output_layer_equals_torchs_in_fp32(instruction_set, batch, inputs, units):
    random = np.random.default_rng(0)
    *tensors, upstream = (
        torch.tensor(random.normal(size=shape), dtype=torch.float32, requires_grad=True)
        for shape in ((batch, inputs), (units, inputs), units, (batch, units))
    )
    compute = Compute(torch.device("cpu"), threads=2, kernels=instruction_set)
    layer = NativeOutput(SimpleNamespace(weight=tensors[1], bias=tensors[2]), compute)
    found, expected = (
        [output.detach(), *torch.autograd.grad(output, tensors, upstream)]
        for output in (layer(tensors[0]), functional.linear(*tensors))
    )
    assert_close(found, expected, FP32_BOUNDS)


def test_a_batch_of_256_equals_torchs():
    named("fast", "mixed", 256).check()


@pytest.mark.parametrize("seed", range(40))
def test_any_covered_shape_equals_torchs(seed):
    random = np.random.default_rng(seed)

    def pick(*options):
        return options[random.integers(len(options))]

    norm = pick(True, False)
    sizes = [pick((8, 4), (8, 4), (8, 4), (12, 4), (4, 4), (4, 2), (3, 1))]
    sizes += [pick((4, 2), (3, 1), (2, 1), (6, 2), (6, 3)) for _ in range(pick(0, 1, 2))]
    shape = random.integers(2, 6, size=2)
    for kernel, stride in reversed(sizes):  # with rows and columns that no output reads
        shape = (shape - 1) * stride + kernel + random.integers(stride, size=2)
    shape = (*np.minimum(shape, 168).tolist(), *pick((), (), (), (3,)))
    convolutions = tuple(Convolution(pick(5, 8, 16, 24, 35), *size, norm) for size in sizes)
    hidden = tuple(Dense(pick(17, 50, 64), layer_norm=norm) for _ in range(pick(0, 1, 2)))
    kind, batch = pick("blank", "typical", "noise", "mixed"), pick(1, 7, 7, 32, 37)
    Case(seed, convolutions, hidden, kind, batch, pick(1, 2, 4, 5), shape).check()


@pytest.mark.parametrize("frozen", [(0, 1), (2, 3), range(4), range(6), (6, 7), range(7)])
def test_frozen_layers_leave_the_others_gradients_right(frozen):
    case = named("fast", batch=2)
    for index in frozen:
        list(case.tensors.values())[index].requires_grad_(False)
    case.check()


@pytest.mark.parametrize("name", SETS)
def test_any_number_of_threads_gives_the_same_bits(name):
    case = named("fast", "mixed", 13)
    one, two, five = (case.with_gradients(case.encode(name, threads)) for threads in (1, 2, 5))
    assert all(map(torch.equal, one + one, two + five))


def test_two_networks_run_in_two_threads_at_once():
    cases = [named("fast"), named("nips", "noise")]

    def results(case):
        return [case.with_gradients(case.encode(threads=2)) for _ in range(5)]

    with ThreadPoolExecutor(2) as pool:
        for case, runs in zip(cases, pool.map(results, cases), strict=True):
            alone = case.with_gradients(case.encode())
            assert all(all(map(torch.equal, run, alone)) for run in runs)


def test_an_unchanged_background_costs_less_arithmetic_and_noise_no_more_than_the_dense_form():
    kernels, counts = native.load_kernels(SETS[-1], 1), {}
    for kind in ("blank", "typical", "noise"):
        case, before = Case(1, (Convolution(16, 8, 4),), (), kind, 8), kernels.multiply_adds
        case.encode()
        counts[kind] = kernels.multiply_adds - before
    one_frame = 21 * 21 * 64 * 16
    assert counts["blank"] == one_frame
    assert counts["typical"] < 0.2 * counts["noise"]
    assert counts["noise"] == (8 * 4 + 1) * one_frame


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("network", ["fast", "nips"])
def test_nan_and_infinity_reach_the_output(name, network):
    case = named(network, "blank", 1)
    for tensor in case.tensors.values():
        place = (1,) * tensor.ndim
        for value in (np.nan, np.inf):
            before, tensor.data[place] = tensor.data[place].item(), value
            assert not case.encode(name).isfinite().all()
            tensor.data[place] = before


def test_a_graph_can_be_differentiated_twice_but_not_after_its_weights_change():
    case = named("fast", batch=2)
    output, weight = case.encode().sum(), case.tensors["branch1_conv1.weight"]
    gc.collect()
    first, second = (torch.autograd.grad(output, weight, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


def test_frames_that_a_users_loss_has_rearranged_are_read_right():
    case = named("nips", batch=2)
    case.frames = case.frames.transpose(2, 3)
    case.check()


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_adam_and_adamw_equal_torchs(name, weight_decay):
    random = np.random.default_rng(0)
    ours = [random.normal(size=shape).astype("f4") for shape in [(), (3,), (7, 33), (70_001, 1)]]
    theirs = [torch.tensor(each, dtype=torch.float64) for each in ours]
    groups = [{"params": theirs[:2], "weight_decay": 0}, {"params": theirs[2:]}]
    optimizer = torch.optim.AdamW(groups, 0.01, (0.9, 0.999), 1e-4, weight_decay)
    moments = [[np.zeros_like(each) for each in ours] for _ in range(2)]
    for count in range(1, 6):
        gradients = [random.normal(0, 10.0**-count, each.shape).astype("f4") for each in ours]
        step = count, 0.01, 0.9, 0.999, 1e-4, weight_decay
        native.load_kernels(name, 2).adam(ours, gradients, *moments, *step)
        for each, gradient in zip(theirs, gradients, strict=True):
            each.grad = torch.tensor(gradient, dtype=torch.float64)
        optimizer.step()
    for found, expected in zip(ours, theirs, strict=True):
        np.testing.assert_allclose(found, expected, rtol=1e-6, atol=1e-6)


def test_an_unused_weights_moments_reach_zero_and_the_callers_denormals_stay():
    weight, gradient, mean, square = np.array([[1], [0], [1.2e-38], [1e-39]], "f4")
    step = 1, 0.01, 0.9, 0.999, 1e-4, 0
    native.load_kernels(SETS[-1], 1).adam([weight], [gradient], [mean], [square], *step)
    assert square[0] == 0
    assert np.float32(1e-38) / np.float32(10) > 0


def ones(*shape, dtype="f4"):
    return np.ones(shape, dtype)


def convolve(
    kernels,
    frames=None,
    mean=None,
    weight=None,
    bias=None,
    stride=4,
    more=(),
    keep=True,
    jitters=None,
):
    frames = ones(2, 4, 20, 20, 1, dtype="u1") if frames is None else frames
    layer = ones(8, 8, 8, 4) if weight is None else weight, ones(8) if bias is None else bias
    return kernels.convolve(frames, mean, 1.0, [(*layer, stride, False), *more], keep, jitters)


def adam(kernels, parameter=None, gradients=None, count=1):
    arrays = [ones(4) if parameter is None else parameter], gradients or [ones(4)]
    kernels.adam(*arrays, [ones(4)], [ones(4)], count, 0.1, 0.9, 0.999, 1e-8, 0)


def dense(kernels, batch=2, inputs=16, features=16, units=3):
    return kernels.dense(ones(batch, inputs), ones(3, features), ones(units), False)


BAD_CALLS = {
    "frames must be uint8": lambda k: convolve(k, ones(2, 4, 20, 20, 1)),
    "frames must have the shape": lambda k: convolve(k, ones(0, 4, 20, 20, 1, dtype="u1")),
    "each frame must be": lambda k: convolve(k, ones(2, 4, 20, 40, 1, dtype="u1")[:, :, :, ::2]),
    "larger than its input": lambda k: convolve(k, ones(2, 4, 7, 20, 1, dtype="u1")),
    "mean must have the shape": lambda k: convolve(k, mean=ones(20, 19, 1)),
    "weight must be float32": lambda k: convolve(k, weight=ones(8, 8, 8, 4, dtype=">f4")),
    "weight must have the shape": lambda k: convolve(k, weight=ones(8, 8, 8, 3)),
    "weight must be contiguous": lambda k: convolve(k, weight=ones(8, 8, 8, 4)[::-1]),
    "must be square": lambda k: convolve(k, weight=ones(8, 8, 4, 4)),
    "1's bias must have": lambda k: convolve(k, bias=ones(7)),
    "and aligned": lambda k: convolve(k, bias=ones(33, dtype="u1")[1:].view("f4")),
    "1's kernel and stride": lambda k: convolve(k, stride=0),
    "2's kernel and stride": lambda k: convolve(k, more=[(ones(8, 4, 4, 8), ones(8), 1, False)]),
    "jitters must have the shape": lambda k: convolve(k, jitters=ones(3, 3)),
    "fewer than the frame has": lambda k: convolve(k, jitters=ones(2, 3) * -20),
    "whole pixels": lambda k: convolve(k, jitters=ones(2, 3) * np.nan),
    "not made for_backward": lambda k: convolve(k, keep=False).backward(ones(2, 128), 0),
    "no such convolution": lambda k: convolve(k).backward(ones(2, 128), 1),
    r"shape \[2, 128\]": lambda k: convolve(k).backward(ones(3, 128), 0),
    "the input must have": lambda k: dense(k, inputs=17),
    "at least 16 inputs": lambda k: dense(k, inputs=15, features=15),
    "the bias must have": lambda k: dense(k, units=4),
    r"shape \[2, 3\]": lambda k: dense(k).backward(ones(3, 2), True),
    "must be writable": lambda k: adam(k, np.broadcast_to(ones(4), 4)),
    "a gradient must have": lambda k: adam(k, gradients=[ones(5)]),
    "each parameter needs": lambda k: adam(k, gradients=[ones(4)] * 2),
    "counted from 1": lambda k: adam(k, count=0),
    "does not have the instruction set": lambda k: type(k)("mmx", 1),
    "threads must be": lambda k: type(k)("generic", 0),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_a_bad_argument_raises(message):
    with pytest.raises((TypeError, ValueError, IndexError), match=message):
        BAD_CALLS[message](native.load_kernels("generic", 1))
