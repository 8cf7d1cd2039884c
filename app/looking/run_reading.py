"""From the paths that a user names to the runs that plots and reports show."""

import collections
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from glueq import old_networks
from glueq.agent.settings import ComputeSettings
from glueq.analysis.runs import LEARNING_COLUMNS, RESULT_COLUMNS, SCORE, RunData, thinned
from glueq.experiment.scores import reference_scores
from glueq.experiment.settings import OutputSettings
from glueq.glue.errors import BadInputError
from glueq.options import OPTIONS, names_in, pick
from glueq.protocols import PROTOCOLS, plays_the_published_game, protocol_name
from glueq.settings import PlaceSettings, ProcessSettings
from glueq.storage import run_folder
from glueq.storage.config_file import read_config
from glueq.storage.files import with_home
from glueq.storage.log_reader import read_log
from glueq.sweeps.folder import SweepFolder

MAX_RUNS = 5000

_RESULTS, _LEARNING = "results.csv", "learning.csv"
_SEARCH_DEPTH = 3
_OLD_FRAME_SKIP = 4  # of both deep_q_rl's scripts
_HARDWARE = names_in(ComputeSettings, ProcessSettings)
_NOT_OF_THE_SETTING = {
    *names_in(PlaceSettings, OutputSettings),
    *_HARDWARE,
    *("seed", "deterministic", "rom", "env", "experiment_prefix"),
    *("checkpoint_minutes", "save_every", "save_after", "pause"),
    *("write", "tensorboard", "keep_video"),
    # They end a curve, and change nothing before its end.
    *("epochs", "target_score", "max_steps", "max_episodes", "max_minutes"),
}
_RULES = ("test_epsilon", "test_frame_cap", "env_arg", "wrapper")


def read_runs(
    paths: Sequence[Path], notice: Callable[[str], None], assumed: Mapping[str, Any] = {}
) -> list[RunData]:
    """`assumed` may have the `rom` and `steps_per_epoch` of runs that do not record them."""
    logs = list({log.resolve(): None for path in paths for log in _find_logs(path)})
    if len(logs) > MAX_RUNS:
        raise BadInputError(f"that makes {len(logs):,} runs, and the limit is {MAX_RUNS:,}")
    places = [log.parent if log.name.lower() == _RESULTS else log for log in logs]
    return [
        _read_run(name, place, log, notice, assumed)
        for name, place, log in zip(_names(places), places, logs, strict=True)
    ]


def _find_logs(path: Path) -> list[Path]:
    path = Path(with_home(path))
    try:
        if path.is_file() and path.suffix.lower() in (".pkl", ".gz", ".toml", ".json"):
            raise BadInputError(
                f"{path} is no log, so it has no curves; name its run folder, or for a picture of "
                "a network, give glueq plot a --kind"
            )
        if path.is_file():
            return [path.with_name(_RESULTS) if path.name == _LEARNING else path]
        if not path.is_dir():
            raise BadInputError(f"{path} does not exist; name a run folder or a {_RESULTS}")
        found = _logs_under(path, _SEARCH_DEPTH)
    except OSError as error:
        raise BadInputError(f"cannot read {path}: {error.strerror}") from None
    if not found:
        raise BadInputError(f"{path} holds no run: there is no {_RESULTS} in it or in its folders")
    return found


def _logs_under(folder: Path, depth: int) -> list[Path]:
    entries = sorted(folder.iterdir())
    if own := [entry for entry in entries if entry.name.lower() == _RESULTS]:
        return own[:1]
    if run_folder.holds_run(folder):  # it has only just begun
        return [folder / _RESULTS]
    inner = [entry for entry in entries if depth and entry.is_dir() and not _is_set_aside(entry)]
    return [log for entry in inner for log in _logs_under(entry, depth - 1)]


def _is_set_aside(folder: Path) -> bool:
    return folder.name.startswith(".") or folder == SweepFolder(folder.parent).superseded


def _names(places: list[Path]) -> list[str]:
    """Each one's own name, with as many of its folders as tell it from the others."""
    names = [place.name for place in places]
    for length in range(2, max((len(place.parts) for place in places), default=0) + 1):
        uses = collections.Counter(names)
        names = [
            "/".join(place.parts[-length:]) if uses[name] > 1 else name
            for name, place in zip(names, places, strict=True)
        ]
    return [_printable(name) for name in names]


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in text)


def _read_run(
    name: str, place: Path, log: Path, notice: Callable[[str], None], assumed: Mapping[str, Any]
) -> RunData:
    results = read_log(log, SCORE, RESULT_COLUMNS, notice) if log.exists() else {}
    if results and "epoch" not in results:
        raise BadInputError(f"{log} has no column epoch")
    run = RunData(name, place, "", results, {})
    if (place / _LEARNING).exists():
        run.learning = thinned(read_log(place / _LEARNING, "mean_loss", LEARNING_COLUMNS, notice))

    record = run_folder.read_record(place) if (place / run_folder.RECORD_NAME).exists() else {}
    config = _read_settings(place / run_folder.CONFIG_NAME)
    run.finished = bool(record["finished"]) if "finished" in record else None
    environment = record.get("environment") or config.get("env") or config.get("rom")
    run.environment = _printable(str(environment or _old_game(place, assumed)))
    is_atari = "rom" in config or not config.get("env")
    run.references = reference_scores(run.environment) if is_atari else {}
    if config:
        _add_settings(run, config, is_atari)
    elif results and "step" not in results and "steps_per_epoch" in assumed:
        results["step"] = results["epoch"] * assumed["steps_per_epoch"]
        results["frames"] = results["step"] * _OLD_FRAME_SKIP
    return run


def _add_settings(run: RunData, saved: dict[str, Any], is_atari: bool) -> None:
    # A setting that is newer than the run had, in effect, its default.
    config = {name: option.default for name, option in OPTIONS.items()} | saved
    run.seed = config["seed"]
    run.hardware = pick(config, _HARDWARE)
    run.settings = {name: each for name, each in config.items() if name not in _NOT_OF_THE_SETTING}
    run.rules = pick(config, _RULES)
    if is_atari:
        run.protocol = run.settings["protocol"] = protocol_name(config)
        run.rules |= pick(config, (*PROTOCOLS["nature"], "game_mode", "difficulty"))
        if not plays_the_published_game(config):
            run.references = {}
    else:
        # The skip that applies here by default is 1, not Atari's.
        run.settings["frame_skip"] = run.rules["frame_skip"] = saved.get("frame_skip", 1)


def _read_settings(path: Path) -> dict[str, Any]:
    """Each value as training reads it. A name from another version of glueq is kept as it is."""
    settings = read_config(path) if path.exists() else {}
    return {
        name: OPTIONS[name].read_stored(value, f"{name} in {path}") if name in OPTIONS else value
        for name, value in settings.items()
    }


def _old_game(place: Path, assumed: Mapping[str, Any]) -> str:
    if "rom" in assumed:
        from glueq.environment.roms import find_rom

        return find_rom(assumed["rom"]).game
    return old_networks.game_of_folder(place.stem if place.is_file() else place.name) or ""
