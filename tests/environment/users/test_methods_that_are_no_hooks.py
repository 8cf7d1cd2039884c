"""A method may have a hook's name for another purpose."""

import gymnasium
import pytest

import glueq

from plugin_support import ONE_COPY, train
from support import outcome
from user_environments import CannotRestore, Forgetful, GlueWalk, OpaqueState, SavedCurriculum, Walk


class Posed(Walk):
    """As MuJoCo's tasks are."""

    def get_state(self):
        return self.observe()

    def set_state(self, positions, velocities):
        raise AssertionError


class Trading(Walk):
    def close(self, ticker):
        raise AssertionError

    def action_masks(self, player):
        raise AssertionError


class Abstract(Walk):
    def get_state(self):
        raise NotImplementedError

    def set_state(self, state):
        raise NotImplementedError


class Resetting(GlueWalk):
    def reset(self):
        raise AssertionError


class SavesOnlyItself(gymnasium.Wrapper):
    def get_state(self):
        return 1

    def set_state(self, state):
        pass


class Discretising(glueq.Agent):
    def get_state(self, observation):
        return int(observation[1])

    def set_state(self, state):
        raise AssertionError

    def start(self, observation):
        return self.get_state(observation) % 3

    def step(self, reward, observation):
        return self.start(observation)


@pytest.mark.parametrize(
    "code",
    [
        *({"env": each} for each in (Posed, Trading, Resetting, Forgetful, CannotRestore)),
        *({"env": each} for each in (Abstract, OpaqueState)),
        {"env": OpaqueState, "wrapper": SavesOnlyItself},
        {"env": Walk, "wrapper": SavesOnlyItself},
        {"env": SavedCurriculum, "wrapper": SavesOnlyItself},
    ],
    ids=lambda code: "+".join(each.__name__ for each in code.values()),
)
def test_it_trains_and_resumes_exactly(code):
    run = train(**code)
    glueq.train(resume=run, epochs=2, quiet=True, **code)
    assert outcome(run) == outcome(train(epochs=2, **code))


def test_an_agent_whose_get_state_takes_an_observation():
    run = train(Walk, agent=Discretising, **ONE_COPY)
    resumed = glueq.train(resume=run, env=Walk, agent=Discretising, epochs=2, quiet=True)
    assert resumed.statistics["steps"] == 100
