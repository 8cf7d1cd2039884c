"""The kernels against the torch modules in float64, for vectors of 128, 256 and 512 bits.

LLVM splits vectors that are wider than the processor's, so all three widths run anywhere.
"""

import functools
import gc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from glueq.agent.compute import Compute
from glueq.agent.kernels.library import LANES, instruction_sets
from glueq.agent.networks.jitter import draw_jitters
from glueq.agent.networks.layouts import LAYOUTS
from glueq.agent.networks.network import Network
from glueq.environment.atari import AtariGame
from glueq.environment.roms import find_rom
from glueq.environment.settings import AtariSettings
from glueq.storage.architecture import Architecture, Branch, Convolution, Dense, ResidualStage

CPU = torch.device("cpu")
OWN_SET = instruction_sets()[-1]
# The most that an array's error may be, as a share of its norm: of outputs, then of gradients.
BOUNDS = 2e-5, 1e-4


@functools.cache
def boxing_screens():
    random = np.random.default_rng(0)
    game = AtariGame(find_rom("boxing"), AtariSettings(), random)
    game.start()
    steps = (game.step({"": random.integers(18, size=())}) for _ in range(100))
    return np.array([step.observation[""] for step in steps])


def draw_frames(random, kind, batch, history, shape):
    """As the replay gives them: a view whose history is outermost in memory."""
    if kind == "floats":
        return torch.tensor(random.normal(size=(batch, history, *shape)), dtype=torch.float32)
    frames = random.integers(256, size=(history, batch, *shape), dtype="u1")
    if kind == "blank":
        frames[:] = random.choice([0, 87])
    elif kind != "noise":
        screens = boxing_screens()[random.integers(100, size=(history, batch))]
        screens = np.tile(screens, (2, 2))[:, :, : shape[0], : shape[1]]
        typical = slice(None, None, 2 if kind == "mixed" else 1)
        frames[:, typical] = screens.reshape(*screens.shape, *[1] * len(shape[2:]))[:, typical]
    return torch.from_numpy(frames.swapaxes(0, 1))


class Kinks(torch.overrides.TorchFunctionMode):
    """Finds the samples with a ReLU's input, or a pool's runner-up, within rounding of a tie."""

    def __init__(self, batch):
        super().__init__()
        self.is_clear = torch.ones(batch, dtype=torch.bool)

    def __torch_function__(self, function, types, arguments=(), keywords=None):
        if function.__name__ == "relu":
            self.note(arguments[0].detach().abs(), arguments[0])
        if "max_pool2d" in function.__name__:
            padded = torch.nn.functional.pad(arguments[0].detach(), (1,) * 4, value=-torch.inf)
            best = padded.unfold(2, 3, 2).unfold(3, 3, 2).flatten(4).topk(2).values
            self.note(best[..., 0] - best[..., 1], arguments[0])
        return function(*arguments, **keywords or {})

    def note(self, gaps, x):
        self.is_clear &= gaps.flatten(1).amin(1) > 3e-6 * x.detach().std(correction=0)


class Case:
    def __init__(self, seed, on_maps, hidden, kind, batch, history=4, shape=(84, 84), mean="none"):
        random = np.random.default_rng(seed)
        divisor, is_normalised = 1.0 if kind == "floats" else 255.0, mean != "none"
        branch = Branch(
            "", "picture" if on_maps else "vector", shape, (), divisor, is_normalised, on_maps
        )
        self.architecture = Architecture((branch,), history, hidden, int(random.integers(1, 80)))
        self.frames, self.jitters = draw_frames(random, kind, batch, history, shape), None
        self.weights = {
            name: random.normal(size=size) * ((2 / np.prod(size[1:])) ** 0.5 if size[1:] else 0.1)
            for name, size in self.architecture.weight_shapes().items()
        }
        if is_normalised:
            usual = self.frames[::2].flatten(0, 1).median(dim=0).values.numpy()
            noise = (mean == "fractions") * random.normal(size=shape)
            self.weights |= {
                "branch1_input.mean": usual + noise,
                "branch1_input.deviation": np.array(20.0),
            }
        self.weights = {name: np.asarray(each, np.float32) for name, each in self.weights.items()}
        size = batch, self.architecture.actions
        self.upstream, self.frozen = torch.tensor(random.normal(size=size), dtype=torch.float32), ()

    def network(self, kernels=OWN_SET, threads=1):
        network = Network(
            self.architecture, self.weights, Compute(CPU, "fp32", threads, True, kernels)
        )
        for index in self.frozen:
            list(network.parameters())[index].requires_grad_(False)
        return network

    def results(self, network):
        """The outputs, and the gradients of all that is trained, and of any frames of floats."""
        frames = self.frames.detach().requires_grad_(
            self.frames.is_floating_point() and not self.frozen
        )
        output = network.outputs([frames], jitters=self.jitters).flatten(1)
        trained = [each for each in (frames, *network.parameters()) if each.requires_grad]
        return [output.detach(), *torch.autograd.grad(output, trained, self.upstream)]

    def expected(self):
        """A sample that lies on a kink has no one right gradient, so it gets none."""
        network = self.network("torch").double()
        for layer in network.children():
            layer.register_forward_pre_hook(lambda _, given: (given[0].double(), *given[1:]))
        with Kinks(len(self.frames)) as kinks, torch.no_grad():
            network.outputs([self.frames], jitters=self.jitters)
        assert kinks.is_clear.float().mean() > 0.5
        self.upstream *= kinks.is_clear[:, None]
        return self.results(network)

    def check(self):
        expected = self.expected()
        for name in LANES:
            network = self.network(name, threads=2)
            found = self.results(network)
            for index, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
                assert (ours - theirs).norm() <= BOUNDS[index > 0] * theirs.norm() + 1e-12, (
                    name,
                    index,
                )
            with torch.no_grad():
                assert torch.equal(
                    network.outputs([self.frames], None, self.jitters)[..., 0], found[0]
                )


