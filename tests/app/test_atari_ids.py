"""However a game is named, it gets the Atari preprocessing, and what its id stands for."""

import tomllib

import gymnasium
import pytest

from glueq.cli import main
from glueq.common.errors import BadInputError
from glueq.config.options import read_settings
from glueq.glue.messages import EnvironmentSetup
from glueq.launch.request import make_request

from support import TINY_ATARI, outcome, train_in_process

SHORT = TINY_ATARI | {"num_envs": 1, "steps_per_epoch": 24, "replay_start_size": 8}


def asked_for(**settings):
    request = make_request(read_settings(settings))
    return request.named


@pytest.mark.parametrize(
    ("settings", "stickiness"),
    [
        ({"env": "pong"}, None),
        ({"env": "PongNoFrameskip-v4"}, 0),
        ({"env": "pongdeterministic-v4"}, 0),
        ({"env": "Pong-v0"}, 0.25),
        ({"env": "ale_py:ALE/Pong-v5"}, 0.25),
        ({"env": "ALE/Pong"}, 0.25),
        ({"env": "ALE/Pong-v5", "repeat_action_probability": 0.1}, 0.1),
        ({"env": "ALE/Pong-v5", "env_arg": {"repeat_action_probability": 0}}, 0),
        ({"rom": "ALE/Pong-v5"}, 0.25),
    ],
)
def test_an_id_names_the_game_and_its_stickiness(settings, stickiness):
    asked = asked_for(**settings)
    assert ("env" in asked, asked["rom"]) == (False, settings.get("rom", "pong"))
    assert asked.get("repeat_action_probability") == stickiness


def test_the_arguments_of_an_id_become_atari_settings():
    arguments = {"difficulty": 1, "frameskip": 3, "full_action_space": True, "obs_type": "ram"}
    assert asked_for(env="PongNoFrameskip-v4", env_arg=arguments) == {
        "rom": "pong",
        "repeat_action_probability": 0,
        "difficulty": 1,
        "frame_skip": 3,
        "action_set": "full",
        "atari_observation": "ram",
    }
    with pytest.raises(BadInputError, match="--frame-skip is 2, but --env-arg makes it 3"):
        asked_for(env="ALE/Pong-v5", env_arg=arguments, frame_skip=2)


def test_another_environment_keeps_its_name(monkeypatch):
    own = gymnasium.envs.registration.EnvSpec("Tetris-v0", "tetris:Tetris")
    monkeypatch.setitem(gymnasium.registry, own.id, own)
    for name in ("Blackjack", "Blackjack-v1", "Tetris-v0", "tetris", "pong.py:Pong"):
        assert "rom" not in asked_for(env=name)
    assert asked_for(env="ALE/Blackjack-v5")["rom"] == "blackjack"


def test_what_the_atari_path_cannot_take_is_left_to_gymnasium_and_said():
    for extra in ({"env_arg": ["continuous=true"]}, {"wrapper": ["wrappers:Grey"]}):
        request = make_request({"env": "ALE/Pong-v5", **extra})
        assert request.given["env"] == "ALE/Pong-v5"
        assert "without glueq's Atari preprocessing" in request.notices[0].getMessage()


def test_an_environment_started_by_hand_holds_the_experiment_to_its_id(monkeypatch):
    made = []
    monkeypatch.setattr("glueq.cli.roles.serve_role", lambda _, make, *rest: made.append(make()))
    main(["environment", "--env=ALE/Pong-v5"])
    settings = {"rom": "pong", "repeat_action_probability": 0.25}
    assert made[0].init(EnvironmentSetup(settings, 0, [0])).kind == "atari"
    assert "does not know the message 'hello'" in made[0].message("hello")
    with pytest.raises(BadInputError, match=r"means --repeat-action-probability 0\.25, but"):
        made[0].init(EnvironmentSetup(settings | {"repeat_action_probability": 0}, 0, [0]))


def test_a_mode_is_played_resumed_exactly_and_evaluated(capsys):
    by_id = {"env": "ALE/Qbert-v5", "env_arg": ["difficulty=1"], "max_start_nullops": 0}
    train_in_process(**SHORT | by_id | {"epochs": 1}, run_dir="run")
    run = train_in_process(**SHORT | by_id, run_dir="run", resume="auto")
    by_flags = {"rom": "qbert", "difficulty": 1, "repeat_action_probability": 0.25}
    assert outcome(run) == outcome(train_in_process(**SHORT | by_flags, max_start_nullops=0))
    assert tomllib.loads((run.path / "config.toml").read_text())["difficulty"] == 1
    assert main(["eval", "run", "--env=ALE/Qbert-v5", "--env-arg=mode=7"]) == 2
    assert "--game-mode for qbert is one of 0, not 7" in capsys.readouterr().err
