"""Running an exported graph in onnxruntime, beside the code that glueq itself plays with."""

from typing import Any

import numpy as np
import torch

from glueq.agent.compute import Compute
from glueq.agent.export.graphs import LOGITS, named
from glueq.agent.networks import fit
from glueq.agent.networks.inputs import FrameMaker
from glueq.agent.networks.user_network import ModuleMaker
from glueq.agent.playing.stored import open_network, open_player
from glueq.glue.messages import Q_VALUES, AgentCalls, Call
from glueq.glue.spaces import Box, Columns, Leaf, leaves
from glueq.storage.action_layout import ActionLayout
from glueq.storage.agent_arrays import DDPG, PPO
from glueq.storage.network_file import NetworkFile

_WIDEST_BOUND = 1e4  # beyond it, a bound says nothing about the usual values


def random_stacks(stored: NetworkFile, rows: int) -> Columns:
    """By leaf: rows × history × the leaf's shape."""
    random, history = np.random.default_rng(0), stored.architecture.history_frames
    stacks = {
        name: _drawn(leaf, (rows, history, *leaf.shape), random)
        for name, leaf in leaves(fit.raw_observation_space(stored)).items()
    }
    if state := fit.normaliser_state(stored):
        mean, deviation = state.mean_and_deviation()
        stacks[""] = (mean + deviation * stacks[""]).astype(stacks[""].dtype)
    return stacks


def as_inputs(stacks: Columns) -> Columns:
    """A network that stacks nothing takes no stack axis."""
    return {
        named("observation", name): stack[:, 0] if stack.shape[1] == 1 else stack
        for name, stack in stacks.items()
    }


def compare(
    session: Any, stored: NetworkFile, maker: ModuleMaker | None, rows: int
) -> tuple[float, float]:
    """The greatest difference between the two, and the greatest size of a value."""
    stacks = random_stacks(stored, rows)
    expected = _own_outputs(stored, maker, stacks, rows)
    found = session.run(list(expected), as_inputs(stacks))
    ours, theirs = (
        np.concatenate([each.ravel() for each in side], dtype=float)
        for side in (expected.values(), found)
    )
    difference = np.abs(ours - theirs).max() if ours.shape == theirs.shape else np.inf
    return float(difference), float(np.abs(ours).max())


def _own_outputs(
    stored: NetworkFile, maker: ModuleMaker | None, stacks: Columns, rows: int
) -> Columns:
    """Those that rounding moves only a little. It could tip a choice between two actions."""
    compute, architecture = Compute(torch.device("cpu")), stored.architecture
    player = open_player(stored, compute, 0, maker)
    if state := fit.normaliser_state(stored):
        stacks = {"": state.normalise(stacks[""])}
    by_age = [
        {name: stack[:, age].copy() for name, stack in stacks.items()}
        for age in range(architecture.history_frames)
    ]
    for age, observations in enumerate(by_age):
        calls = [Call.STEP if age else Call.START] * rows
        batch = AgentCalls(list(range(rows)), calls, observations, [0.0] * rows, [False] * rows)
        choices = player.play(batch, 0.0)
    if stored.agent not in (PPO, DDPG):
        return {Q_VALUES: choices.extras[Q_VALUES]}

    actions = fit.action_space(stored)
    outputs = {
        named("action", name): choices.actions[name]
        for name, leaf in leaves(actions).items()
        if isinstance(leaf, Box)
    }
    if logits := ActionLayout(actions).logits:
        frames = list(map(FrameMaker(fit.observation_space(stored), architecture), by_age))
        inputs = {name: np.array([each[name] for each in frames]) for name in stacks}
        outputs[LOGITS] = open_network(stored, compute).q_values(inputs)[:, :logits]
    return outputs


def _drawn(leaf: Leaf, shape: tuple[int, ...], random: np.random.Generator) -> np.ndarray:
    if not isinstance(leaf, Box):
        counts, firsts = (np.reshape(each, leaf.shape) for each in (leaf.counts, leaf.firsts))
        return firsts + random.integers(counts, size=shape)
    low, high = (np.resize(np.array(each, float), leaf.shape) for each in (leaf.low, leaf.high))
    near = np.clip(0.0, low, high)
    low = np.where(low > -_WIDEST_BOUND, low, near - 1)
    high = np.where(high < _WIDEST_BOUND, high, near + 1)
    values = low + (high - low) * random.random(shape)
    return (values if np.dtype(leaf.dtype).kind == "f" else values.round()).astype(leaf.dtype)
