"""No view or table of offsets that reaches a kernel can leave its array."""

import numpy as np
import pytest

from glueq.agent.kernels.library import instruction_sets, load_library
from glueq.agent.kernels.plan import Plan
from glueq.agent.kernels.views import Region, View, offsets


@pytest.fixture
def plan():
    return Plan(load_library(instruction_sets()[-1]))


@pytest.mark.parametrize("seed", range(100))
def test_a_view_has_the_items_that_numpys_has(plan, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(1, 7, size=3).tolist()
    view, array = plan.argument(shape), np.arange(np.prod(shape)).reshape(shape)
    for _ in range(5):
        length, order = len(array), random.permutation(array.ndim)
        step, size = int(random.choice([-1, 1, 2])), int(random.integers(length)) + 1
        match random.integers(4):
            case 0:
                view, array = view[size - 1 :: step], array[size - 1 :: step]
            case 1:
                view, array = view.permute(*order), array.transpose(order)
            case 2:
                windows = np.lib.stride_tricks.sliding_window_view(array, size, 0)[:: abs(step)]
                view, array = view.windows(0, size, abs(step)), np.moveaxis(windows, -1, 1)
            case 3:
                view, array = view.repeated(2), np.stack([array, array])
        found = view.start_bytes() // 4 + offsets(view.shape, view.strides)
        np.testing.assert_array_equal(found, array)


@pytest.mark.parametrize("seed", range(100))
def test_a_view_is_refused_just_if_it_leaves_its_array(plan, seed):
    random = np.random.default_rng(seed)
    shape, strides = random.integers(1, 5, size=2).tolist(), random.integers(-3, 6, size=2).tolist()
    view = View(Region(5, 0, 4 * 12), shape, strides, offset=int(random.integers(6)))
    items = view.offset + offsets(shape, strides)
    with plan.alone():
        if items.min() >= 0 and items.max() < 12:
            plan.emit("clear", view, 0)
        else:
            with pytest.raises(IndexError, match="leaves its array"):
                plan.emit("clear", view, 0)


@pytest.mark.parametrize("mistake", [1, -4, 4])
def test_a_table_may_name_only_its_arrays_rows(plan, mistake):
    maps = plan.argument((2, 3, 4))
    assert plan.places(maps, "right", lambda rows: np.append(rows, -1)).shape == (7,)
    with pytest.raises(IndexError, match="leaves its array"):
        plan.places(maps, "wrong", lambda rows: rows + mistake)
