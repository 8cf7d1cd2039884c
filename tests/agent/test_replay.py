import tracemalloc

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from glueq.agent.replay.buffer import HoldOut
from glueq.agent.replay.config import Horizon
from glueq.agent.replay.frame_buffer import FrameBuffer, Records
from glueq.agent.replay.samplers import PrioritisedSampler, SumTree, UniformSampler
from glueq.agent.replay.storage import CompressedStore, Field

DISCOUNT = 0.5
EVENTS = ["step"] * 5 + ["terminal", "cut off", "life lost", "abandoned"]


def one_record(copy, frame, starts=False, reward=0.0, terminal=False, action=0):
    row = (copy, starts, reward, terminal, action)
    copies, starts, rewards, terminal, actions = (np.array([value]) for value in row)
    return Records(copies, starts, {"": np.array([frame], "u1")}, rewards, terminal, actions)


class Model:
    """Whole episodes as lists, from which transitions are worked out the slow way."""

    def __init__(self, copy):
        self.copy, self.episodes, self.running, self.records = copy, [], False, 0

    def next_record(self, event):
        starts = not self.running or event == "abandoned"
        if starts:
            self.episodes.append([])
        episode = self.episodes[-1]
        entry = {
            "frame": (self.copy, len(self.episodes), len(episode)),
            "reward": 0.0 if starts else float(self.records % 7 - 2),
            "terminal": not starts and event in ("terminal", "life lost"),
            "action": self.records % 5,
        }
        episode.append(entry | {"position": self.records})
        self.records += 1
        self.running = starts or event not in ("terminal", "cut off")
        return one_record(self.copy, starts=starts, **entry)

    def transitions(self, share, frames, n_step, summed):
        """By position: those whose n successors exist, among the newest `share` such records."""

        def stack(episode, t):
            return [list(episode[max(t - back, 0)]["frame"]) for back in reversed(range(frames))]

        found = {}
        for episode in self.episodes:
            for t, entry in enumerate(episode[:-1]):
                if not 0 <= self.records - n_step - 1 - entry["position"] < share:
                    continue
                total, factor, end = 0.0, 1.0, t
                while end < min(t + summed, len(episode) - 1) and factor:
                    end += 1
                    total += factor * episode[end]["reward"]
                    factor *= 0 if episode[end]["terminal"] else DISCOUNT
                transition = stack(episode, t), entry["action"], total, factor, stack(episode, end)
                found[self.copy, entry["position"]] = transition
        return found


@given(
    script=st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(EVENTS)), min_size=100, max_size=100
    ),
    frames=st.integers(1, 4),
    n_step=st.integers(1, 4),
    shorter_by=st.integers(0, 3),
    prioritised=st.booleans(),
    compressed=st.booleans(),
)
def test_replay_equals_a_brute_force_model(
    script, frames, n_step, shorter_by, prioritised, compressed
):
    horizon = Horizon(max(n_step - shorter_by, 1), DISCOUNT)
    history = FrameBuffer({"": Field((3,), np.dtype("u1"), compressed)}, 2, 16, frames, n_step)
    random = np.random.default_rng(0)
    sampler = (
        PrioritisedSampler(history, random, 0.6) if prioritised else UniformSampler(history, random)
    )
    models = [Model(0), Model(1)]
    for inserts, (copy, event) in enumerate(script, 1):
        records = models[copy].next_record(event)
        history.append(records)
        sampler.note_appended(records.env_ids)
        if inserts % 25 not in (0, 3):
            continue
        expected = {
            k: v
            for model in models
            for k, v in model.transitions(8, frames, n_step, horizon.n_step).items()
        }
        draw = sampler.draw(300)
        if draw is None:
            assert not expected
            continue
        batch = history.transitions(draw.env_ids, draw.positions, horizon)
        columns = (
            batch.states[0],
            batch.actions,
            batch.rewards,
            batch.discounts,
            batch.next_states[0],
        )
        keys = zip(draw.env_ids.tolist(), draw.positions.tolist(), strict=True)
        rows = zip(*(column.tolist() for column in columns), strict=True)
        assert dict(zip(keys, rows, strict=True)) == expected


def test_a_million_priority_updates_never_draw_an_empty_slot_or_drift():
    random, tree = np.random.default_rng(1), SumTree(5000)
    filled = np.arange(100, 3000, 2)
    edges = np.array([0.0, np.nextafter(1, 0), 1.0])
    for _ in range(1000):
        tree.set(random.choice(filled, 1000), 10 ** random.uniform(-6, 6, 1000))
        assert tree.weights[tree.find(np.concatenate([random.random(16), edges]))].all()
    assert tree.total == pytest.approx(tree.weights.sum(), rel=1e-13)
    tree.set(filled, np.full(len(filled), 1e-6))
    assert tree.total == pytest.approx(len(filled) * 1e-6, rel=1e-13)


