"""What a sweep costs beside the same runs started by hand, and what 57 games × 5 seeds would take.

Each core gets one run of Pong with one thread. By hand, the runs start together and `glueq report`
follows them, as it ends a sweep.
"""

import argparse
import math
import statistics
import subprocess
import sys
import tempfile
import time
import tomllib
from collections.abc import Sequence
from pathlib import Path

import psutil

from contest import usable_cores
from contestants import GLUEQ

COMMON = ["--rom=pong", "--device=cpu", "--threads=1", "--test-length=0", "--quiet"]
EPOCHS = 5
RUNS = 57 * 5


def by_hand(folder: Path, flags: Sequence[str], cores: int) -> list[Path]:
    runs = [folder / f"seed{seed}" for seed in range(cores)]
    processes = [
        subprocess.Popen([*GLUEQ, "train", *COMMON, *flags, f"--seed={seed}", f"--run-dir={run}"])
        for seed, run in enumerate(runs)
    ]
    if any([process.wait() for process in processes]):  # noqa: C419 (all are waited for)
        sys.exit("a run failed")
    return runs


def steps_a_second(runs: Sequence[Path], steps_per_epoch: int) -> float:
    """Of one run among the others, in the last three epochs."""
    return statistics.fmean(
        3 * steps_per_epoch / (written(run, EPOCHS) - written(run, EPOCHS - 3)) for run in runs
    )


def written(run: Path, epoch: int) -> float:
    return (run / f"network_file_{epoch}.pkl").stat().st_mtime


def wait_for(folder: Path, pattern: str, sweep: subprocess.Popen[bytes]) -> float:
    while not any(folder.glob(pattern)):
        if sweep.poll() is not None:
            sys.exit("the sweep ended early")
        time.sleep(0.1)
    return time.time()


def processor_seconds(sweep: subprocess.Popen[bytes]) -> tuple[float, float]:
    """Of Ray and the sweep's own process, and of those and the runs together."""
    root = psutil.Process(sweep.pid)
    used = {each: sum(each.cpu_times()[:2]) for each in (root, *root.children(recursive=True))}
    launchers = [each for each in used if "train" in each.cmdline()]
    runs = {*launchers, *(role for launcher in launchers for role in launcher.children())}
    return sum(used[each] for each in used.keys() - runs), sum(used.values())


def compare(folder: Path, steps_per_epoch: int, cores: int) -> float:
    """Prints the times, and returns the `fast` preset's speed."""
    flags = ["--preset=fast", f"--epochs={EPOCHS}", f"--steps-per-epoch={steps_per_epoch}"]
    began = time.time()
    runs = by_hand(folder / "hand", flags, cores)
    trained = time.time()
    report = [*GLUEQ, "report", *map(str, runs), f"--out={folder / 'report.html'}"]
    subprocess.run(report, check=True, stdout=subprocess.DEVNULL)
    hand = 0.0, trained - began, time.time() - trained

    began, out = time.time(), folder / "sweep"
    sweep = [*GLUEQ, "sweep", *COMMON, *flags, f"--seeds=0-{cores - 1}", f"--run-dir={out}"]
    with subprocess.Popen(sweep) as process:
        launched = wait_for(out, "logs/*", process)
        wait_for(out, "runs/*/network_file_1.pkl", process)
        before = processor_seconds(process)
        wait_for(out, f"runs/*/network_file_{EPOCHS - 1}.pkl", process)
        rays, total = (a - b for a, b in zip(processor_seconds(process), before, strict=True))
    if process.returncode:
        sys.exit("the sweep failed")
    ended, summed_up = time.time(), (out / "summary.csv").stat().st_mtime
    trained = max(path.stat().st_mtime for path in out.glob("runs/*/run.json"))
    on_ray = launched - began + summed_up - trained, trained - launched, ended - summed_up

    print(f"{'seconds':<24}{'by hand':>9}{'sweep':>9}")
    for label, one, other in zip(
        ("Ray's start and end", "runs", "report"), hand, on_ray, strict=True
    ):
        print(f"{label:<24}{one:9.1f}{other:9.1f}")
    print(f"{'in all':<24}{sum(hand):9.1f}{sum(on_ray):9.1f}{sum(on_ray) / sum(hand) - 1:+8.1%}")
    speeds = [steps_a_second(each, steps_per_epoch) for each in (runs, [*out.glob("runs/*")])]
    print(f"{'steps/s of a run':<24}{speeds[0]:9.0f}{speeds[1]:9.0f}")
    print(
        f"While the runs train, Ray takes {rays / total:.1%} of the processor time.\n", flush=True
    )
    return speeds[1]


def time_dqn(folder: Path, steps_per_epoch: int, cores: int) -> float:
    """With learning under way and ε at its least, as in nearly all of a whole run."""
    flags = ["--preset=dqn", f"--epochs={EPOCHS}", f"--steps-per-epoch={steps_per_epoch}"]
    flags += ["--replay-start-size=400", "--epsilon-start=0.01", "--epsilon-decay=0"]
    return steps_a_second(by_hand(folder / "dqn", flags, cores), steps_per_epoch)


def estimate(preset: str, speed: float, cores: int) -> None:
    shown = [*GLUEQ, "train", "--rom=pong", f"--preset={preset}", "--show-settings"]
    values = tomllib.loads(subprocess.check_output(shown, text=True))
    steps = values["epochs"] * (values["steps_per_epoch"] + values["test_length"])
    hours = steps / speed / 3600
    waves = {machines: math.ceil(RUNS / (machines * cores)) for machines in (1, 8, 64)}
    totals = ", ".join(f"{count * hours:,.1f} h on {machines}" for machines, count in waves.items())
    print(f"{preset}: {speed:.0f} steps/s, {steps:,} steps, {hours:.2f} h a run; estimate {totals}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=70_000, help="of each compared run")
    options, cores = parser.parse_args(), len(usable_cores())
    with tempfile.TemporaryDirectory() as folder:
        fast = compare(Path(folder), options.steps // EPOCHS, cores)
        dqn = time_dqn(Path(folder), options.steps // EPOCHS // 20, cores)
    estimate("fast", fast, cores)
    estimate("dqn", dqn, cores)


if __name__ == "__main__":
    main()
