"""`glueq record --minari` and `--demonstrations`, against Minari's own reader and writer."""

import json
import subprocess
import sys
import warnings
from pathlib import Path

import gymnasium
import minari
import numpy as np
import pytest
from minari.data_collector import EpisodeBuffer

from glueq.cli import main
from glueq.common import frames
from glueq.environment.atari import Atari
from glueq.glue.messages import Call, EnvironmentSetup
from glueq.storage.demonstrations import DemonstrationFile
from glueq.storage.minari import as_demonstrations

from support import TINY_ATARI, outcome, started, train_in_process, wait_until

TINY = {"epochs": 1, "steps_per_epoch": 16, "test_length": 0, "num_envs": 1}
LEARNS = TINY | {"steps_per_epoch": 48, "replay_start_size": 16, "batch_size": 8, "threads": 1}


class Parts(gymnasium.Env):
    """Nested observations and actions, with a colour image that Minari would store as JPEG."""

    observation_space = gymnasium.spaces.Dict(
        camera=gymnasium.spaces.Box(0, 255, (36, 36, 3), np.uint8),
        rest=gymnasium.spaces.Tuple(
            [gymnasium.spaces.Discrete(3, start=5), gymnasium.spaces.Box(-1, 1, (2,))]
        ),
    )
    action_space = gymnasium.spaces.Tuple([gymnasium.spaces.Discrete(2, start=1)] * 2)

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.steps = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.steps += 1
        return self.observation_space.sample(), action[0] / 3, self.steps == 4, False, {}


@pytest.fixture(autouse=True)
def own_root(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "datasets"))


def arrays(content):
    file = DemonstrationFile(content, "test")
    blocks = list(file.blocks(file.header.task))
    names = "calls", "rewards", "life_lost", "actions", "legal"
    parts = [b.observations | {name: getattr(b, name) for name in names} for b in blocks]
    return {
        name: np.concatenate([part[name] for part in parts])
        for name, array in parts[0].items()
        if array is not None
    }


def record_both(*arguments, dataset_id="mine/play-v0", frame_skip=1):
    """The same play as a file and as a data set, which must read the same."""
    for place in ("--out=play.demo", f"--minari={dataset_id}"):
        assert main(["record", *map(str, arguments), place, "--quiet", "--threads=1"]) == 0
    content = Path("play.demo").read_bytes()
    task = DemonstrationFile(content, "test").header.task
    read = as_demonstrations(Path("datasets", dataset_id), task, {"frame_skip": frame_skip})
    direct, through_minari = arrays(content), arrays(read)
    if direct["calls"][-1] == Call.STEP:  # the recording ended before this action was taken
        direct["calls"][-1], direct["actions"][-1] = Call.TRUNCATED, 0
    np.testing.assert_equal(through_minari, direct)
    return minari.load_dataset(dataset_id), direct


def foreign(dataset_id, environment, steps=30):
    """Made by Minari alone, with its defaults."""
    observation, info = environment.reset(seed=0)
    environment.action_space.seed(0)
    actions = [environment.action_space.sample() for _ in range(steps)]
    seen, rewards, ended, _, infos = zip(*map(environment.step, actions), strict=True)
    episode = EpisodeBuffer(
        observations=[observation, *seen],
        actions=actions,
        rewards=list(rewards),
        terminations=list(ended),
        truncations=[False] * (steps - 1) + [True],
        infos={"lives": [each["lives"] for each in (info, *infos)]} if "lives" in info else None,
    )
    with warnings.catch_warnings(action="ignore"):  # of the author that it lacks
        return minari.create_dataset_from_buffers(dataset_id, [episode], env=environment)


def test_atari_frames_are_stored_exactly_and_train_the_same_weights_as_a_file():
    dataset, direct = record_both("pong", "--steps=40", frame_skip=4)
    (episode,) = dataset.iterate_episodes()
    assert (dataset.total_steps, episode.truncations.nonzero()[0].tolist()) == (40, [39])
    assert not episode.terminations.any()
    np.testing.assert_array_equal(episode.observations, direct[""])
    np.testing.assert_array_equal(episode.actions, direct["actions"][:-1])
    assert list(minari.list_local_datasets()) == ["mine/play-v0"]

    settings = TINY_ATARI | {"rom": "pong", "test_length": 0}
    runs = [train_in_process(**settings, demonstrations=d) for d in ("play.demo", "mine/play-v0")]
    assert outcome(runs[0]) == outcome(runs[1])
    with pytest.raises(ValueError, match="recorded on pong, not on boxing"):
        train_in_process(**settings | {"rom": "boxing"}, demonstrations="datasets/mine/play-v0")


def test_nested_spaces_and_colour_images_keep_their_form():
    run = train_in_process(env=f"{__file__}:Parts", **TINY)
    dataset, direct = record_both(run.path, "--episodes=2", "--test-epsilon=1")
    assert dataset.observation_space == Parts.observation_space
    assert dataset.action_space == Parts.action_space
    first = dataset[0]
    np.testing.assert_array_equal(first.observations["camera"], direct["camera"][:5])
    assert first.rewards.tolist() == (first.actions[0] / 3).tolist()
    assert first.terminations.tolist() == [False, False, False, True]