def filled_history(records, field=None, capacity=100):
    history = FrameBuffer({"": field or Field((1,), np.dtype("u1"))}, 1, capacity, 1, 1)
    sampler = PrioritisedSampler(history, np.random.default_rng(0), alpha=0.5)
    for t in range(records):
        history.append(one_record(0, [t % 256], starts=t == 0))
        sampler.note_appended(np.array([0]))
    return history, sampler


def test_priorities_set_the_odds_and_the_weights_undo_them():
    history, sampler = filled_history(3)
    sampler.update_priorities(sampler.draw(2), np.array([-0.999, 8.999]))  # priorities 1 and 3
    draw = sampler.draw(400)
    assert np.bincount(draw.positions).tolist() == [100, 300]
    assert draw.weights[[0, -1]] == pytest.approx([1, 1 / 3])

    history.append(one_record(0, [3]))
    sampler.note_appended(np.array([0]))
    assert sampler.tree.weights[:4] == pytest.approx([1, 3, 3, 0])


def test_a_wrapped_history_comes_back_from_its_state_and_blocks():
    field = Field((1,), np.dtype("u1"), compressed=True)
    history, _ = filled_history(1700, field, capacity=1200)
    twin, _ = filled_history(0, field, capacity=1200)
    assert history.whole_blocks() == ["0/512/1024", "0/1024/1536"]
    twin.set_state(history.get_state())
    for name in history.whole_blocks():
        twin.load_block(name, history.dump_block(name))
    positions = np.arange(500, 1700)
    assert twin.stacks(0 * positions, positions)[""].ravel().tolist() == (positions % 256).tolist()


@given(st.lists(st.binary(min_size=64, max_size=64), min_size=1, max_size=20))
def test_compression_is_lossless(pictures):
    frames = np.frombuffer(b"".join(pictures), "u1").reshape(-1, 8, 8)
    store, slots = CompressedStore(Field((8, 8), np.dtype("u1"), True), 20), np.arange(len(frames))
    store.write(slots, frames)
    np.testing.assert_array_equal(store.read(slots[::-1]), frames[::-1])


def test_images_from_before_the_dictionary_are_read_with_it_after_a_restore():
    random, field = np.random.default_rng(0), Field((40, 40), np.dtype("u1"), compressed=True)
    images = np.tile(random.integers(4, size=field.shape, dtype="u1"), (700, 1, 1))
    for image, (top, left) in zip(images, random.integers(36, size=(700, 2)), strict=True):
        image[top : top + 4, left : left + 4] = 255
    store, twin = CompressedStore(field, 700), CompressedStore(field, 700)
    early, late = np.split(np.arange(700), [100])
    store.write(early, images[early])
    saved_early = store.dump(early)
    for slots in np.split(late, 75):
        store.write(slots, images[slots])
    saved_late = store.dump(late)
    assert saved_late["sizes"][-100:].sum() < saved_early["sizes"].sum() / 4

    twin.set_state(store.get_state())
    twin.load(early, saved_early)
    twin.load(late, saved_late)
    np.testing.assert_array_equal(twin.read(np.arange(700)), images)


def test_an_uncompressed_atari_transition_takes_at_most_7200_bytes():
    tracemalloc.start()
    history = FrameBuffer({"": Field((84, 84), np.dtype("u1"))}, 8, 20_000, 4, 7)
    sampler = PrioritisedSampler(history, np.random.default_rng(0), 0.6)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert sampler.draw(1) is None
    assert 7056 < allocated_bytes / 20_000 <= 7200


def test_hold_out_q_is_the_best_action_value_on_states_drawn_once():
    history, _ = filled_history(10)
    hold_out = HoldOut({"": Field((1,), np.dtype("u1"))}, 1)
    hold_out.draw(history, np.random.default_rng(0))
    assert hold_out.mean_best_q(lambda stacks: np.tile([0.0, 1, 5], (32, 1))) == 5

    mean_frame = hold_out.mean_best_q(lambda stacks: stacks[""][0].astype(float))
    for _ in range(200):
        history.append(one_record(0, [200]))
    assert hold_out.mean_best_q(lambda stacks: stacks[""][0].astype(float)) == mean_frame < 9
