"""What a sweep makes of its flags, its file and its folder. No Ray is started."""

import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import hypothesis
import pytest
from hypothesis import strategies

from glueq import cli
from glueq.agent import resources
from glueq.agent.replay.memory import RESERVE_BYTES
from glueq.common.errors import BadInputError
from glueq.config.options import OPTIONS
from glueq.reports import report
from glueq.storage.config_file import write_config
from glueq.sweeps import sweep
from glueq.sweeps.config import (
    NOT_IN_A_SWEEP,
    SWEEP_OPTIONS,
    SweepSettings,
    read_sweep_file,
    swept_options,
)
from glueq.sweeps.folder import SweepFolder
from glueq.sweeps.grid import SweepRun, games_named, list_runs
from glueq.sweeps.planning import plan_runs

from support import CATCH, ROOT, flags, logged, read_csv, train_in_process

ARMS = """
rom = ["pong", "boxing"]
seeds = [1, 2]

[arms.plain]
preset = "dqn"

[arms."two rates"]
learning_rate = [1e-4, 3e-4]
action_set = [0, 1, 3]
"""


@pytest.fixture(autouse=True)
def never_start_ray(monkeypatch):
    monkeypatch.setattr(sweep, "run_on_ray", lambda *_: pytest.fail("Ray was wanted"))


@pytest.fixture
def dry_run(capsys):
    """Each run's row by its name, without the name."""

    def rows(*arguments):
        assert cli.main(["sweep", "--dry-run", *arguments]) == 0
        table = capsys.readouterr().out.partition("\n\n")[0]
        cells = [re.split(r"  +", line) for line in table.splitlines()[1:]]
        return {row[0]: row[1:] for row in cells}

    return rows


def runs_in(text):
    Path("sweep.toml").write_bytes(text.encode())
    return list_runs(read_sweep_file(Path("sweep.toml")), {})


def needs_in(text):
    (plan,) = plan_runs(runs_in(text), SweepFolder(Path("out")), SweepSettings())
    return plan.needs


def test_flags_multiply_and_a_dry_run_writes_nothing(dry_run):
    rows = dry_run("--rom=Pong, ALE/Boxing-v5,pong", "--seeds=1-2,7", "--dueling=true,false")
    assert sorted(rows) == sorted(
        f"dueling={dueling}_{game}_seed{seed}"
        for dueling in ("true", "false")
        for game in ("pong", "boxing")
        for seed in (1, 2, 7)
    )
    assert list(Path().iterdir()) == []


def test_an_argument_of_the_users_code_is_varied(dry_run):
    assert list(dry_run("--env=glueq/Maze-5x5-v0", "--env-arg=size:=4,6")) == [
        f"env_arg=size={size}_glueq-Maze-5x5-v0_seed0" for size in (4, 6)
    ]
    runs = runs_in("""addon_arg = ["a:=0.1, 0.2", "b=(1,2)", "c:=[3,4],'x,y'"]""")
    assert [run.settings["addon_arg"] for run in runs] == [
        [f"a={a}", "b=(1,2)", f"c={c}"] for a in (0.1, 0.2) for c in ("[3,4]", "'x,y'")
    ]
    for text, cause in (("", "must list"), ("log:0.1..1", "must list"), ("1,000", "commas")):
        with pytest.raises(BadInputError, match=cause):
            runs_in(f'loss_arg = "a:={text}"')


def test_commas_after_a_plain_equals_sign_make_one_value_and_a_warning():
    with logged() as said:
        (run,) = runs_in('loss_arg = ["a=0.1,0.2", "b=[1,2]"]')
    assert run.settings["loss_arg"] == ["a=0.1,0.2", "b=[1,2]"]
    assert [each.partition("write ")[2] for each in said] == ["a:=0.1,0.2"]


