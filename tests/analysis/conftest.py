from pathlib import Path

import pytest

from glueq.config.resolve import preset_values
from glueq.experiment.evaluation import reference_scores
from glueq.storage.config_file import write_config

from support import CATCH, train_in_process

STEPS_PER_EPOCH = 250_000
RESULTS_HEADER = "epoch,num_episodes,reward_per_epoch,mean_q,step,frames,standard_error,seconds\n"


def write_run(
    folder, scores, rom="pong", finished=True, steps_per_epoch=STEPS_PER_EPOCH, **settings
):
    folder = Path(folder)
    folder.mkdir(parents=True)
    settings = preset_values("fast") | {"preset": "fast", "seed": 0, "n_step": 7} | settings
    settings |= {} if "env" in settings else {"rom": rom}
    game = settings.get("env") or rom
    write_config(folder / "config.toml", settings)
    record = f'{{"version": 1, "environment": "{game}", "finished": {str(finished).lower()}}}'
    (folder / "run.json").write_text(record)
    steps = [steps_per_epoch * epoch for epoch in range(1, len(scores) + 1)]
    tests = [
        f"{epoch},10,{score},{epoch / 4},{step},{4 * step + settings['seed']},0.5,{step / 500}\n"
        for epoch, (score, step) in enumerate(zip(scores, steps, strict=True), 1)
    ]
    (folder / "results.csv").write_text(RESULTS_HEADER + "".join(tests))
    episodes = [f"{1e4 / step},0.1,{step},-3,{step / 500},{4 * step}\n" for step in steps]
    header = "mean_loss,epsilon,step,score,seconds,frames\n"
    (folder / "learning.csv").write_text(header + "".join(episodes))
    return folder


@pytest.fixture
def made_up_run():
    """Writes a run with chosen scores, and only the four files that a reference run has."""
    return write_run


@pytest.fixture
def made_up_arm():
    """Writes a run for each human-normalised score, which are listed by game."""

    def write_arm(folder, fractions, **settings):
        for game, seeds in fractions.items():
            random, human = reference_scores(game).values()
            for seed, fraction in enumerate(seeds):
                score = random + fraction * (human - random)
                write_run(f"{folder}/{game}{seed}", [score], game, seed=seed, **settings)
        return folder

    return write_arm


@pytest.fixture(scope="session")
def catch_run(tmp_path_factory):
    return train_in_process(**CATCH, run_dir=tmp_path_factory.mktemp("runs") / "catch").path


@pytest.fixture
def figures(monkeypatch):
    """Every figure that is saved."""
    from matplotlib.figure import Figure

    saved, save = [], Figure.savefig

    def keep_and_save(figure, *arguments, **options):
        saved.append(figure)
        save(figure, *arguments, **options)

    monkeypatch.setattr(Figure, "savefig", keep_and_save)
    return saved
