"""A flag changes its own field. Anything more is refused or announced."""

import dataclasses
import random
import tomllib
from pathlib import Path

import msgspec
import pytest
from msgspec import inspect as types

import glueq
from glueq.common.errors import BadInputError
from glueq.common.notices import deferred_notices
from glueq.common.settings import Settings, flag
from glueq.config import presets
from glueq.config.options import OPTIONS, SCHEDULE_FLAGS, read_settings
from glueq.config.resolve import preset_values
from glueq.config.schema import CodeSettings, PlaceSettings
from glueq.glue.messages import Task
from glueq.glue.spaces import FRAME_SPACE, Box, Discrete
from glueq.launch.request import make_request

from plugin_support import command, refusal
from support import CATCH, ROOT, logged, train_in_process

VECTOR, BOUNDED = Box((3,), "float32"), Box((2,), "float32", (-1.0,), (1.0,))
# These name files or choose the task, which a test that only resolves settings cannot vary.
NOT_VARIED = {"nn_file", "transfer_from", "env", "rom", "preset", "agent"}
OUTSIDE_ATARI = "vectors", "pictures", "ppo", "sarsa"
TEXTS = {
    "layer": ["32 tanh"],
    "update_rule": ["sgd", "adam", "rmsprop", "torch.optim:AdamW"],
    "action_set": ["full"],
    "device": ["cpu"],
}


def task_for(preset):
    agent = preset_values(preset).get("agent", "dqn")
    if agent == "tabular":
        return Task("gymnasium", "Toy", Discrete(3), Discrete(2))
    if agent == "ddpg" or preset.removeprefix("recurrent_") in OUTSIDE_ATARI:
        return Task("gymnasium", "Toy", VECTOR, BOUNDED if agent == "ddpg" else Discrete(2))
    return Task("atari", "pong", FRAME_SPACE, Discrete(6))


def resolve(preset, /, **flags):
    """The config, and what was said."""
    task = task_for(preset)
    flags = {"preset": preset} | ({} if task.kind == "atari" else {"env": "Toy"}) | flags
    request = make_request(read_settings(flags))
    task = msgspec.structs.replace(task, single_instance=request.task.single_instance)
    with deferred_notices() as said:
        config = request.resolve(task)
    return config, [each.getMessage() for each in (*request.notices, *said)]


def fields_that_differ(one, other, path=""):
    """A choice of another alternative counts as one field."""
    if type(one) is not type(other) or not (isinstance(one, Settings) or not path):
        return [] if one == other else [path]
    names = one.__struct_fields__ if path else [each.name for each in dataclasses.fields(one)][:-1]
    return [
        found
        for name in names
        for found in fields_that_differ(getattr(one, name), getattr(other, name), f"{path}.{name}")
    ]


def other_values(option, draw):
    match option.kind:
        case _ if option.name in TEXTS:
            return TEXTS[option.name]
        case types.BoolType():
            return [True, False]
        case types.LiteralType(values=values):
            return values
        case types.IntType():
            values = [0, 1, draw.randint(2, 60)]
        case types.FloatType():
            values = [0, 1, round(draw.random(), 3), 0.9995]
        case types.ListType():
            return ["size=1"]
        case _:
            return ["linear(1, 1, 9)" if option.name.endswith("_schedule") else "mine:part"]
    return values + ["linear(1, 1, 9)"] * option.is_scheduled


@pytest.mark.parametrize("preset", presets.NAMES)
def test_any_of_the_values_shown_change_nothing_when_typed_back(preset):
    draw = random.Random(preset)
    for beside in ({}, {"max_steps": 10**8}, {"update_rule": "sgd"}, {"discount": 0.998}):
        if preset == "tabular" and "update_rule" in beside:
            continue
        config, _ = resolve(preset, **beside)
        shown = list(config.to_settings().items())
        sizes = (1, 2, 3, 10, 30, 60, len(shown))
        for typed in (dict(draw.sample(shown, min(size, len(shown)))) for size in sizes):
            assert resolve(preset, **beside | typed)[0] == config, typed


@pytest.mark.parametrize("preset", presets.NAMES)
def test_one_flag_changes_one_field_or_is_refused_or_is_announced(preset):
    draw, (base, _) = random.Random(preset), resolve(preset)
    before, accepted = base.to_settings(), 0
    for name, option in OPTIONS.items():
        if name in NOT_VARIED or option.group in (PlaceSettings, CodeSettings):
            continue
        values = other_values(option, draw)
        for value in draw.sample(values, min(len(values), 2)):
            field = SCHEDULE_FLAGS.get(name, name)
            try:
                config, said = resolve(preset, **{name: value})
            except BadInputError as error:
                assert flag(field) in str(error) or flag(name) in str(error)
                continue
            accepted += 1
            after, said = config.to_settings(), " ".join(said)
            if len(fields_that_differ(base, config)) > 1:
                assert flag(field) in said, (name, value)
            # In the flat form too, every other value that has changed or gone is named.
            for other in before.keys() - {field}:
                if after.get(other) != before[other] and before[other] != OPTIONS[other].default:
                    assert flag(other) in said, (name, value, other)
            if field not in after and value not in (0, False, "off", "uniform"):
                assert f"{flag(field)} has no effect" in said or value == option.default
    assert accepted > 60


def shown_by(*flags):
    ended = command("train", *flags, "--show-settings")
    return tomllib.loads(ended.out), ended.err


@pytest.mark.parametrize("atoms", [45, 51])
def test_a_count_of_atoms_changes_only_the_count(atoms):
    usual, _ = shown_by("--rom=breakout")
    assert shown_by("--rom=breakout", f"--atoms={atoms}") == (usual | {"atoms": atoms}, "")


