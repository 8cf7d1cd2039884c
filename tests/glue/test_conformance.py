"""RL-Glue's semantics, which must hold on every transport."""

import pytest

from glueq.glue.messages import Call

from classic_peers import over_classic_tcp
from peers import Counter, Enumerator, in_process, initialised, over_loopback_tcp, over_zeromq

TRANSPORTS = [in_process, over_zeromq, over_loopback_tcp, over_classic_tcp]


@pytest.fixture(params=TRANSPORTS)
def system(request):
    agent, environment = Enumerator(), Counter()
    with request.param(agent, environment) as glue:
        yield initialised(glue), agent, environment


def counters(glue):
    return glue.counters.steps[0], glue.counters.total_reward[0], glue.counters.episodes


def test_the_start_counts_as_a_step_and_the_terminal_step_does_not(system):
    glue, agent, environment = system
    seen = []
    for _ in range(4):
        glue.advance([0])
        seen.append(counters(glue))
    assert seen == [(1, 0, 0), (2, 0.5, 0), (3, 1.5, 0), (3, 3, 1)]
    assert environment.actions == [(0, 1), (0, 2), (0, 3)]
    assert [call[1:] for call in agent.calls] == [
        (Call.START, 0),
        (Call.STEP, 0.5),
        (Call.STEP, 1),
        (Call.END, 1.5),
    ]


def test_episode_limits_are_off_by_one_as_in_rl_glue(system):
    glue, agent, _ = system
    assert [(glue.episode(limit), *counters(glue)) for limit in range(6)] == [
        (1, 3, 3, 1),
        (0, 1, 0, 1),
        (0, 2, 0.5, 1),
        (0, 3, 1.5, 1),
        (1, 3, 3, 2),
        (1, 3, 3, 3),
    ]
    assert [call for _, call, _ in agent.calls].count(Call.END) == 3


def test_cleanup_keeps_the_counters_and_init_zeroes_them(system):
    glue, _, environment = system
    glue.episode()
    glue.cleanup()
    assert counters(glue) == (3, 3, 1)
    assert environment.cleanups == 1
    assert counters(initialised(glue)) == (0, 0, 0)
    assert glue.episode() == 1


def test_messages_reach_their_peer_even_after_cleanup(system):
    glue = system[0]
    assert glue.agent.message("héllo") == "agent:héllo"
    glue.cleanup()
    assert glue.environment.message("") == "env:"


def test_the_frame_cap_cuts_an_episode_off_without_counting_it(system):
    glue = system[0]
    rounds = [glue.advance([0], frame_cap=2) for _ in range(4)]
    (episode,) = rounds[2].finished
    assert (episode.score, episode.steps, episode.capped, glue.counters.episodes) == (
        1.5,
        2,
        True,
        0,
    )
    assert [each.steps for each in rounds] == [0, 1, 1, 0]
