"""A graph with branches keeps the order that memory asks for, and no more."""

import numpy as np
import pytest
import torch
from simulated_gpu.streams import POOL_SIZE, Stream

from glueq.agent.backends.cuda_graph import CudaGraph

OPERATIONS = [
    lambda x, y: torch.tanh(x @ y / len(x)),
    lambda x, y: x - y.flip(0),
    lambda x, y: x.mul_(0.5).add_(y.clone()),
    lambda x, y: x.t()[::2].copy_(y.cos()[::2]).repeat(2, 1),
    lambda x, y: torch.sin(y.clone(), out=x),
    lambda x, y: (torch._foreach_mul_([x], 0.9), y)[1],
]


def results_of_a_random_program(seed, branches):
    """Its tensors are written in place and through views, and dropped while others read them."""
    random = np.random.default_rng(seed)
    kept = [torch.tensor(each, device="cuda") for each in random.random((6, 128, 128), "f4")]
    program = random.integers([len(OPERATIONS), 12, 12, 6], size=(60, 4)).tolist()

    def work():
        tensors = kept * 2
        for operation, x, y, place in program:
            tensors[6 + place] = OPERATIONS[operation](tensors[x], tensors[y])
        return torch.stack(tensors)

    run = CudaGraph(work, "the program", kept[0].device, branches) if branches else work
    return np.array([run().cpu().numpy() for _ in range(8)])


@pytest.mark.parametrize("seed", range(6))
def test_branches_change_no_bit(seed, replays):
    expected = results_of_a_random_program(seed, 0)
    assert np.isfinite(expected).all()
    np.testing.assert_array_equal(results_of_a_random_program(seed, 2 + seed), expected)
    assert replays


def test_a_planted_lack_of_waits_is_caught(pretend, monkeypatch):
    wait = Stream.wait_event
    monkeypatch.setattr(Stream, "wait_event", lambda stream, event: wait(stream, frozenset()))
    monkeypatch.setattr(Stream, "wait_stream", lambda a, b: wait(a, b.record_event()))
    assert not np.array_equal(results_of_a_random_program(0, 4), results_of_a_random_program(0, 0))


def longest_chain(work, branches):
    graph = CudaGraph(work, "the work", torch.device("cuda:0"), branches)
    for _ in range(4):
        graph()
    return graph._graph.recording.longest_chain()


def test_passes_that_only_read_the_same_memory_run_side_by_side(pretend):
    x = torch.ones(3, device="cuda")
    chains = [longest_chain(lambda: x.sin().cos().exp() + x.tan().neg().abs(), n) for n in (1, 2)]
    assert chains == [7, 4]


def test_a_convolutions_three_gradients_run_side_by_side(pretend):
    images, filters = torch.ones(2, 1, 4, 4, device="cuda"), torch.ones(3, 1, 2, 2, device="cuda")
    arguments = torch.conv2d(images, filters), images, filters, [3], [1], [0], [1], False, [0], 1

    def work():
        gradients = torch.ops.aten.convolution_backward(*arguments, [True] * 3)
        return [each.neg() for each in gradients].pop()

    assert [longest_chain(work, branches) for branches in (1, 3)] == [4, 2]


def test_a_graph_takes_the_side_streams_that_are_left(pretend):
    x = torch.ones(3, device="cuda")
    greedy = CudaGraph(x.neg, "negating", x.device, branches=2 * POOL_SIZE)
    assert longest_chain(lambda: x.sin() + x.cos(), 2) == 3
    del greedy
    assert longest_chain(lambda: x.sin() + x.cos(), 2) == 2
