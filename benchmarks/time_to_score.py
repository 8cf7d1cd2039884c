"""How long training takes to reach a score, in seconds and in steps of Stable-Baselines3's.

A run stops at its first test that reaches `--target-score`. Its best network then plays 30 games,
which are not timed. Any other flag goes to `glueq train`.
"""

import argparse
import importlib.util
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import works

import contest
from contest import usable_cores
from contestants import GLUEQ


def peer_steps_per_second(folder: Path) -> float:
    """With one environment, on the CPU, at its best thread count."""
    jobs = works.on_a_cpu({"num_envs": 1})["dqn-pong-all-cores"].peers
    results = contest.hold(jobs, contest.Rules(folder, turn_seconds=1.5))
    return max(result.median for result in results.values())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--rom", default="pong")
    parser.add_argument("--target-score", default="19")
    parser.add_argument("--seeds", default="3,4,5")
    parser.add_argument("--out", type=Path, help="keep the run folders in this one")
    parser.add_argument("--no-peer", action="store_true", help="do not time Stable-Baselines3")
    options, more_flags = parser.parse_known_args()
    if not (options.no_peer or importlib.util.find_spec("stable_baselines3")):
        parser.error('Stable-Baselines3 is missing: pip install ".[bench]", or pass --no-peer')

    all_seconds = []
    with tempfile.TemporaryDirectory() as scratch:
        for seed in options.seeds.split(","):
            run = (options.out or Path(scratch)) / f"{options.rom}-{seed}"
            flags = [f"--rom={options.rom}", f"--target-score={options.target_score}", *more_flags]
            began = time.perf_counter()
            train = [*GLUEQ, "train", "--quiet", f"--seed={seed}", f"--run-dir={run}", *flags]
            subprocess.run(train, check=True)
            all_seconds.append(seconds := time.perf_counter() - began)
            peer = (
                ""
                if options.no_peer
                else f" ({seconds * peer_steps_per_second(Path(scratch)):,.0f} of the peer's)"
            )
            evaluate = [*GLUEQ, "eval", str(run), "--json", "--quiet"]
            evaluate.append(f"--env-processes={min(max(len(usable_cores()) - 2, 1), 10)}")
            result = json.loads(subprocess.run(evaluate, check=True, stdout=subprocess.PIPE).stdout)
            print(
                f"seed {seed}: {result['training_steps']:,} steps in {seconds:.0f} s{peer}; "
                f"30 games: {result['mean']:.1f} ± {result['standard_error']:.1f}",
                flush=True,
            )
    print(f"Median: {statistics.median(all_seconds):.0f} s")


if __name__ == "__main__":
    main()