def test_arms_add_to_the_top_of_the_file_and_flags_override_both(dry_run):
    runs = runs_in(ARMS)
    assert len(runs) == 12
    assert runs[4] == SweepRun(
        "two rates learning_rate=0.0001",
        "boxing",
        1,
        {"rom": "boxing", "seed": 1, "learning_rate": 1e-4, "action_set": "0,1,3"}
        | {"threads": 1, "env_processes": 1},
    )
    rows = dry_run("sweep.toml", "--rom=qbert", "--seed=5", "--learning-rate=0.1", "--epochs=1")
    assert {name: row[0] for name, row in rows.items()} == {
        "plain_qbert_seed5": "250,000",
        "two_rates_qbert_seed5": "20,000",
    }


@pytest.mark.parametrize(
    "typed",
    [
        "\ufeff" + ARMS.replace("\n", "\r\n"),
        ARMS.replace("rom =", "Games =").replace("[arms.", "[Arms."),
        ARMS.replace("learning_rate", "Learning-Rate").replace('"dqn"', '"DQN"'),
        ARMS.replace('["pong", "boxing"]', '"Pong, Boxing"').replace("[1, 2]", '"1-2"'),
        ARMS.replace("[1e-4, 3e-4]", '"1e-4, 3e-4"').replace("[0, 1, 3]", '"0,1,3"'),
    ],
)
def test_a_file_means_the_same_however_it_is_typed(typed):
    assert runs_in(typed) == runs_in(ARMS)


def test_every_setting_of_train_is_known_to_a_sweep():
    assert OPTIONS.keys() <= {*swept_options(), *SWEEP_OPTIONS, *NOT_IN_A_SWEEP}
    runs = runs_in('env = "a,b.py:E"\nenv_arg = [["size=4"], {size = 5, fog = true}]')
    assert [run.settings["env_arg"] for run in runs] == [["size=4"], ["size=5", "fog=True"]]


def test_commas_within_a_setting_make_no_more_runs(dry_run):
    rows = dry_run("--epsilon-schedule=linear(1, 0.1, 500)", "--action-set=0,1,3")
    assert list(rows) == ["pong_seed0"]
    runs = runs_in('epsilon_schedule = ["linear(1, 0, 500)", "0.1"]')
    assert [run.settings["epsilon_schedule"] for run in runs] == ["linear(1, 0, 500)", "0.1"]


def test_the_sets_of_games(dry_run):
    five = ["battle_zone", "double_dunk", "name_this_game", "phoenix", "qbert"]
    assert games_named("Atari_5") == five
    assert len(set(games_named("atari-100k"))) == 26
    assert len(dry_run("--rom=atari-57,atari-100k,atari-5")) == 57


def test_the_example_compares_a_loss_with_the_dqn_preset(dry_run, monkeypatch):
    monkeypatch.chdir(ROOT)
    rows = dry_run("examples/sweep.toml")
    assert len(rows) == 30
    assert {"dqn_qbert_seed3", "munchausen_qbert_seed3"} < rows.keys()


@hypothesis.settings(max_examples=50)
@hypothesis.given(strategies.lists(strategies.text(), min_size=2, max_size=2, unique=True))
@hypothesis.example(["../../x", "-rf"])
@hypothesis.example(["a+b", "a*b"])
@hypothesis.example(["é" * 300 + "1", "é" * 300 + "2"])
def test_any_arm_gives_one_harmless_folder_name_of_its_own(arms):
    names = [SweepRun(arm, "x/../y:Z" * 40, 2**62, {}).name for arm in arms]
    for name in names:
        assert re.fullmatch(r"\w[\w.=-]*", name)
        assert len(f"{name}.toml.partial".encode()) <= 255
    assert names[0] != names[1] or len({arm.replace(" ", "_") for arm in arms}) == 1