@pytest.mark.parametrize(
    ("name", "value"),
    [("clip_delta", 1), ("rewards", "raw"), ("discount", 0.9995), ("discount", 1)],
)
def test_the_head_stays_and_a_message_names_both_settings(name, value):
    config, (said,) = resolve("fast", **{name: value})
    assert {"atoms": 45, "hl_gauss": 0.75}.items() <= config.to_settings().items()
    assert flag(name) in said
    assert "--atoms 45" in said


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ({"update_rule": "torch.optim:AdamW"}, {"weight_decay": 0.1}),
        ({"hl_gauss": 0}, {"atoms": 45, "atom_spacing": "sinh", "value_max": 100}),
        ({"quantiles": 8}, {"atoms": 0, "hl_gauss": 0, "munchausen": 0.9}),
        ({"discount": 0.998}, {"value_min": -500, "value_max": 500}),
        ({"discount": 0.998, "value_max": 50}, {"value_min": -500, "value_max": 50}),
        ({"discount_schedule": "linear(0.9, 0.995, 9)"}, {"value_max": 200}),
        ({"n_step_schedule": "2"}, {"n_step": 2}),
        ({"tightening": "blend"}, {"atoms": 0, "munchausen": 0, "n_step": 1, "discount": 0.99}),
        ({"loss": "mine:loss"}, {"atoms": 0, "munchausen": 0}),
        ({"loss": "mine:loss", "atoms": 45}, {"atoms": 45, "hl_gauss": 0}),
        ({"augmentation": "mine:shift"}, {"random_shift": 0}),
        ({"augmentation": "mine:shift", "random_shift": 2}, {"random_shift": 2}),
    ],
    ids=str,
)
def test_what_a_flag_leaves_and_what_it_needs(flags, expected):
    assert expected.items() <= resolve("fast", **flags)[0].to_settings().items()


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"rms_decay": 0.9}, "--rms-decay has no effect with --update-rule adam"),
        (
            {"importance_schedule": "0.5", "replay": "uniform"},
            "--importance-exponent has no effect with --replay uniform",
        ),
        (
            {"n_step": 2, "n_step_schedule": "linear(5, 1, 9)"},
            "--n-step has no effect with --n-step-schedule",
        ),
    ],
)
def test_a_setting_that_is_not_in_force_gets_a_warning(flags, warning):
    assert warning in resolve("fast", **flags)[1]


def test_a_flag_replaces_the_alternative_that_a_file_chose():
    Path("c.toml").write_text("atoms = 21\nvalue_max = 5\ntarget_tau = 0.1")
    config, said = resolve("fast", config="c.toml", quantiles=8, freeze_interval=50)
    expected = {"atoms": 0, "quantiles": 8, "target_tau": 0, "freeze_interval": 50}
    assert expected.items() <= config.to_settings().items()
    assert all("no longer appl" in each for each in said)


def test_each_scheduled_setting_is_one_entry_that_holds_what_is_in_force():
    shown, _ = shown_by("--rom=pong")
    assert shown["n_step"] == "piecewise(0: 10, 25000: 5.5, 50000: 3)"
    assert shown["discount"] == "piecewise(100000: 0.97, 400000: 0.99)"
    assert not shown.keys() & {*SCHEDULE_FLAGS, "clip_delta", "rms_decay"}

    run = train_in_process(**CATCH | {"epochs": 1}, preset="fast")
    stored = tomllib.loads((run.path / "config.toml").read_text())
    assert (stored["format"], stored["version"]) == ("glueq-config", 2)
    assert stored["discount"] == run.settings["discount"] == shown["discount"]
    assert glueq.Run(run.path).settings == train_in_process(
        **run.settings | {"write": "nothing"}
    ).settings | {"write": "all"}


def test_only_a_stored_config_is_taken_for_one():
    Path("c.toml").write_text(
        "waive_wrappers = false\nsingle_instance = false\nagent_arg = []\nprocess_per_copy = false"
    )
    assert resolve("fast", config="c.toml")[0] == resolve("fast")[0]


def test_the_first_releases_config_keeps_its_recipe_although_the_preset_was_retuned():
    path = ROOT / "tests/data/formats/fast-v1.toml"
    stored, (config, said) = tomllib.loads(path.read_text()), resolve("fast", config=path)
    settings = config.to_settings()
    assert settings["learning_rate"] == stored.pop("learning_rate_schedule")
    kept = settings.keys() & stored.keys() - {"learning_rate", "tightening_weight"}
    assert {name: settings[name] for name in kept} == {name: stored[name] for name in kept}
    added = ("hl_gauss", "munchausen", "weight_decay", "random_shift", "subtract_background")
    assert not any(map(settings.get, added))
    assert not said


def test_a_run_prints_each_change_as_information_and_resumes_with_the_same_flags():
    flags = CATCH | {"action_input": True, "rms_decay": 0.9, "run_dir": "run", "resume": "auto"}
    with logged() as said:
        train_in_process(**flags | {"epochs": 1})
    assert any("--action-input" in each and "--dueling is false" in each for each in said)
    assert len(train_in_process(**flags).results) == 2


@pytest.mark.parametrize(
    ("words", "answer"),
    [
        (["--agent=sac"], "--agent takes auto, dqn"),
        (["--double-learning"], "--double-q"),
        (["--k=2"], "--memory-length"),
        (["--preprocessing-version=1"], "unknown flag"),
        (["--agent=tabular", "--env=Taxi-v4", "--discount=linear(1, 0, 9)"], "--discount"),
    ],
)
def test_showing_the_settings_refuses_what_training_would(words, answer):
    assert answer in refusal(command("train", *words, "--show-settings"))


def test_a_forks_network_type_is_known():
    assert shown_by("--network-type=nips_cudnn")[0]["network_type"] == "nips"