def test_masks_are_kept_and_a_data_set_is_added_to_only_on_request(capsys):
    run = train_in_process(env="Taxi", env_arg=["max_episode_steps=5"], **TINY)
    dataset, _ = record_both(run.path, "--episodes=2", dataset_id="taxi-v0")
    assert dataset[0].infos["action_mask"].shape == (6, 6)
    assert dataset.recover_environment().spec.max_episode_steps == 5
    again = ["record", str(run.path), "--minari=taxi-v0"]
    assert main(again) == 2
    assert "pass --append" in capsys.readouterr().err
    assert main(["record", "pong", "--minari=taxi-v0", "--append"]) == 2
    assert main([*again, "--append", "--seed=1"]) == 0
    assert minari.load_dataset("taxi-v0").total_steps == 15


def test_continuous_actions_are_recorded():
    run = train_in_process(env="Pendulum-v1", **TINY)
    assert main(["record", str(run.path), "--minari=swing-v0", "--steps=3"]) == 0
    assert minari.load_dataset("swing-v0")[0].actions.shape == (3, 1)


def test_anothers_data_set_is_read_for_demonstrations_and_a_guide():
    dataset = foreign("car-v0", gymnasium.make("MountainCar-v0"))
    settings = LEARNS | {"env": "MountainCar-v0"}
    shown = {"demonstrations": dataset.spec.data_path, "guide": "car-v0", "guide_updates": 1}
    assert outcome(train_in_process(**settings, **shown)) != outcome(train_in_process(**settings))
    with pytest.raises(ValueError, match="has the observations 2 float32, but CartPole-v1 has 4"):
        train_in_process(**LEARNS, env="CartPole-v1", demonstrations="car-v0")


def test_ales_own_screens_are_shrunk_as_glueq_shrinks_them():
    dataset = foreign("breakout-v0", gymnasium.make("ale_py:ALE/Breakout-v5"), steps=50)
    settings = {"rom": "breakout", "frame_skip": 4, "action_set": "minimal"}

    def read(**more):
        task = Atari().init(EnvironmentSetup(settings | more, 0, [0]))
        return arrays(as_demonstrations(Path("datasets/breakout-v0"), task, settings | more))

    with pytest.raises(ValueError, match="--frame-pooling none, not max"):
        read()
    found, (episode,) = read(frame_pooling="none"), dataset
    expected = [frames.resize(frames.to_grey(screen)) for screen in episode.observations]
    np.testing.assert_array_equal(found[""], expected)
    assert found["life_lost"].sum() == 5 - episode.infos["lives"][-1] > 0


def test_a_damaged_or_missing_data_set_is_named_and_its_metadata_is_never_run():
    data = Path(foreign("car-v0", gymnasium.make("MountainCar-v0")).spec.data_path)

    def refused(message, name="car-v0"):
        with pytest.raises(ValueError, match=message):
            train_in_process(**TINY, env="MountainCar-v0", demonstrations=name)

    refused("no Minari data set at .*absent-v0", "absent-v0")
    refused("is a folder, but no Minari data set", "datasets")
    (data / "main_data.hdf5").write_bytes(b"half")
    refused("cannot read the Minari data set")
    metadata = json.loads((data / "metadata.json").read_text())
    del metadata["action_space"]
    (data / "metadata.json").write_text(json.dumps(metadata))
    refused("does not record its observation and action spaces")
    assert not Path("results").exists()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--minari=../pong-v0"], "takes an id such as pong-v0"),
        (["--minari=pong"], "takes an id such as pong-v0"),
        (["--minari=pong-v0", "--out=a.demo"], "choose one"),
    ],
)
def test_bad_input_is_named_and_leaves_nothing(arguments, message, capsys):
    assert main(["record", "pong", *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not list(Path().iterdir())


@pytest.fixture
def recording():
    """The words of a command that records episodes of four steps."""
    env = f"{__file__}:Parts"
    return ["record", str(train_in_process(env=env, **TINY).path), "--quiet", "--append"]


@pytest.mark.parametrize("reader_seconds", [0, 60])
def test_episodes_recorded_while_the_data_set_is_being_read_are_kept(
    recording, reader_seconds, monkeypatch
):
    monkeypatch.setattr("glueq.storage.minari.FLUSH_SECONDS", 0)
    monkeypatch.setattr("glueq.storage.minari._READER_SECONDS", reader_seconds)
    assert main([*recording, "--minari=play-v0", "--episodes=2"]) == 0
    script = (
        "import h5py; file = h5py.File('datasets/play-v0/data/main_data.hdf5'); print(len(file)); "
        "input(); print(len(file), len(file['episode_1/rewards'][:]))"
    )
    with started("-uc", script, program=[sys.executable], stdin=subprocess.PIPE) as reader:
        assert reader.stdout.readline() == "2\n"
        assert main([*recording, "--minari=play-v0", "--episodes=3"]) == 0
        assert reader.communicate("\n")[0] == "2 4\n"
    dataset = minari.load_dataset("play-v0")
    assert [len(each) for each in dataset.iterate_episodes()] == [4] * 5
    assert dataset.total_steps == 20


def test_a_second_recording_is_kept_out_until_the_first_has_died(capsys):
    recording = ["record", "pong", "--out=play.demo", "--append", "--threads=1"]
    with started(*recording, "--steps=1000000") as first:
        wait_until(lambda: Path("play.demo").exists() or first.poll())
        assert main([*recording, "--steps=2"]) == 2
        assert "in use by a recording" in capsys.readouterr().err
    assert main([*recording, "--steps=2"]) == 0
    assert not list(Path().glob(".*"))