@pytest.mark.parametrize(
    ("arguments", "text", "message"),
    [
        ("--rom=pong,breakuot", "", "did you mean breakout"),
        ("--rom=atari-10", "", "choose from atari-5, atari-100k, atari-57"),
        ("--seeds=1,x", "", "--seeds must be a whole number"),
        ("--seeds=5-1", "", "must rise"),
        ("--seeds=1-999 --rom=atari-57", "", "56,943 runs"),
        ("--steps-per-epoch=10,000", "", "commas separate values"),
        ("--learning-rate=0,001", "", "commas separate values"),
        ("--resume=auto", "", "a sweep takes no --resume"),
        ("--agent=dqn,dnq", "", "in the arm 'agent=dnq': --agent takes"),
        ("--write=nothing", "", "--write cannot be nothing"),
        ("--device=cuda:1", "", "use --device cuda"),
        ("--env=classic", "", "no classic clients"),
        ("--env=CartPol-v1", "", "CartPole"),
        ("--agent=gone.py:Agent", "", "there is no file"),
        ("--runs-per-gpu=-1", "", "at least 0"),
        ("missing.toml", "", "cannot read"),
        ("s.toml", "# to do", "no settings and no arms"),
        ("s.toml", "seeds = []", "has no value"),
        ("s.toml", "seed = 1\nseeds = [2]", "sets seed twice"),
        ("s.toml", "[dqn]\nepochs = 1", "[arms.NAME]"),
        ("s.toml", "[[arms]]\nname = 'a'", "[arms.NAME]"),
        ("s.toml", "[arms.lr0.5]\nepochs = 1", '[arms."NAME"]'),
        ("s.toml", "[arms.a]\nepocs = 1", "in the arm 'a' of s.toml; did you mean epochs"),
        ("s.toml", "[arms.a]\nrun_dir = 'x'", "to the top"),
        ("s.toml", "[arms.a]\nmax_history = 10", "in the arm 'a': "),
        ("s.toml", "[arms.a]\n[arms.A]", "would share the folder"),
        ("s.toml", '[arms."\\u001b[2J"]', "printable"),
        ("--run-dir=.", "", "no sweep's folder, yet holds summary.csv"),
    ],
)
def test_bad_input_gets_one_line_and_makes_nothing(arguments, text, message, capsys):
    Path("s.toml").write_text(text)
    Path("summary.csv").write_text("mine")
    assert cli.main(["sweep", *arguments.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert sorted(path.name for path in Path().iterdir()) == ["s.toml", "summary.csv"]


@pytest.mark.parametrize(
    "settings",
    [
        {"rom": "pong"},
        {"rom": "pong", "preset": "dqn", "compress_replay": False},
        {"rom": "pong", "atari_observation": "ram"},
        {"env": "CartPole-v1"},
        {"env": "Pendulum-v1"},
    ],
)
def test_memory_is_asked_for_by_the_agents_own_estimate(settings, monkeypatch):
    def memory_bytes(transitions):
        write_config(Path("one.toml"), settings | {"max_history": transitions})
        return needs_in(Path("one.toml").read_text()).memory_bytes

    each = (memory_bytes(200_000) - memory_bytes(100_000)) // 100_000
    monkeypatch.setattr(resources, "available_memory_bytes", lambda: RESERVE_BYTES)
    with pytest.raises(BadInputError, match=rf"\({each:,} bytes each"):
        train_in_process(**settings)


def test_agents_without_a_replay_ask_for_no_memory_for_one(dry_run):
    rows = dry_run("--env=FrozenLake-v1", "--agent=tabular,ppo", "--epochs=2")
    assert rows["agent=tabular_FrozenLake-v1_seed0"][0] == "?"  # its epochs are of episodes
    assert [row[2] for row in rows.values()] == ["0.9 GB", "0.9 GB"]


def test_cores():
    assert needs_in("seed = 1").cores == 1
    assert needs_in("threads = 3\nenv_processes = 2").cores == 4


def test_the_default_folder_follows_the_settings_but_not_the_games_or_seeds(capsys):
    def folder(*arguments):
        cli.main(["sweep", "--dry-run", *arguments])
        return re.search(r" in (\S+):", capsys.readouterr().out)[1]

    first = folder("--epochs=3", "--n-step=2")
    assert folder("--n-step=2", "--epochs=3", "--seeds=1,2", "--rom=qbert") == first
    assert folder("--epochs=3", "--n-step=3") != first


def test_without_ray_a_sweep_says_how_to_install_it_and_all_else_works():
    script = """
import sys
sys.modules["ray"] = None  # as if it were not installed
from glueq.cli import main
assert main(["sweep", "--dry-run"]) == 0 and "torch" not in sys.modules
assert main(["sweep"]) == 2
assert main(["train", "--run-dir=run", "--env=FrozenLake-v1", "--agent=tabular",
             "--epochs=1", "--steps-per-epoch=50", "--evaluation-episodes=1"]) == 0
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert result.stderr.count('pip install ".[ray]"') == 2
    assert [path.name for path in Path().iterdir()] == ["run"]


class TestRunningAgain:
    SETTINGS = CATCH | {"wrapper": "mine.py:same", "n_step": 2, "threads": 1}
    NAME = "glueq-Catch-v0_seed0"

    @pytest.fixture(autouse=True)
    def finished_sweep(self, work_outside_the_checkout):
        Path("mine.py").write_text("def same(environment):\n    return environment\n")
        self.folder = SweepFolder(Path("out"))
        with self.folder.held():
            self.folder.write_request(self.NAME, self.SETTINGS | {"seed": 0})
        train_in_process(config=self.folder.request(self.NAME), run_dir=self.folder.run(self.NAME))

    def arguments(self, **changes):
        settings = {name: each for name, each in (self.SETTINGS | changes).items() if each}
        return ["--run-dir=out", *flags(**settings)]

    def test_what_is_done_is_skipped_and_what_is_added_is_not(self, dry_run):
        rows = dry_run(*self.arguments(seeds="0,1"))
        assert [row[-1] for row in rows.values()] == ["skip", "start"]
        assert dry_run(*self.arguments(epochs=3))[self.NAME][-1] == "resume"

    def test_a_run_without_checkpoints_begins_again_to_go_further(self, dry_run):
        name = "glueq-Catch-v0_seed1"
        train_in_process(**self.SETTINGS, seed=1, write="logs", run_dir=self.folder.run(name))
        assert dry_run(*self.arguments(seed=1, write="logs"))[name][-1] == "skip"
        assert dry_run(*self.arguments(seed=1, write="logs", epochs=3))[name][-1] == "redo"

    def test_changed_code_is_named_and_its_runs_begin_again(self, dry_run, capsys):
        Path("mine.py").write_text("same = lambda environment: environment\n")
        assert dry_run(*self.arguments())[self.NAME][-1] == "redo"
        assert dry_run(*self.arguments(), "--accept-changed-code")[self.NAME][-1] == "skip"
        cli.main(["sweep", "--dry-run", *self.arguments()])
        assert "mine.py has changed" in capsys.readouterr().err

        self.folder.set_aside(self.NAME)
        assert len(read_csv(f"out/superseded/{self.NAME}_1/results.csv")) == 2
        assert dry_run(*self.arguments())[self.NAME][-1] == "start"

    def test_other_settings_a_newer_folder_and_a_second_sweep_are_refused(self, capsys):
        def refusal(**changes):
            assert cli.main(["sweep", *self.arguments(**changes)]) == 2
            return capsys.readouterr().err

        assert "n_step is 3, but was 2" in refusal(n_step=3)
        assert "n_step is left out, but was 2" in refusal(n_step=None)
        assert "discount is 0.5, but was 0.99" in refusal(discount=0.5)
        with self.folder.held():
            assert "in use by a sweep" in refusal()
        Path("out/sweep.json").write_text(json.dumps({"version": 3}))
        assert "upgrade glueq" in refusal()

    def test_a_moved_sweep_is_still_done_and_a_failed_report_keeps_the_summary(
        self, monkeypatch, capsys
    ):
        shutil.move("out", "moved")
        monkeypatch.setattr(report, "write_report", lambda *_: 1 / 0)
        assert cli.main(["sweep", *self.arguments(), "--run-dir=moved"]) == 0
        assert "the report failed (division by zero)" in capsys.readouterr().err
        assert [row["status"] for row in read_csv("moved/summary.csv")] == ["finished"]


@pytest.mark.parametrize("existed", [False, True])
def test_a_sweep_refused_before_any_run_leaves_no_new_folder(existed):
    folder = SweepFolder(Path("sweep"))
    if existed:
        folder.path.mkdir()
    with pytest.raises(BadInputError, match="more cores"), folder.held():
        raise BadInputError("it needs a machine with more cores")
    assert folder.path.exists() == existed