def named(network, kind="typical", batch=7, **more):
    more = {"mean": "fractions" if network == "fast" else "none"} | more
    return Case(3, LAYOUTS[network].convolutions, LAYOUTS[network].hidden, kind, batch, **more)


@pytest.mark.parametrize("kind", ["blank", "typical", "noise"])
@pytest.mark.parametrize(
    ("network", "batch"), [("fast", 1), ("fast", 37), ("nature", 7), ("nips", 7)]
)
def test_the_named_networks_equal_torchs(network, batch, kind):
    named(network, kind, batch).check()


def test_impalas_encoder_equals_torchs():
    named("impala", "noise", 9, shape=(37, 42)).check()


@pytest.mark.parametrize("kind", ["noise", "floats"])
def test_pooled_convolutions_equal_torchs(kind):
    named("pooled", kind, 9, shape=(44, 52)).check()


@pytest.mark.parametrize("mean", ["none", "fractions", "background"])
@pytest.mark.parametrize(("history", "shape"), [(4, (84, 84)), (1, (36, 36)), (3, (37, 37, 3))])
def test_frame_differences_equal_torchs(mean, history, shape):
    Case(4, LAYOUTS["pooled"].convolutions[:1], (), "mixed", 9, history, shape, mean).check()


@pytest.mark.parametrize("mean", ["none", "fractions", "background"])
@pytest.mark.parametrize(("shape", "pixels"), [((84, 84), 4), ((44, 52), 43), ((36, 36, 3), 2)])
@pytest.mark.parametrize(("network", "depth"), [("fast", 3), ("pooled", 1)])
def test_jittered_frames_equal_torchs(network, depth, mean, shape, pixels):
    on_maps = LAYOUTS[network].convolutions[:depth]
    case = Case(2, on_maps, (), "mixed", 14, shape=shape, mean=mean)
    case.jitters = torch.from_numpy(draw_jitters(np.random.default_rng(0), 14, pixels, 0.05))
    case.check()


def picker(seed):
    random = np.random.default_rng(seed)
    return random, lambda *options: options[random.integers(len(options))]


def dense_layers(pick, *counts):
    return tuple(
        Dense(
            pick(7, 17, 50, 64, 150),
            pick("relu", "relu", "tanh", "linear", "elu"),
            pick(True, False),
            pick(True, True, False),
        )
        for _ in range(pick(*counts))
    )


@pytest.mark.parametrize("seed", range(40))
def test_any_convolutions_equal_torchs(seed):
    random, pick = picker(seed)
    sizes = [pick((8, 4), (8, 4), (8, 4), (12, 4), (4, 4), (4, 2), (3, 1), (5, 3))]
    sizes += [
        pick((4, 2), (3, 1), (2, 1), (6, 2), (6, 3), (1, 1), (3, 2)) for _ in range(pick(0, 1, 2))
    ]
    shape = random.integers(2, 6, size=2)
    for kernel, stride in reversed(sizes):  # with rows and columns that no output reads
        shape = (shape - 1) * stride + kernel + random.integers(stride, size=2)
    shape = (*np.minimum(shape, 168).tolist(), *pick((), (), (), (3,)))
    on_maps = tuple(Convolution(pick(5, 8, 16, 16, 32, 35), *x, pick(True, False)) for x in sizes)
    kind, batch = pick("blank", "typical", "noise", "mixed", "floats"), pick(1, 7, 7, 32, 37)
    mean = pick("none", "fractions", "background")
    Case(
        seed, on_maps, dense_layers(pick, 0, 1), kind, batch, pick(1, 2, 4, 5), shape, mean
    ).check()


