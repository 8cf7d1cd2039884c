"""The neighbours that optimality tightening samples, against whole episodes kept as lists."""

import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from glueq.agent.dqn.config import Tightening
from glueq.agent.dqn.replay import BoundSampler
from glueq.agent.replay.frame_buffer import FrameBuffer, Records
from glueq.agent.replay.storage import Field

DISCOUNT, COUNT, SCALE = 0.5, 3, 2.0
EVENTS = ["step"] * 9 + ["terminal", "cut off", "life lost", "abandoned"]


def walk(log, position, most_steps):
    """The return, the discount after it, and the position reached."""
    total, factor = 0.0, 1.0
    for _ in range(most_steps):
        if not factor or position + 1 == len(log) or log[position + 1]["starts"]:
            break
        position += 1
        total += factor * log[position]["rewards"] / SCALE
        factor *= 0 if log[position]["terminal"] else DISCOUNT
    return total, factor, position


def earlier(log, position, distance, oldest):
    """The return since that step, the discount, its position and its action; or None."""
    start = position - distance
    if start < oldest:
        return None
    total, factor, reached = walk(log, start, distance)
    return (total, factor, start, log[start]["actions"]) if factor and reached == position else None


@settings(max_examples=40)
@given(
    script=st.lists(
        st.tuples(st.integers(0, 1), st.sampled_from(EVENTS)), min_size=70, max_size=70
    ),
    frames=st.integers(1, 3),
    n_step=st.integers(1, 3),
    reach=st.sampled_from([0, 5]),
)
def test_bounds_equal_a_brute_force_model(script, frames, n_step, reach):
    history = FrameBuffer({"": Field((), np.dtype("i4"))}, 2, 20, frames, n_step)
    chosen = Tightening(tightening_bounds=COUNT, tightening_reach=reach)
    sampler = BoundSampler(history, chosen, DISCOUNT, np.random.default_rng(0))
    logs, running = [[], []], [False, False]
    for inserts, (copy, event) in enumerate(script, 1):
        log, starts = logs[copy], not running[copy] or event == "abandoned"
        running[copy] = starts or event not in ("terminal", "cut off")
        terminal = not starts and event in ("terminal", "life lost")
        entry = {"starts": starts, "rewards": inserts % 7 - 2.0, "terminal": terminal}
        log.append(entry | {"actions": inserts % 5})
        columns = {name: np.array([value]) for name, value in log[-1].items()}
        records = Records(np.array([copy]), frames={"": np.array([len(log) - 1])}, **columns)
        history.append(records)
        sampler.note_appended(records)

        oldest, stop = (each[copy] for each in history.whole_windows())
        positions = [each for each in range(oldest, stop) if not log[each + 1]["starts"]]
        if inserts % 10 or not positions:
            continue
        bounds = sampler.around(np.full(len(positions), copy), np.array(positions), SCALE)
        found = bounds._asdict() | {"later_legal": np.zeros(len(positions))}
        for side in ("later", "earlier"):
            found[f"{side}_at"] = found.pop(f"{side}_states")[0][:, :, -1]
        found = {name: each.reshape(len(positions), -1).tolist() for name, each in found.items()}
        for row, position in enumerate(positions):
            total, factor, _ = walk(log, position, len(log))
            np.testing.assert_allclose(
                found["episode_returns"][row], -np.inf if factor else total, 1e-6
            )

            names = "returns", "discounts", "at", "actions"
            after = list(zip(*(found[f"later_{name}"][row] for name in names[:3]), strict=True))
            before = list(zip(*(found[f"earlier_{name}"][row] for name in names), strict=True))
            before = [each if each[1] else None for each in before]
            distances = range(1, (reach or COUNT) + 1)
            all_after = [walk(log, position, n_step - 1 + each) for each in distances]
            all_before = [earlier(log, position, each, oldest) for each in distances]
            if reach:
                assert set(after) <= set(all_after) and set(before) <= set(all_before)
            else:
                assert (after, before) == (all_after[1:], all_before)