@pytest.mark.parametrize("seed", range(20))
def test_residual_stages_and_convolutions_in_any_order_equal_torchs(seed):
    random, pick = picker(seed)
    stages = [ResidualStage(pick(3, 8, 16), pick("linear", "relu")) for _ in range(pick(1, 2))]
    plain = Convolution(pick(5, 16), pick(2, 3), 1, pick(True, False))
    stages[(at := random.integers(len(stages) + 1)) : at] = [plain] * pick(0, 1)
    shape = (*random.integers(13, 24, size=2).tolist(), *pick((), (3,), (4,)))
    Case(
        seed, tuple(stages), (), pick("noise", "floats"), pick(1, 6, 35), pick(1, 4), shape
    ).check()


@pytest.mark.parametrize("seed", range(30))
def test_any_dense_layers_equal_torchs(seed):
    _, pick = picker(seed)
    batch, inputs = pick(1, 5, 64, 100, 300), pick(1, 4, 33, 200)
    Case(seed, (), dense_layers(pick, 0, 1, 2, 3), "floats", batch, pick(1, 2), (inputs,)).check()


@pytest.mark.parametrize("frozen", [(0, 1), (2, 3), (0, 3), range(4), range(6), (6, 7), range(9)])
@pytest.mark.parametrize("network", ["fast", "impala"])
def test_frozen_layers_leave_the_others_gradients_right(network, frozen):
    case = named(network, "noise", 3, shape=(36, 36))
    case.frozen = frozen
    case.check()


@pytest.mark.parametrize("network", ["fast", "pooled", "impala"])
def test_any_number_of_threads_gives_the_same_bits(network):
    case = named(network, "mixed", 37, shape=(44, 44))
    one, two, five = (case.results(case.network(threads=count)) for count in (1, 2, 5))
    assert all(map(torch.equal, one + one, two + five))


def test_two_networks_run_in_two_threads_at_once():
    cases = [named("fast"), named("nips", "noise")]

    def results(case):
        return [case.results(case.network(threads=2)) for _ in range(5)]

    with ThreadPoolExecutor(2) as pool:
        for case, runs in zip(cases, pool.map(results, cases), strict=True):
            alone = case.results(case.network())
            assert all(all(map(torch.equal, run, alone)) for run in runs)


@pytest.mark.parametrize("network", ["fast", "nips", "pooled", "impala"])
def test_nan_reaches_the_output(network):
    case = named(network, "noise", 2, shape=(36, 36))
    network = case.network()
    for tensor in network.parameters():
        before = tensor.data[0].clone()
        tensor.data[0] = np.nan
        assert network([case.frames]).isnan().any()
        tensor.data[0] = before


def test_tanh_is_exact_to_rounding_at_every_size():
    x = torch.cat([torch.logspace(-20, 20, 500), torch.linspace(0, 12, 500)])
    case = Case(0, (), (Dense(1, "tanh", bias=False),), "floats", 1, 1, (1,))
    case.weights["dense1.weight"][:] = 1
    found = case.network().features([torch.cat([x, -x])[:, None, None]], {})
    torch.testing.assert_close(found[:, 0], torch.cat([x, -x]).tanh(), rtol=1e-6, atol=0)


def test_a_graph_can_be_differentiated_again_but_not_after_its_weights_change():
    case = named("fast", batch=2)
    network = case.network()
    output, weight = network([case.frames]).sum(), network.branch1_conv1.weight
    gc.collect()
    first, second = (torch.autograd.grad(output, weight, retain_graph=True) for _ in range(2))
    assert torch.equal(*first, *second)
    weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        output.backward()


@pytest.mark.parametrize("kind", ["floats", "noise"])
def test_second_derivatives_equal_torchs(kind):
    case = Case(0, (Convolution(8, 3, 1, True),), (Dense(9, "tanh"),), kind, 3, 2, (6, 6))

    def penalty_gradient(network):
        weights = network.branch1_conv1.weight, network.dense1.weight
        (slope,) = torch.autograd.grad(network([case.frames]).sum(), weights[0], create_graph=True)
        return torch.autograd.grad(slope.square().sum(), weights)

    ours, theirs = (penalty_gradient(case.network(name)) for name in (OWN_SET, "torch"))
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_frames_that_a_users_loss_has_rearranged_are_read_right():
    case = named("nips", batch=2)
    case.frames = case.frames.transpose(2, 3)
    case.check()
